//! An allocator that counts, for all threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

pub fn live_bytes() -> usize {
    LIVE.load(Relaxed)
}

/// The same, with what C libraries have. Under a sanitizer the C library knows of nothing.
pub fn with_libraries() -> usize {
    // SAFETY: it has no requirements.
    let heap = unsafe { libc::mallinfo2() };
    live_bytes().max(heap.uordblks + heap.hblkhd)
}

/// Runs `work`, and returns the most by which the heap grew meanwhile.
pub fn growth(work: impl FnOnce()) -> usize {
    let before = live_bytes();
    PEAK.store(before, Relaxed);
    work();
    PEAK.load(Relaxed) - before
}

/// Fails the test if the heap grows by more than this during `work`.
#[track_caller]
pub fn within(cap: usize, work: impl FnOnce()) {
    let grown = growth(work);
    assert!(grown <= cap, "the heap grew by {grown} bytes");
}

fn count(layout: Layout) {
    ALLOCATIONS.fetch_add(1, Relaxed);
    PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
}

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    /// Passing it on keeps large zeroed buffers cheap.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}
