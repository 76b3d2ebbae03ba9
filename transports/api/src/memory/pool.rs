//! Allocates memory that local peers can map, from a few recycled arenas.
//!
//! A fresh memfd costs about 21 µs and a descriptor, and the first touch of a shared page costs
//! nine times that of a private one. So freed ranges stay warm, up to a limit.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::extents::{Extent, Extents};
use super::{Mapping, Memory};
use crate::{Process, Span};

/// A source of [`Memory`].
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    process: Process,
    /// Shared mappings are never refused for lack of memory, so the pool has to refuse.
    machine_bytes: usize,
}

#[derive(Default)]
struct State {
    arenas: BTreeMap<u32, Backing>,
    made: u32,
    /// Free ranges that still have their pages, and old contents.
    warm: Extents,
    /// Free ranges that read as zero.
    cold: Extents,
}

/// A mapped memfd from which a [`Pool`] allocates.
#[derive(Debug)]
pub struct Arena {
    mapping: Mapping,
    fd: OwnedFd,
}

impl Arena {
    /// The arena's bytes.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Where `bytes` start, if they lie in this arena.
    pub fn offset_of(&self, bytes: Span<'_>) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.mapping.as_ptr().addr())?;
        (bytes.len() <= self.mapping.size().checked_sub(offset)?).then_some(offset)
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[derive(Clone)]
enum Backing {
    Shared(Arc<Arena>),
    /// Where the limit on the size of files allows no memfd. It is only slower, as a `Vec` is.
    Private(Arc<Mapping>),
}

impl Backing {
    /// Has `wanted` bytes, or else the `needed` if only so many can be shared.
    fn new(wanted: usize, needed: usize) -> io::Result<Self> {
        for size in [wanted, needed] {
            match Mapping::create("ucp-arena", size) {
                Ok((mapping, fd)) => return Ok(Self::Shared(Arc::new(Arena { mapping, fd }))),
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self::Private(Arc::new(Mapping::private(needed)?)))
    }

    fn mapping(&self) -> &Mapping {
        match self {
            Self::Shared(arena) => &arena.mapping,
            Self::Private(mapping) => mapping,
        }
    }

    /// Zeroes a range, and gives its pages back.
    ///
    /// # Safety
    /// The range lies in the mapping, and nothing else uses it.
    unsafe fn punch(&self, Extent { offset, len, .. }: Extent) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match self {
            Self::Shared(arena) => Ok(fallocate(&arena.fd, flags, offset as u64, len as u64)?),
            // SAFETY: the caller's promise.
            Self::Private(mapping) => unsafe { mapping.discard(offset, len) },
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        let machine = rustix::system::sysinfo();
        let units = machine.totalram.saturating_add(machine.totalswap) as usize;
        let machine_bytes = units.saturating_mul(machine.mem_unit as usize);
        let process = Process::current();
        Self(Arc::new(Shared { state: Mutex::default(), process, machine_bytes }))
    }
}

impl Pool {
    /// Allocates `len` bytes, aligned to 64. They are zero if `zeroed`, and otherwise may hold
    /// what an earlier allocation left.
    pub fn alloc(&self, len: usize, zeroed: bool) -> io::Result<Memory> {
        if !self.0.process.is_current() {
            return Err(io::Error::other("the pool belongs to the parent of this forked process"));
        }
        if len > self.0.machine_bytes {
            let text = format!("{len} bytes is more memory than this machine has");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, text));
        }
        let mut state = self.0.state.lock();
        let (extent, warm) = state.take(len.max(1).next_multiple_of(ALIGNMENT))?;
        let ptr = state.arenas[&extent.arena].mapping().as_ptr().wrapping_add(extent.offset);
        drop(state);
        if warm && zeroed {
            // SAFETY: the extent lies in a mapped arena, and was just taken for this caller alone.
            unsafe { ptr.write_bytes(0, len) };
        }
        let owner = Allocation { pool: ManuallyDrop::new(self.clone()), extent };
        Ok(Memory::new(
            NonNull::new(ptr).expect("mappings are not null"),
            len,
            Box::new(owner),
            false,
        ))
    }

    /// The arena in which `bytes` lie, if it is one of this pool's.
    pub fn arena_of(&self, bytes: Span<'_>) -> Option<Arc<Arena>> {
        let state = self.0.state.lock();
        state.arenas.values().find_map(|backing| match backing {
            Backing::Shared(arena) if arena.offset_of(bytes).is_some() => Some(arena.clone()),
            _ => None,
        })
    }
}

impl State {
    /// Finds a free range, and says whether it is warm.
    fn take(&mut self, len: usize) -> io::Result<(Extent, bool)> {
        if let Some(extent) = self.warm.take(len) {
            return Ok((extent, true));
        }
        if let Some(extent) = self.cold.take(len) {
            return Ok((extent, false));
        }
        // Growing by half keeps the arenas few, however much is allocated.
        let mapped: usize = self.arenas.values().map(|arena| arena.mapping().size()).sum();
        let [wanted, needed] = [len.max(mapped / 2), len].map(|it| it.next_multiple_of(ARENA_STEP));
        let backing = Backing::new(wanted, needed)?;
        let size = backing.mapping().size();
        self.made = self.made.wrapping_add(1);
        let arena = self.made;
        self.arenas.insert(arena, backing);
        if size > len {
            self.cold.add(Extent { arena, offset: len, len: size - len });
        }
        Ok((Extent { arena, offset: 0, len }, false))
    }

    /// Records that a range reads as zero, and retires its arena if all of that does.
    fn add_cold(&mut self, extent: Extent) {
        let merged = self.cold.add(extent);
        if merged.len == self.arenas[&extent.arena].mapping().size() {
            self.cold.remove(merged);
            self.arenas.remove(&extent.arena);
        }
    }
}

struct Allocation {
    pool: ManuallyDrop<Pool>,
    extent: Extent,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child would punch holes in its parent's memory.
        if !self.pool.0.process.is_current() {
            return;
        }
        // SAFETY: `self.pool` is not used again.
        let pool = unsafe { ManuallyDrop::take(&mut self.pool) };
        let mut state = pool.0.state.lock();
        state.warm.add(self.extent);
        while state.warm.total() > WARM_LIMIT {
            let Some(extent) = state.warm.take_largest() else { break };
            let arena = state.arenas[&extent.arena].clone();
            // SAFETY: the extent is this arena's, and is neither allocated nor on a list.
            let punch = || unsafe { arena.punch(extent) };
            // A gigabyte takes a tenth of a second, for which no worker should wait.
            if parking_lot::MutexGuard::unlocked(&mut state, punch).is_err() {
                state.warm.add(extent);
                break;
            }
            state.add_cold(extent);
        }
    }
}

const ALIGNMENT: usize = 64;
/// Arenas are multiples of this. Pages that are never touched cost nothing.
const ARENA_STEP: usize = 64 << 20;
/// The most freed bytes that keep their pages.
const WARM_LIMIT: usize = 256 << 20;
