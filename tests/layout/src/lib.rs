//! Checks the `sys.rs` of the verbs and libfabric transports against the C headers, the first also
//! against the `rdma-sys` crate, and the second against the symbols of the installed library.
//!
//! `build.rs` reads the list of declarations from `sys.rs`, so a new one is checked as it is added.
//! `cargo test` needs Debian's `libfabric-dev`, `libibverbs-dev`, `librdmacm-dev`, `libclang-dev`
//! and `pkg-config`.

use std::any::type_name;

#[allow(dead_code, unused_imports, unused_macros)]
#[rustfmt::skip]
#[path = "../../../transports/fabric/src/ofi/sys.rs"]
pub mod fabric;

#[allow(dead_code, unused_imports, unused_macros)]
#[rustfmt::skip]
#[path = "../../../transports/verbs/src/ibv/sys.rs"]
pub mod verbs;

/// How much of the C struct a declaration covers.
pub enum Extent {
    /// All of it.
    Whole,
    /// All of it, with room for it to grow.
    Roomy,
    /// Its first fields.
    Prefix,
    /// None of it.
    Opaque,
}

/// The [`Field`] at a path, such as `field_of!(ibv_send_wr, wr.rdma.rkey)`.
#[macro_export]
macro_rules! field_of {
    ($struct:ty, $($path:ident).+) => {{
        #[allow(unused_unsafe)]
        // SAFETY: the path may pass through a union, but the closure only lends its type.
        let pointer = |it: &$struct| unsafe { &raw const it.$($path).+ };
        $crate::Field::new(std::mem::offset_of!($struct, $($path).+), pointer)
    }};
}

/// A field's place in its struct, and its type as [`name_of`] spells it.
#[derive(Debug, PartialEq)]
pub struct Field {
    pub offset: usize,
    pub size: usize,
    pub type_name: String,
}

impl Field {
    #[doc(hidden)]
    pub fn new<S, T>(offset: usize, _: fn(&S) -> *const T) -> Self {
        Self { offset, size: size_of::<T>(), type_name: name_of::<T>() }
    }
}

/// Spells a type without aliases, module paths or the `Option` around a function pointer.
pub fn name_of<T>() -> String {
    let mut name = String::new();
    for part in type_name::<T>().split_inclusive("::") {
        name += match part.strip_suffix("::") {
            Some(part) => part.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_'),
            None => part,
        };
    }
    // The exported `ibv_query_port` is declared with an opaque alias of the struct.
    let name = name.replace("_compat_ibv_port_attr", "ibv_port_attr");
    name.strip_prefix("Option<").and_then(|it| it.strip_suffix('>')).unwrap_or(&name).to_owned()
}
