//! The layout of the memory that two processes share. Zero is its initial state.

use std::cell::UnsafeCell;
use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucp_transport::sync::AtomicU64;
use ucp_transport::{Mapping, malformed};

/// One lane's shared memory: a [`Half`] for each side.
pub(crate) struct Segment {
    _mapping: Mapping,
    own: NonNull<Half>,
    peer: NonNull<Half>,
}

// SAFETY: the pointers are into the mapping, which any thread may use, and give only atomics and cells
// that are already shared with another process.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// What concerns the frames and the grants that one side issues.
#[repr(C, align(4096))]
pub(crate) struct Half {
    /// How many slots, and how many bytes of `data`, the other side has finished with.
    pub consumed: Line<[AtomicU64; 2]>,
    /// Set by the other side when it wants a wake-up for the next frame.
    pub reader_parked: Line<AtomicU64>,
    /// Set by this side when it wants a wake-up for free space.
    pub writer_parked: Line<AtomicU64>,
    /// The stamp of the grant under which the other side is writing just now, or zero.
    pub writing: Line<AtomicU64>,
    /// Set by this side when it leaves.
    pub closed: Line<AtomicU64>,
    /// A random value by which the other side recognises this process's address space.
    pub cookie: Line<AtomicU64>,
    /// Set by the other side while it is allowed to read this process's memory.
    pub readable: Line<AtomicU64>,
    /// Set by the other side while frames bring that memory's bytes faster.
    pub wants_frames: Line<AtomicU64>,
    /// For each grant, its stamp plus the bytes claimed; zero once revoked.
    pub guards: [AtomicU64; GUARDS],
    pub slots: [Slot; SLOTS],
    pub data: UnsafeCell<[u8; DATA]>,
}

/// A lead word, a header's words, and in the room that they leave, a short payload.
#[repr(C, align(64))]
pub(crate) struct Slot(pub [AtomicU64; 8]);

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
pub(crate) struct Line<T>(T);

impl<T> Deref for Line<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl Segment {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, fd) = Mapping::create("ucp-lane", 2 * size_of::<Half>())?;
        Ok((Self::new(mapping, 0), fd))
    }

    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        Ok(Self::new(open_exact(fd, 2 * size_of::<Half>())?, 1))
    }

    /// The mapping is two halves long, and `own` is 0 or 1.
    fn new(mapping: Mapping, own: usize) -> Self {
        let half = |index| NonNull::new(mapping.as_ptr().cast::<Half>().wrapping_add(index));
        let [own, peer] = [own, 1 - own].map(|index| half(index).expect("mappings are not null"));
        Self { _mapping: mapping, own, peer }
    }

    #[inline(always)]
    pub fn own(&self) -> &Half {
        // SAFETY: it is a half of the page-aligned mapping. Every field is an atomic or an `UnsafeCell`
        // of bytes, so the peer may write any.
        unsafe { self.own.as_ref() }
    }

    #[inline(always)]
    pub fn peer(&self) -> &Half {
        // SAFETY: as in `own`.
        unsafe { self.peer.as_ref() }
    }
}

/// A word that any of a worker's peers sets after writing to its socket. A spinning worker reads
/// it instead of making a system call, and so need not poll idle rings.
pub(crate) struct Doorbell(Mapping);

impl Doorbell {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, fd) = Mapping::create("ucp-doorbell", size_of::<u64>())?;
        Ok((Self(mapping), fd))
    }

    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        open_exact(fd, size_of::<u64>()).map(Self)
    }

    pub fn ring(&self) {
        self.word().store(1, Release);
    }

    /// Whether it has rung since the last answer.
    #[inline]
    pub fn answer(&self) -> bool {
        // Pairs with the store in `ring`.
        self.word().load(Relaxed) != 0 && self.word().swap(0, Acquire) != 0
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned and one word long.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast()) }
    }
}

fn open_exact(fd: &OwnedFd, size: usize) -> io::Result<Mapping> {
    let mapping = Mapping::open(fd)?;
    if mapping.size() != size {
        return Err(malformed("shared memory of the wrong size"));
    }
    Ok(mapping)
}

pub(crate) const GUARDS: usize = 4096;
pub(crate) const SLOTS: usize = 512;
/// Larger than a core's own cache, so that the writer need not take lines back from the reader's.
/// That nearly doubles the rate of 4 KiB messages.
pub(crate) const DATA: usize = 1 << 20;
