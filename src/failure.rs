//! An error that carries the operation's buffer.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures_channel::oneshot;
use ucp_transport::Process;

use crate::engine::block_on;
use crate::{Error, ErrorKind, Outcome};

/// A failed operation's [`Error`], together with the buffer that it was given.
///
/// `?` turns it into a plain [`Error`] or an [`io::Error`], and drops the buffer.
pub struct Failure<B>(Box<(Error, Result<B, Reclaim<B>>)>);

impl<B> Failure<B> {
    #[cold]
    pub(crate) fn new(error: Error, buffer: Result<B, Reclaim<B>>) -> Self {
        Self(Box::new((error, buffer)))
    }

    /// There is no buffer if it has been handed over already.
    #[cold]
    pub(crate) fn with(error: Error, buffer: Option<B>) -> Self {
        Self::new(error, buffer.ok_or_else(Reclaim::never))
    }

    /// Why the operation failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The error's kind.
    pub fn kind(&self) -> ErrorKind {
        self.error().kind()
    }

    /// How far the operation got.
    pub fn outcome(&self) -> Outcome {
        self.error().outcome()
    }

    /// The buffer, quiet: the operation will never write it again, and nothing written to it from
    /// now on is delivered.
    ///
    /// # Errors
    /// The buffer could not be made quiet in time, and the [`Reclaim`] yields it once it is. Only a
    /// window's revoke fails so, when a peer is frozen in the middle of a direct write.
    pub fn into_buffer(self) -> Result<B, Reclaim<B>> {
        self.0.1
    }

    /// The error, and what [`into_buffer`](Self::into_buffer) returns.
    pub fn into_parts(self) -> (Error, Result<B, Reclaim<B>>) {
        *self.0
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<B> std::error::Error for Failure<B> {}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.0.0
    }
}

impl<B> From<Failure<B>> for io::Error {
    fn from(failure: Failure<B>) -> Self {
        Error::from(failure).into()
    }
}

/// A future that yields a buffer once nothing can touch it.
///
/// It neither keeps its worker running nor drives it, and fails if the worker ends first.
///
/// # Cancel safety
/// Dropping it frees the buffer, once that is quiet.
#[must_use = "dropping it gives up the buffer"]
pub struct Reclaim<B>(oneshot::Receiver<B>, Process);

impl<B> Reclaim<B> {
    /// The result, if there is one yet.
    pub fn test(&mut self) -> Option<Result<B, Error>> {
        if !self.1.is_current() {
            return Some(Err(Error::forked()));
        }
        self.0.try_recv().map_err(lost).transpose()
    }

    /// Blocks until there is a result. Another thread must be driving the worker.
    pub fn wait(self) -> Result<B, Error> {
        block_on(self)
    }

    pub(crate) fn new(receiver: oneshot::Receiver<B>) -> Self {
        Self(receiver, Process::current())
    }

    /// For a buffer that has been handed over already, or that is another process's.
    fn never() -> Self {
        Self::new(oneshot::channel().1)
    }
}

impl<B> Future for Reclaim<B> {
    type Output = Result<B, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.test().map_or_else(|| Pin::new(&mut self.0).poll(cx).map_err(lost), Poll::Ready)
    }
}

impl<B> fmt::Debug for Reclaim<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaim").finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Reclaim<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NOT_QUIET)
    }
}

impl<B> std::error::Error for Reclaim<B> {}

/// Lets `?` give up a buffer that is not quiet yet.
impl<B> From<Reclaim<B>> for Error {
    fn from(_: Reclaim<B>) -> Self {
        Self::new(ErrorKind::TimedOut, NOT_QUIET)
    }
}

fn lost(_: oneshot::Canceled) -> Error {
    Error::new(ErrorKind::Closed, "no worker holds the buffer").during("reclaim")
}

const NOT_QUIET: &str = "the buffer could not be made quiet in time";
