//! The few declarations of `rdma/fabric.h` and its neighbours that the transport uses, under their
//! C names, as of version 1.3 of the ABI.
//!
//! A struct that only the library allocates stops after the last field that is read. This file
//! depends on nothing else in the crate, so that the layout check can include it.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Declares structs of plain data, for which all zeros is a value.
macro_rules! plain {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: the fields are numbers, raw pointers and structs of those.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

plain! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: *mut c_void, dest_addr: *mut c_void, handle: *mut fid,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut c_void,
    }

    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }

    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }

    fi_ep_attr {
        r#type: c_uint, protocol: u32, protocol_version: u32, max_msg_size: usize,
        _unused: [usize; 9],
    }

    fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char, threading: c_uint, control_progress: c_uint,
        data_progress: c_uint, resource_mgmt: c_uint, av_type: c_uint, mr_mode: c_int,
        mr_key_size: usize, _unused: [usize; 18],
    }

    fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char, prov_version: u32,
        api_version: u32,
    }

    fi_av_attr {
        r#type: c_uint, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char,
        map_addr: *mut c_void, flags: u64,
    }

    fi_cq_attr {
        size: usize, flags: u64, format: c_uint, wait_obj: c_uint, signaling_vector: c_int,
        wait_cond: c_uint, wait_set: *mut c_void,
    }

    fi_cq_msg_entry { op_context: *mut c_void, flags: u64, len: usize }

    fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize,
        _later: [u64; 2],
    }

    fi_context2 { internal: [*mut c_void; 8] }

    iovec { iov_base: *mut c_void, iov_len: usize }

    fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: u64,
        context: *mut c_void, data: u64,
    }

    fid { fclass: usize, context: *mut c_void, ops: *mut fi_ops }

    fid_mem_monitor { fid: fid, export_ops: *mut fi_ops_mem_monitor, import_ops: *mut c_void }
}

#[repr(C)]
pub struct fi_ops {
    pub size: usize,
    pub close: unsafe extern "C" fn(*mut fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct fid_fabric {
    pub fid: fid,
    pub ops: *mut fi_ops_fabric,
}

#[repr(C)]
pub struct fi_ops_fabric {
    pub size: usize,
    pub domain: unsafe extern "C" fn(
        *mut fid_fabric,
        *mut fi_info,
        *mut *mut fid_domain,
        *mut c_void,
    ) -> c_int,
    _unused: [usize; 3],
    pub trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
}

#[repr(C)]
pub struct fid_domain {
    pub fid: fid,
    pub ops: *mut fi_ops_domain,
    pub mr: *mut fi_ops_mr,
}

#[repr(C)]
pub struct fi_ops_domain {
    pub size: usize,
    pub av_open: unsafe extern "C" fn(
        *mut fid_domain,
        *mut fi_av_attr,
        *mut *mut fid_av,
        *mut c_void,
    ) -> c_int,
    pub cq_open: unsafe extern "C" fn(
        *mut fid_domain,
        *mut fi_cq_attr,
        *mut *mut fid_cq,
        *mut c_void,
    ) -> c_int,
    pub endpoint:
        unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct fi_ops_mr {
    pub size: usize,
    pub reg: unsafe extern "C" fn(
        *mut fid,
        *const c_void,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut fid_mr,
        *mut c_void,
    ) -> c_int,
}

#[repr(C)]
pub struct fid_mr {
    pub fid: fid,
    pub mem_desc: *mut c_void,
    pub key: u64,
}

#[repr(C)]
pub struct fid_av {
    pub fid: fid,
    pub ops: *mut fi_ops_av,
}

#[repr(C)]
pub struct fi_ops_av {
    pub size: usize,
    pub insert: unsafe extern "C" fn(
        *mut fid_av,
        *const c_void,
        usize,
        *mut u64,
        u64,
        *mut c_void,
    ) -> c_int,
    _unused: [usize; 2],
    pub remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
}

#[repr(C)]
pub struct fid_cq {
    pub fid: fid,
    pub ops: *mut fi_ops_cq,
}

#[repr(C)]
pub struct fi_ops_cq {
    pub size: usize,
    pub read: unsafe extern "C" fn(*mut fid_cq, *mut c_void, usize) -> isize,
    _unused: usize,
    pub readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
}

#[repr(C)]
pub struct fid_ep {
    pub fid: fid,
    pub ops: *mut fi_ops_ep,
    pub cm: *mut fi_ops_cm,
    pub msg: *mut fi_ops_msg,
    pub rma: *mut fi_ops_rma,
}

#[repr(C)]
pub struct fi_ops_ep {
    pub size: usize,
    _unused: usize,
    pub getopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_cm {
    pub size: usize,
    _unused: usize,
    pub getname: unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_msg {
    pub size: usize,
    pub recv: unsafe extern "C" fn(
        *mut fid_ep,
        *mut c_void,
        usize,
        *mut c_void,
        u64,
        *mut c_void,
    ) -> isize,
    _unused: [usize; 4],
    pub sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
    pub inject: unsafe extern "C" fn(*mut fid_ep, *const c_void, usize, u64) -> isize,
}

#[repr(C)]
pub struct fi_ops_rma {
    pub size: usize,
    pub read: unsafe extern "C" fn(
        *mut fid_ep,
        *mut c_void,
        usize,
        *mut c_void,
        u64,
        u64,
        u64,
        *mut c_void,
    ) -> isize,
}

#[repr(C)]
pub struct fi_ops_mem_monitor {
    pub size: usize,
    pub start: unsafe extern "C" fn(*mut fid_mem_monitor) -> c_int,
    pub stop: unsafe extern "C" fn(*mut fid_mem_monitor),
    pub subscribe: unsafe extern "C" fn(*mut fid_mem_monitor, *const c_void, usize) -> c_int,
    pub unsubscribe: unsafe extern "C" fn(*mut fid_mem_monitor, *const c_void, usize),
    pub valid: unsafe extern "C" fn(*mut fid_mem_monitor, *const c_void, usize) -> bool,
}

/// Gives `$callback` the library's exported functions, each after the version of its symbol.
macro_rules! functions {
    ($callback:ident) => {
        $callback! {
            "FABRIC_1.0" fi_version() -> u32;
            "FABRIC_1.0" fi_strerror(c_int) -> *const c_char;
            "FABRIC_1.1" fi_fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
            "FABRIC_1.3" fi_freeinfo(*mut fi_info) -> ();
            "FABRIC_1.3" fi_getinfo(u32, *const c_char, *const c_char, u64, *const fi_info,
                *mut *mut fi_info) -> c_int;
            "FABRIC_1.5" fi_open(u32, *const c_char, *mut c_void, usize, u64, *mut *mut fid,
                *mut c_void) -> c_int;
        }
    };
}

pub(crate) use functions;

pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_READ: u64 = 1 << 8;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_INJECT_COMPLETE: u64 = 1 << 26;
pub const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
pub const FI_PROV_ATTR_ONLY: u64 = 1 << 54;

pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_ORDER_SAS: u64 = 1 << 8;
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;

pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN: u32 = 2;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_SOCKADDR_IB: u32 = 4;
pub const FI_ADDR_STR: u32 = 9;

pub const FI_EP_RDM: c_uint = 3;
pub const FI_THREAD_SAFE: c_uint = 1;
pub const FI_PROGRESS_MANUAL: c_uint = 2;
pub const FI_RM_ENABLED: c_uint = 2;
pub const FI_CQ_FORMAT_MSG: c_uint = 2;
pub const FI_WAIT_NONE: c_uint = 0;
pub const FI_WAIT_FD: c_uint = 3;
pub const FI_CLASS_MEM_MONITOR: usize = 23;

pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_EFA_RNR_RETRY: c_int = -(0xefa << 16);

pub const FI_EINTR: c_int = 4;
pub const FI_EAGAIN: c_int = 11;
pub const FI_ENOMEM: c_int = 12;
pub const FI_ENOSYS: c_int = 38;
pub const FI_ENODATA: c_int = 61;
pub const FI_ERRNO_OFFSET: c_int = 256;
pub const FI_EAVAIL: c_int = 259;
pub const FI_ENOKEY: c_int = 266;
