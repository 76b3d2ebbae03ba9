//! Compares the verbs declarations with those of `rdma-sys`, which has the types of the fields as well.

use std::{alloc::Layout, ffi::*};

use ucp_layout::{Extent, field_of, name_of, verbs as sys, verbs::*};

/// The constants of `rdma-sys`, which keeps each enum apart, in one namespace.
mod constants {
    pub use rdma_sys::{
        ibv_event_type::*, ibv_port_state::*, ibv_qp_state::*, ibv_qp_type::*,
        ibv_transport_type::*, ibv_wc_opcode::*, ibv_wc_status::*, ibv_wr_opcode::*, *,
    };
}

#[test]
fn the_declarations_match_rdma_sys() {
    let mut wrong = Vec::new();
    macro_rules! compare {
        ($what:expr, $ours:expr, $relation:tt, $theirs:expr) => {{
            let (ours, theirs) = ($ours, $theirs);
            let holds = ours $relation theirs;
            if !holds {
                wrong.push(format!("{}: {ours:?} in sys.rs, {theirs:?} in rdma-sys", $what));
            }
        }};
    }
    macro_rules! structure {
        ($name:ident, $extent:ident) => {{
            let (ours, theirs) = (Layout::new::<sys::$name>(), Layout::new::<rdma_sys::$name>());
            let (size, alignment) = (stringify!(size of $name), stringify!(alignment of $name));
            match Extent::$extent {
                Extent::Whole => compare!(size, ours.size(), ==, theirs.size()),
                Extent::Roomy => compare!(size, ours.size(), >=, theirs.size()),
                Extent::Prefix | Extent::Opaque => compare!(size, ours.size(), <=, theirs.size()),
            }
            if !matches!(Extent::$extent, Extent::Opaque) {
                compare!(alignment, ours.align(), ==, theirs.align());
            }
        }};
    }
    macro_rules! field {
        (ibv_send_wr, remote_addr) => { field!(ibv_send_wr, remote_addr, wr.rdma.remote_addr) };
        (ibv_send_wr, rkey) => { field!(ibv_send_wr, rkey, wr.rdma.rkey) };
        ($struct:ident, imm_data) => {
            field!($struct, imm_data, imm_data_invalidated_rkey_union.imm_data)
        };
        // Its fields are a union and a Rust enum there, so the types differ.
        (ibv_async_event, $name:ident) => {{
            let ours = field_of!(sys::ibv_async_event, $name);
            let theirs = field_of!(rdma_sys::ibv_async_event, $name);
            let what = stringify!(ibv_async_event.$name);
            compare!(what, (ours.offset, ours.size), ==, (theirs.offset, theirs.size))
        }};
        ($struct:ident, $name:ident) => { field!($struct, $name, $name) };
        ($struct:ident, $name:ident, $($path:ident).+) => {{
            let theirs = field_of!(rdma_sys::$struct, $($path).+);
            compare!(stringify!($struct.$name), field_of!(sys::$struct, $name), ==, theirs)
        }};
    }
    macro_rules! constant {
        // `rdma-sys` leaves out anonymous enums.
        (IBV_LINK_LAYER_ETHERNET) => {};
        (IBV_QPF_GRH_REQUIRED) => {};
        ($name:ident) => {
            compare!(stringify!($name), sys::$name as i64, ==, constants::$name as i64)
        };
        ($name:ident, $flags:ident) => {
            compare!(stringify!($name), sys::$name as i64, ==, rdma_sys::$flags::$name.0 as i64)
        };
    }
    macro_rules! function {
        // `rdma-sys` leaves out names that begin with an underscore.
        (_ibv_query_gid_table, $($rest:tt)*) => {};
        ($name:ident, $type:ty, $($blank:tt)*) => {{
            let theirs = rdma_sys::$name as unsafe extern "C" fn($($blank),*) -> _;
            compare!(stringify!($name), name_of::<$type>(), ==, name_of_value(theirs))
        }};
    }
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

fn name_of_value<T>(_: T) -> String {
    name_of::<T>()
}
