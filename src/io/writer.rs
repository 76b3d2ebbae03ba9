//! The writing half.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use super::slice::TimeSlice;
use crate::op::{self, Operation};
use crate::{Endpoint, Error, ErrorKind, Mode, Request, Shared};

/// Writes to an endpoint's stream.
///
/// What a write accepts goes out with no further call. If the connection was full, that takes the
/// worker's progress, and a flush waits for it. A flush asks nothing of the peer:
/// [`Endpoint::flush`] tells that the bytes have arrived. Closing ends this direction only.
///
/// Writes wait while the peer has 8 MiB unread. If accepted bytes could not be sent, every later call
/// fails.
///
/// # Cancel safety
/// A write that is pending has accepted nothing. Dropping the writer loses nothing, and leaves the
/// direction open for as long as the endpoint has another handle.
pub struct Writer<M: Mode = Shared> {
    /// Has the bytes that were accepted when none could go. Its end says that there is room again.
    send: Option<Request<op::Transfer<Vec<u8>>, M>>,
    /// Its buffer, between sends.
    spare: Vec<u8>,
    /// The lane was holding bytes after the last write.
    held: bool,
    /// Waits for the lane to let go of them.
    flush: Option<Request<op::Done, M>>,
    shutdown: Option<Request<op::Done, M>>,
    /// Why accepted bytes were lost.
    failure: Option<Error>,
    time: TimeSlice,
    endpoint: Endpoint<M>,
}

impl<M: Mode> Writer<M> {
    /// The endpoint.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    pub(super) fn new(endpoint: Endpoint<M>) -> Self {
        Self {
            send: None,
            spare: Vec::new(),
            held: false,
            flush: None,
            shutdown: None,
            failure: None,
            time: TimeSlice::default(),
            endpoint,
        }
    }

    pub(super) fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        ready!(self.time.poll_left(cx));
        let Endpoint { worker, peer } = &self.endpoint;
        let written = worker.enter(|engine| {
            engine.keep_up();
            engine.count_post();
            engine.protocol.write_stream(*peer, slices)
        });
        let len = match written {
            Some((len @ 1.., held)) => {
                self.held = held;
                len
            }
            _ => self.send_copy(slices)?,
        };
        self.time.spend(len);
        Poll::Ready(Ok(len))
    }

    /// Waits until the accepted bytes need nothing more of the worker.
    pub(super) fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        if mem::take(&mut self.held) {
            let Endpoint { worker, peer } = &self.endpoint;
            self.flush =
                Some(Request::start(worker, |engine| engine.protocol.see_stream_off(*peer)));
        }
        self.failure = ready!(poll_take(&mut self.flush, cx)).and_then(Result::err);
        Poll::Ready(self.verdict())
    }

    pub(super) fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_gone(cx))?;
        self.shutdown.get_or_insert_with(|| self.endpoint.stream_shutdown());
        let is_cut =
            || self.endpoint.with_protocol(|it, peer| it.is_stream_cut(peer)) == Some(true);
        Poll::Ready(match ready!(poll_take(&mut self.shutdown, cx)) {
            // As with a socket, it is no error that either side has ended the direction already.
            Some(Err(error)) if error.kind() != ErrorKind::Closed || is_cut() => Err(error.into()),
            _ => Ok(()),
        })
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match ready!(poll_take(&mut self.send, cx)) {
            Some(Ok(buffer)) => self.spare = buffer,
            Some(Err(failure)) => self.failure = Some(failure.into()),
            None => {}
        }
        Poll::Ready(self.verdict())
    }

    /// Accepts a few bytes that cannot go yet, unless they never can.
    fn send_copy(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut buffer = mem::take(&mut self.spare);
        buffer.clear();
        for slice in slices {
            buffer.extend_from_slice(&slice[..slice.len().min(MAX_COPY - buffer.len())]);
        }
        let len = buffer.len();
        let mut send = self.endpoint.stream_send(buffer);
        match send.test() {
            Some(result) => self.spare = result?,
            None => self.send = Some(send),
        }
        Ok(len)
    }

    fn verdict(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |error| Err(error.into()))
    }
}

/// The result of the request, if there is one, which is then gone.
fn poll_take<O: Operation, M: Mode>(
    request: &mut Option<Request<O, M>>,
    cx: &mut Context<'_>,
) -> Poll<Option<O::Output<M>>> {
    let Some(pending) = request else { return Poll::Ready(None) };
    let output = ready!(Pin::new(pending).poll(cx));
    *request = None;
    Poll::Ready(Some(output))
}

impl<M: Mode> Drop for Writer<M> {
    fn drop(&mut self) {
        self.send.take().into_iter().for_each(Request::detach);
        self.shutdown.take().into_iter().for_each(Request::detach);
    }
}

impl<M: Mode> Unpin for Writer<M> {}

impl<M: Mode> fmt::Debug for Writer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

/// No transport lends so little, which would make a flush wait for the peer.
const MAX_COPY: usize = 8 << 10;
