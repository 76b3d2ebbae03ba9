//! Turns the declarations into static assertions, for the C compiler (`$CC`, or `cc`) to check, and
//! looks for the versions of the symbols in the library that it would link.

use std::ffi::*;
use std::{env, fs, process::Command};

use ucp_layout::{Extent, Field, field_of, name_of};

/// The exported `ibv_query_port` is declared with an opaque alias of the struct.
const VERBS: &str = "\
#define _compat_ibv_port_attr ibv_port_attr
#include <stddef.h>
#include <infiniband/verbs.h>
";

const FABRIC: &str = "\
#include <stddef.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>
";

/// What a `sys.rs` says of its library.
#[derive(Default)]
struct Declared {
    /// Constant expressions in C, which must be true.
    claims: Vec<String>,
    /// The name and the version of each symbol that has one.
    symbols: Vec<(&'static str, &'static str)>,
}

/// Translates a type from [`name_of`] into C.
fn c_type(rust: &str) -> String {
    if let Some(signature) = rust.strip_prefix("unsafe extern \"C\" fn(") {
        let (parameters, result) = signature.split_once(')').unwrap();
        let parameters = if parameters.is_empty() { "c_void" } else { parameters };
        let parameters: Vec<_> = parameters.split(", ").map(c_type).collect();
        let result = c_type(result.strip_prefix(" -> ").unwrap_or("c_void"));
        return format!("{result} (*)({})", parameters.join(", "));
    }
    match rust.split_once(' ') {
        Some(("*const", target)) if target == name_of::<c_char>() => "const char *".into(),
        Some(("*const", target)) => format!("{} const *", c_type(target)),
        Some(("*mut", target)) => format!("{} *", c_type(target)),
        _ => match rust {
            "c_void" => "void".into(),
            "bool" => "_Bool".into(),
            "usize" => "size_t".into(),
            "isize" => "ssize_t".into(),
            "ibv_gid" => "union ibv_gid".into(),
            "u8" | "u16" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
            "i8" | "i16" | "i32" | "i64" => format!("int{}_t", &rust[1..]),
            _ => format!("struct {rust}"),
        },
    }
}

fn has_type(expression: &str, rust: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({expression}), {})", c_type(rust))
}

fn structure<T>(extent: Extent) -> Vec<String> {
    let c = c_type(&name_of::<T>());
    let relation = match extent {
        Extent::Whole => "==",
        Extent::Roomy => "<=",
        Extent::Prefix => ">=",
        Extent::Opaque => return vec![format!("sizeof({c}) > 0")],
    };
    vec![
        format!("sizeof({c}) {relation} {}", size_of::<T>()),
        format!("_Alignof({c}) == {}", align_of::<T>()),
    ]
}

fn field(structure: &str, name: &str, field: Field) -> Vec<String> {
    let path = match (structure, name) {
        ("ibv_send_wr", "remote_addr" | "rkey") => &format!("wr.rdma.{name}"),
        _ => name.trim_start_matches("r#"),
    };
    let c = c_type(structure);
    let place = format!("(({c} *)0)->{path}");
    let mut claims = vec![
        format!("offsetof({c}, {path}) == {}", field.offset),
        format!("sizeof({place}) == {}", field.size),
    ];
    if field.type_name.contains("fn(") {
        claims.push(has_type(&place, &field.type_name));
    }
    claims
}

/// C has no literal for a number above `i64::MAX` but an unsigned one.
fn constant(name: &str, value: i128) -> String {
    format!("{name} == {value}{}", if value > i64::MAX.into() { "u" } else { "" })
}

/// Defines the macros that the lists call, which add to a [`Declared`]. `$d` is a dollar sign.
macro_rules! collect_into {
    ($it:ident, $d:tt) => {
        macro_rules! structure {
            ($name:ident, $extent:ident) => {
                $it.claims.extend(structure::<$name>(Extent::$extent))
            };
        }
        macro_rules! field {
            ($struct:ident, $name:ident) => {
                let place = field_of!($struct, $name);
                $it.claims.extend(field(stringify!($struct), stringify!($name), place))
            };
        }
        macro_rules! constant {
            ($name:ident $d(, $flags:ident)?) => {
                $it.claims.push(constant(stringify!($name), $name as i128))
            };
        }
        macro_rules! function {
            ($name:ident $d(@ $version:literal)?, $type:ty, $d($blank:tt)*) => {
                $d($it.symbols.push((stringify!($name), $version));)?
                $it.claims.push(has_type(concat!("&", stringify!($name)), &name_of::<$type>()))
            };
        }
    };
}

/// The [`Declared`] of a module, from the list that `build.rs` has made of it.
macro_rules! declared {
    ($module:ident) => {{
        use ucp_layout::$module::*;
        let mut declared = Declared::default();
        collect_into!(declared, $);
        include!(concat!(env!("OUT_DIR"), "/", stringify!($module), ".rs"));
        declared
    }};
}

fn compiler() -> Command {
    Command::new(env::var_os("CC").unwrap_or("cc".into()))
}

/// Returns what the command prints, or its complaints if it fails.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Tests run at once, so each gives its own `name` for the file.
fn prove(name: &str, prelude: &str, claims: &[String]) -> Result<String, String> {
    let asserts = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let path = format!("{}/{name}.c", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&path, prelude.to_owned() + &asserts.collect::<String>()).unwrap();
    run(compiler().args(["-fsyntax-only", &path]))
}

#[test]
fn the_verbs_declarations_match_the_c_headers() {
    prove("verbs", VERBS, &declared!(verbs).claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_fabric_declarations_match_the_c_headers() {
    prove("fabric", FABRIC, &declared!(fabric).claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn libfabric_has_the_versions_of_the_symbols() {
    let library = run(compiler().arg("-print-file-name=libfabric.so.1")).unwrap();
    let exported = run(Command::new("nm").args(["-D", "--defined-only", library.trim()])).unwrap();
    let exports = |symbol: String| exported.split_whitespace().any(|word| word == symbol);
    // The headers describe only the default version of a symbol, which later releases move on.
    let release = ["FI_MAJOR_VERSION == 1 && FI_MINOR_VERSION == 17".to_owned()];
    let must_be_default = prove("release", FABRIC, &release).is_ok();

    let symbols = declared!(fabric).symbols;
    assert!(!symbols.is_empty());
    for (name, version) in symbols {
        if !exports(format!("{name}@@{version}")) {
            assert!(exports(format!("{name}@{version}")), "there is no {name} of {version}");
            assert!(!must_be_default, "the headers do not describe {name} of {version}");
        }
    }
}
