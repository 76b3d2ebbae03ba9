//! The reading half.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use super::slice::TimeSlice;
use crate::{Endpoint, Mode, Request, Shared, op};

/// Reads an endpoint's stream. It has a buffer, so it needs no `BufReader`.
///
/// The stream ends when the peer shuts it down or closes gracefully. A peer that failed is an error,
/// after the bytes that had arrived. Readers and receives that are in use at once share the bytes.
///
/// # Cancel safety
/// A read that is pending has taken nothing from the reader. Dropping the reader puts what it has
/// not handed out back at the front of the stream.
pub struct Reader<M: Mode = Shared> {
    /// While there is one, it has the buffer.
    receive: Option<Request<op::Read<Vec<u8>>, M>>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// The last bytes filled the buffer, so more have probably arrived.
    full: bool,
    time: TimeSlice,
    endpoint: Endpoint<M>,
}

/// What a caller reads into.
pub(super) trait Room {
    fn remaining(&self) -> usize;

    /// Appends bytes that fit.
    fn put(&mut self, bytes: &[u8]);

    /// The front of what remains: at least `len` bytes of it, or all.
    fn front(&mut self, len: usize) -> &mut [u8];

    /// Counts bytes that were written to the front.
    fn advance(&mut self, len: usize);
}

impl<M: Mode> Reader<M> {
    /// The endpoint.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    pub(super) fn new(endpoint: Endpoint<M>) -> Self {
        let time = TimeSlice::default();
        Self { receive: None, buffer: Vec::new(), unread: 0..0, full: false, time, endpoint }
    }

    /// Bytes that have arrived go straight to `room`. Only a wait needs the buffer, because a request
    /// cannot keep what is borrowed.
    pub(super) fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
        room: &mut impl Room,
    ) -> Poll<io::Result<()>> {
        ready!(self.time.poll_left(cx));
        let idle = self.unread.is_empty() && self.receive.is_none();
        if room.remaining() == 0 || (idle && self.take_arrived(room)) {
            return Poll::Ready(Ok(()));
        }
        let bytes = ready!(self.poll_buffer(cx))?;
        let len = bytes.len().min(room.remaining());
        room.put(&bytes[..len]);
        self.skip(len);
        if self.full && room.remaining() > 0 {
            self.take_arrived(room);
        }
        Poll::Ready(Ok(()))
    }

    /// The unread bytes, which are none only at the end of the stream.
    pub(super) fn poll_buffer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        if self.unread.is_empty() {
            ready!(self.time.poll_left(cx));
            let receive = self.receive.get_or_insert_with(|| {
                let buffer = grown(mem::take(&mut self.buffer), mem::take(&mut self.full));
                self.unread = 0..0;
                self.endpoint.stream_recv(buffer)
            });
            let result = ready!(Pin::new(receive).poll(cx));
            self.receive = None;
            (self.buffer, self.unread.end) = result?;
            self.full = self.unread.end == self.buffer.len();
        }
        Poll::Ready(Ok(&self.buffer[self.unread.clone()]))
    }

    pub(super) fn skip(&mut self, len: usize) {
        let len = len.min(self.unread.len());
        self.unread.start += len;
        self.time.spend(len);
    }

    /// Returns whether there were any bytes.
    fn take_arrived(&mut self, room: &mut impl Room) -> bool {
        let Endpoint { worker, peer } = &self.endpoint;
        let read = worker.enter(|engine| {
            engine.count_user_turn();
            engine.protocol.read_stream(*peer, |len| room.front(len))
        });
        let Some(len @ 1..) = read else { return false };
        room.advance(len);
        self.time.spend(len);
        // The buffer is not what limits this reader.
        self.full = false;
        true
    }
}

/// A buffer stays small, and so does the copy out of it, unless all the bytes have to go through it.
fn grown(buffer: Vec<u8>, was_full: bool) -> Vec<u8> {
    let len = (buffer.len() << u8::from(was_full)).clamp(MIN_BUFFER, MAX_BUFFER);
    if len == buffer.len() { buffer } else { vec![0; len] }
}

impl<M: Mode> Drop for Reader<M> {
    fn drop(&mut self) {
        if !self.unread.is_empty() {
            let bytes = &self.buffer[self.unread.clone()];
            self.endpoint.with_protocol(|protocol, peer| protocol.unread_stream(peer, bytes));
        }
    }
}

impl<M: Mode> Unpin for Reader<M> {}

impl<M: Mode> fmt::Debug for Reader<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

const MIN_BUFFER: usize = 8 << 10;
const MAX_BUFFER: usize = 256 << 10;
