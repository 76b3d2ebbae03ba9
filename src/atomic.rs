//! Atomic operations on a word of a window.

use ucp_transport::{Operator, Update};

use crate::op::Operation;
use crate::protocol::Verb;
use crate::{Endpoint, Key, Mode, Request, op};

/// An atomic operation on a `u32` or a `u64`, in the byte order of the window's host.
///
/// It is atomic against every other one on that word: from any peer over any transport, and from the
/// window's owner. The word's address must be a multiple of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Atomic<T> {
    /// Adds, and wraps around.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Replaces the word.
    Swap(T),
    /// Replaces the word with `new` if it is `expected`.
    CompareSwap {
        /// What the word must be.
        expected: T,
        /// What it then becomes.
        new: T,
    },
}

/// `u32` or `u64`.
pub trait Word: sealed::Width {}

pub(crate) mod sealed {
    pub trait Width: Copy + Into<u64> + 'static {
        fn from_low_bits(bits: u64) -> Self;
    }
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {}

        impl sealed::Width for $word {
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

words!(u32, u64);

impl<T: Word> Atomic<T> {
    #[inline(always)]
    pub(crate) fn update(self) -> Update {
        let (operator, operand, expected) = match self {
            Self::Add(operand) => (Operator::Add, operand, 0),
            Self::And(operand) => (Operator::And, operand, 0),
            Self::Or(operand) => (Operator::Or, operand, 0),
            Self::Xor(operand) => (Operator::Xor, operand, 0),
            Self::Swap(new) => (Operator::Swap, new, 0),
            Self::CompareSwap { expected, new } => (Operator::CompareSwap, new, expected.into()),
        };
        Update { operator, wide: size_of::<T>() == 8, operand: operand.into(), expected }
    }
}

/// Atomics. They are ordered as puts are.
impl<M: Mode> Endpoint<M> {
    /// Applies `atomic` to the word at `offset`, and yields what the word was. The key must allow
    /// reading and writing.
    ///
    /// ```
    /// # use ucp::{Access, Atomic, Worker};
    /// # let worker = Worker::new()?;
    /// # let listener = worker.listen("127.0.0.1:0")?;
    /// # let connecting = worker.connect(listener.local_addr());
    /// # let (_accepted, peer) = (listener.accept().wait()?, connecting.wait()?);
    /// let counter = worker.expose(worker.alloc(8)?, Access::ReadWrite)?;
    /// counter.atomic(0, Atomic::Add(5_u64))?;
    /// assert_eq!(peer.fetch_atomic(&counter.key(), 0, Atomic::Add(1_u64)).wait()?, 5);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// # Cancel safety
    /// Aborting and dropping do the same. It is applied once or not at all, and the outcome is
    /// [`Unknown`](crate::Outcome::Unknown) if it had been sent.
    #[inline(always)]
    pub fn fetch_atomic<T: Word>(
        &self,
        key: &Key,
        offset: usize,
        atomic: Atomic<T>,
    ) -> Request<op::Fetch<T>, M> {
        self.update((key, offset), atomic.update(), true)
    }

    /// Applies `atomic` without waiting for the result. It ends as a [put](Self::put) does, so it takes
    /// a flush to tell that it has been applied.
    ///
    /// # Cancel safety
    /// Aborting and dropping do the same: it is withdrawn, unless it has been sent.
    #[inline(always)]
    pub fn atomic<T: Word>(
        &self,
        key: &Key,
        offset: usize,
        atomic: Atomic<T>,
    ) -> Request<op::Apply, M> {
        self.update((key, offset), atomic.update(), false)
    }

    #[inline(always)]
    fn update<O>(&self, word: (&Key, usize), update: Update, fetches: bool) -> Request<O, M>
    where
        O: Operation<Buffer = (), Brief = u64>,
    {
        self.post(
            Verb::Atomic,
            (),
            #[inline(always)]
            |engine, _| engine.protocol.atomic(self.id().0, word, update, fetches),
        )
    }
}
