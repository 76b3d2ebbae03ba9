//! Atomic operations on a word that others may be reading and writing in any way.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::SpanMut;

/// An atomic operation on one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    /// What is done to the word.
    pub operator: Operator,
    /// Whether the word has 64 bits, rather than 32.
    pub wide: bool,
    /// The second operand, or the new value.
    pub operand: u64,
    /// What a compare-swap must find.
    pub expected: u64,
}

/// What an [`Update`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// Adds, and wraps around.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replaces the word.
    Swap,
    /// Replaces the word if it is the expected one.
    CompareSwap,
}

impl Update {
    /// The word's number of bytes.
    #[inline]
    pub fn size(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }
}

impl SpanMut<'_> {
    /// Updates the word at the front, and returns what it was. None if the span is shorter than the
    /// word, or its address is not a multiple of the word's size.
    #[inline]
    pub fn update(&mut self, update: &Update) -> Option<u64> {
        let fits = self.len() >= update.size() && self.as_ptr().addr() & (update.size() - 1) == 0;
        // SAFETY: the word is aligned, and lies in the span.
        fits.then(|| unsafe { (&raw const APPLY).read_volatile()(self.as_ptr(), update) })
    }
}

/// As with copies, the compiler cannot see into the call. So a race with an access of another size
/// has the meaning that the processor gives it.
static APPLY: unsafe fn(*mut u8, &Update) -> u64 = apply;

/// # Safety
/// The word must be aligned and writable.
unsafe fn apply(word: *mut u8, update: &Update) -> u64 {
    macro_rules! on {
        ($word:expr) => {{
            let (word, operand) = ($word, update.operand as _);
            match update.operator {
                Operator::Add => word.fetch_add(operand, SeqCst),
                Operator::And => word.fetch_and(operand, SeqCst),
                Operator::Or => word.fetch_or(operand, SeqCst),
                Operator::Xor => word.fetch_xor(operand, SeqCst),
                Operator::Swap => word.swap(operand, SeqCst),
                Operator::CompareSwap => word
                    .compare_exchange(update.expected as _, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|found| found),
            }
        }};
    }
    // SAFETY: the caller vouches for the word.
    unsafe {
        if update.wide {
            on!(AtomicU64::from_ptr(word.cast()))
        } else {
            on!(AtomicU32::from_ptr(word.cast())).into()
        }
    }
}
