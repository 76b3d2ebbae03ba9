//! Shared memory, as loom sees it.
//!
//! loom's atomics cannot lie in a mapping. So from [`begin`] on the mappings stay as they are, and
//! each word that is touched gets an atomic, which holds how the word has changed since.
#![expect(missing_docs, clippy::missing_safety_doc, reason = "it has the standard library's names")]

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::fence;
use loom::thread::{self, ThreadId};
use rustix::thread::MembarrierCommand;

type Change = Rc<loom::sync::atomic::AtomicU64>;
/// An inode and an offset, since each process has addresses of its own.
type Place = (usize, usize);

struct Model {
    /// The shared mappings, each with its file's inode.
    mappings: Vec<(Range<usize>, usize)>,
    words: HashMap<Place, Change>,
    /// Made beforehand, since loom takes the making of an atomic for a plain write.
    spare: Vec<Change>,
    /// One for each thread.
    barriers: [Change; 2],
    first_thread: ThreadId,
    /// For payloads that must not race, by word. loom reports accesses to one that have no order.
    cells: HashMap<Place, Rc<UnsafeCell<()>>>,
    spare_cells: Vec<Rc<UnsafeCell<()>>>,
}

thread_local! {
    // All of loom's threads run on one of the system's.
    static MODEL: RefCell<Option<Model>> = const { RefCell::new(None) };
    /// Whether `membarrier` is allowed.
    pub static HAS_BARRIERS: Cell<bool> = const { Cell::new(true) };
}

/// Whether a copy may overlap a write of the same bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copies {
    /// As that of a pull may. A copy never sees a write that runs later, which a processor could do.
    Racy,
    /// As in a ring.
    Ordered,
}

/// Models the shared mappings that exist, for this thread and one more, until the result is dropped.
pub fn begin(copies: Copies) -> impl Drop {
    struct End;

    impl Drop for End {
        fn drop(&mut self) {
            MODEL.take();
        }
    }

    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        fields[1].ends_with('s').then_some((start?..end?, fields[4].parse().ok()?))
    };
    let maps = fs::read_to_string("/proc/self/maps").expect("the mappings are listed");
    MODEL.set(Some(Model {
        mappings: maps.lines().filter_map(parse).collect(),
        words: HashMap::new(),
        spare: (0..64).map(|_| Change::default()).collect(),
        barriers: Default::default(),
        first_thread: thread::current().id(),
        cells: HashMap::new(),
        spare_cells: (0..64)
            .filter(|_| copies == Copies::Ordered)
            .map(|_| Rc::new(UnsafeCell::new(())))
            .collect(),
    }));
    End
}

/// Runs work that touches nothing which another thread does, without multiplying the interleavings.
pub fn aside(work: impl FnOnce()) {
    let model = MODEL.take();
    work();
    MODEL.set(model);
}

#[repr(transparent)]
pub struct AtomicU64(std::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub unsafe fn from_ptr<'a>(word: *mut u64) -> &'a Self {
        // SAFETY: the caller's promises are those of the type that this wraps.
        unsafe { &*word.cast() }
    }

    pub fn as_ptr(&self) -> *mut u64 {
        self.0.as_ptr()
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(Relaxed) ^ self.change().map_or(0, |change| change.load(order))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        let Some(change) = self.change() else { return self.0.store(value, order) };
        change.store(value ^ self.0.load(Relaxed), order);
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        let Some(change) = self.change() else { return self.0.swap(value, order) };
        let base = self.0.load(Relaxed);
        base ^ change.swap(value ^ base, order)
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        won: Ordering,
        lost: Ordering,
    ) -> Result<u64, u64> {
        let Some(change) = self.change() else {
            return self.0.compare_exchange(old, new, won, lost);
        };
        let base = self.0.load(Relaxed);
        let result = change.compare_exchange(old ^ base, new ^ base, won, lost);
        result.map(|found| found ^ base).map_err(|found| found ^ base)
    }

    fn change(&self) -> Option<Change> {
        self.with_place(|Model { words, spare, .. }, place| {
            Some(
                words.entry(place).or_insert_with(|| spare.pop().expect("few are touched")).clone(),
            )
        })
    }

    fn cell(&self) -> Option<Rc<UnsafeCell<()>>> {
        self.with_place(|model, place| {
            let cell = model.cells.get(&place).cloned().or_else(|| model.spare_cells.pop())?;
            Some(model.cells.entry(place).or_insert(cell).clone())
        })
    }

    fn with_place<T>(&self, find: impl FnOnce(&mut Model, Place) -> Option<T>) -> Option<T> {
        let address = self.as_ptr().addr();
        MODEL.with_borrow_mut(|model| {
            let model = model.as_mut()?;
            let (range, inode) = model.mappings.iter().find(|it| it.0.contains(&address))?;
            let place = (*inode, address - range.start);
            find(model, place)
        })
    }
}

/// It and a `membarrier` order each other, whichever comes first. Two of these do not.
pub fn compiler_fence(order: Ordering) {
    let own =
        |it: &Model| it.barriers[usize::from(thread::current().id() == it.first_thread)].clone();
    if let Some(barrier) =
        MODEL.with_borrow(|model| model.as_ref().filter(|_| order == SeqCst).map(own))
    {
        barrier.fetch_add(1, AcqRel);
    }
}

pub fn membarrier(command: MembarrierCommand) -> rustix::io::Result<()> {
    if !HAS_BARRIERS.get() {
        return Err(rustix::io::Errno::PERM);
    }
    let barriers = MODEL.with_borrow(|model| model.as_ref().map(|it| it.barriers.clone()));
    if command == MembarrierCommand::GlobalExpedited {
        barriers.iter().flatten().for_each(|barrier| _ = barrier.fetch_add(1, AcqRel));
    }
    Ok(())
}

/// A copy with no order between its words.
///
/// # Safety
/// As `copy::racy`.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    assert!((from.addr() | to.addr() | len).is_multiple_of(8), "a model has whole words");
    for at in (0..len).step_by(8) {
        // SAFETY: both words are aligned, and lie in the ranges.
        let [from, to] = [from, to].map(|it| unsafe { AtomicU64::from_ptr(it.add(at) as _) });
        from.cell().inspect(|cell| cell.with(|_| ()));
        to.cell().inspect(|cell| cell.with_mut(|_| ()));
        to.store(from.load(Relaxed), Relaxed);
    }
}
