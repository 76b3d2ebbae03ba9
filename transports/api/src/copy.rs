//! Copies between ranges that a peer or another thread may be changing at the same time.
//!
//! Each is assembly, or a call that the compiler cannot see into, so it must assume that every byte
//! is moved atomically. A race then gives mixed bytes, which every caller allows for.

use std::ffi::c_void;

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

static MEMMOVE: Memmove = libc::memmove;

/// Copies `len` bytes. The ranges may overlap, and may change meanwhile.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn racy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the ranges, and each guard is what its function asks for.
    unsafe {
        #[cfg(loom)]
        if len > 0 {
            return crate::sync::model::copy(from, to, len);
        }
        #[cfg(target_arch = "x86_64")]
        match len {
            8..=16 => return x86::words(from, to, len),
            x86::STRING_FROM..=x86::STRING_PAYS => return x86::medium(from, to, len),
            _ => {}
        }
        memmove(from, to, len);
    }
}

/// # Safety
/// As [`racy`].
#[inline(always)]
unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the static is valid, and the caller vouches for the ranges.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// The same, but past the cache where the processor can do that.
///
/// # Safety
/// As [`racy`].
pub(crate) unsafe fn streaming(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: as in `racy`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= x86::STRING_FROM && x86::suits(from, to, len) {
            return x86::uncached(from, to, len);
        }
        racy(from, to, len);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    /// From here on the C library uses a string instruction.
    pub const STRING_FROM: usize = 2 << 10;
    /// Up to here that is a third slower than a loop, on lines that another core has.
    pub const STRING_PAYS: usize = 16 << 10;

    /// # Safety
    /// As `racy`, and `len` is 8 to 16.
    #[inline(always)]
    pub unsafe fn words(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: both words lie within the ranges, and both are read before either is written.
        unsafe {
            asm!(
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
        }
    }

    /// Processors that are new enough for AVX-512 have a string instruction that beats the loop.
    ///
    /// # Safety
    /// As `racy`, and `len` is at least [`STRING_FROM`].
    #[inline(never)]
    pub unsafe fn medium(from: *const u8, to: *mut u8, len: usize) {
        let loops = !is_x86_feature_detected!("avx512f") && suits(from, to, len);
        // SAFETY: the caller vouches for the ranges and their length, and `loops` for the rest.
        unsafe { if loops { cached(from, to, len) } else { super::memmove(from, to, len) } }
    }

    /// Whether the loops below can do this copy.
    #[inline]
    pub fn suits(from: *const u8, to: *const u8, len: usize) -> bool {
        from.addr().abs_diff(to.addr()) >= len && is_x86_feature_detected!("avx")
    }

    macro_rules! by_lines {
        ($name:ident, $store:literal, $finish:literal) => {
            /// # Safety
            /// As `racy`. [`suits`] holds, and `len` is at least 256.
            #[inline(never)]
            pub unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
                let start = to.addr().wrapping_neg() % 64;
                let end = len - (len - start) % 128;
                // SAFETY: the three parts cover the range once. The middle one is whole, aligned
                // pairs of lines of `to`, and at least one.
                unsafe {
                    super::racy(from, to, start);
                    asm!(
                        "2:",
                        "vmovups ymm0, [rsi + rcx]",
                        "vmovups ymm1, [rsi + rcx + 32]",
                        "vmovups ymm2, [rsi + rcx + 64]",
                        "vmovups ymm3, [rsi + rcx + 96]",
                        concat!($store, " [rdi + rcx], ymm0"),
                        concat!($store, " [rdi + rcx + 32], ymm1"),
                        concat!($store, " [rdi + rcx + 64], ymm2"),
                        concat!($store, " [rdi + rcx + 96], ymm3"),
                        "add rcx, 128",
                        "cmp rcx, rdx",
                        "jb 2b",
                        "vzeroupper",
                        $finish,
                        in("rsi") from,
                        in("rdi") to,
                        in("rdx") end,
                        inout("rcx") start => _,
                        clobber_abi("C"),
                        options(nostack),
                    );
                    super::racy(from.add(end), to.add(end), len - end);
                }
            }
        };
    }

    by_lines!(cached, "vmovaps", "");
    // The fence orders these stores before later ones, as ordinary stores are.
    by_lines!(uncached, "vmovntps", "sfence");
}
