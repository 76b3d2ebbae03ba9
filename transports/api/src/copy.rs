//! Copies between ranges that a peer or another thread may be changing at the same time.

use std::ffi::c_void;

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

static MEMMOVE: Memmove = libc::memmove;

/// Copies `len` bytes. The ranges may overlap, and may change meanwhile.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline]
pub(crate) unsafe fn racy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if (8..=16).contains(&len) {
        // SAFETY: both words lie within the ranges, and both are read before either is written.
        return unsafe {
            std::arch::asm!(
                "mov {head}, [{from}]",
                "mov {tail}, [{from} + {len} - 8]",
                "mov [{to}], {head}",
                "mov [{to} + {len} - 8], {tail}",
                from = in(reg) from,
                to = in(reg) to,
                len = in(reg) len,
                head = out(reg) _,
                tail = out(reg) _,
                options(nostack, preserves_flags),
            );
        };
    }
    // SAFETY: the caller vouches for the ranges. The volatile read hides which function is called,
    // so the compiler must treat it as it treats assembly: as code that may move each byte
    // atomically. A race then gives mixed bytes, which every caller allows for.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}
