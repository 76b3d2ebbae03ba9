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

pub use loom::sync::atomic::fence;
use rustix::thread::MembarrierCommand;

type Change = Rc<loom::sync::atomic::AtomicU64>;

struct Model {
    /// The shared mappings, each with its file's inode.
    mappings: Vec<(Range<usize>, usize)>,
    /// By inode and offset, since each process has addresses of its own.
    words: HashMap<(usize, usize), Change>,
    /// Made beforehand, since loom takes the making of an atomic for a plain write.
    spare: Vec<Change>,
    barriers: Change,
}

thread_local! {
    // All of loom's threads run on one of the system's.
    static MODEL: RefCell<Option<Model>> = const { RefCell::new(None) };
    /// Whether `membarrier` is allowed.
    pub static HAS_BARRIERS: Cell<bool> = const { Cell::new(true) };
}

/// Models the shared mappings that exist, until the result is dropped.
pub fn begin() -> impl Drop {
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
        barriers: Change::default(),
    }));
    End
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
        let address = self.as_ptr().addr();
        MODEL.with_borrow_mut(|model| {
            let Model { mappings, words, spare, .. } = model.as_mut()?;
            let (range, inode) = mappings.iter().find(|(range, _)| range.contains(&address))?;
            let word = words.entry((*inode, address - range.start));
            Some(word.or_insert_with(|| spare.pop().expect("a model touches few words")).clone())
        })
    }
}

/// It and `membarrier` order each other, whichever comes first, and nothing else.
pub fn compiler_fence(_: Ordering) {
    if let Some(barriers) = MODEL.with_borrow(|model| model.as_ref().map(|it| it.barriers.clone()))
    {
        barriers.fetch_add(1, AcqRel);
    }
}

pub fn membarrier(_: MembarrierCommand) -> rustix::io::Result<()> {
    HAS_BARRIERS.get().then(|| compiler_fence(SeqCst)).ok_or(rustix::io::Errno::PERM)
}

/// A copy that may race, with no order between its words.
///
/// # Safety
/// As `copy::racy`.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    assert!((from.addr() | to.addr() | len).is_multiple_of(8), "a model has whole words");
    for at in (0..len).step_by(8) {
        // SAFETY: both words are aligned, and lie in the ranges.
        let [from, to] = [from, to].map(|it| unsafe { AtomicU64::from_ptr(it.add(at) as _) });
        to.store(from.load(Relaxed), Relaxed);
    }
}
