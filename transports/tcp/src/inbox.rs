//! The receiving half of a socket.

use std::io;
use std::os::fd::BorrowedFd;

use ucp_transport::{Header, Incoming, Span, SpanMut, malformed};

use crate::lane::TRAITS;
use crate::spares::{CAPACITY, Spares};
use crate::sys;

/// Cuts the byte stream into frames. Small ones are read many at a time; the payload of a large
/// one goes from the socket straight to its destination.
#[derive(Default)]
pub(crate) struct Inbox {
    staged: Vec<u8>,
    /// How much of `staged` has been used.
    used: usize,
    front: Option<Incoming>,
    /// Payload bytes that are still to come and are not wanted.
    unwanted: usize,
    /// The last payload was large, so the next one probably is, and should not be staged.
    in_bulk: bool,
    readable: bool,
    /// No further event will come, so reading must go on until the socket says why.
    hung_up: bool,
    ended: Option<io::Error>,
}

impl Inbox {
    pub fn wake(&mut self, hung_up: bool) {
        self.readable = true;
        self.hung_up |= hung_up;
    }

    pub fn peek(
        &mut self,
        fd: BorrowedFd<'_>,
        spares: &Spares,
        frame: &mut Incoming,
    ) -> io::Result<bool> {
        // Every round reads at least a byte of one bounded frame, or is the last.
        loop {
            let dropped = self.unwanted.min(self.buffered().len());
            self.unwanted -= dropped;
            self.used += dropped;
            if self.front.is_none() {
                self.parse()?;
            }
            if let Some(front) = &self.front {
                let buffered = self.buffered().len();
                let in_pieces = front.len > TRAITS.eager;
                if buffered >= front.left() || (in_pieces && (buffered > 0 || self.readable)) {
                    *frame = *front;
                    return Ok(true);
                }
            }
            if !self.readable {
                if self.buffered().is_empty() {
                    self.used = 0;
                    spares.give(&mut self.staged);
                }
                return self.ended.take().map_or(Ok(false), Err);
            }
            let max = if self.in_bulk && self.unwanted == 0 { LOOK_AHEAD } else { CAPACITY };
            self.receive(fd, spares, &[], max);
        }
    }

    /// `into` is used up.
    #[inline]
    pub fn read(
        &mut self,
        fd: BorrowedFd<'_>,
        spares: &Spares,
        mut into: &mut [SpanMut<'_>],
    ) -> usize {
        let Some(left) = self.front.as_ref().map(Incoming::left) else { return 0 };
        let mut moved = 0;
        while let [room, ..] = into {
            let filled = room.fill(Span::new(self.buffered()).part(0, left - moved));
            (self.used, moved) = (self.used + filled, moved + filled);
            *room = std::mem::replace(room, SpanMut::new(&mut [])).part(filled, left - moved);
            if !room.is_empty() {
                break;
            }
            into = &mut into[1..];
        }
        if !into.is_empty() && self.readable {
            let rest = &into[..into.len().min(sys::MAX_SPANS)];
            let wanted = rest.iter().map(SpanMut::len).sum();
            let look_ahead = if moved + wanted == left { LOOK_AHEAD } else { 0 };
            moved += self.receive(fd, spares, rest, look_ahead).min(wanted);
        }
        match &mut self.front {
            Some(front) if moved < left => front.done += moved,
            front => *front = None,
        }
        moved
    }

    pub fn skip(&mut self) {
        self.unwanted = self.front.take().map_or(0, |front| front.left());
    }

    fn buffered(&self) -> &[u8] {
        &self.staged[self.used..]
    }

    fn parse(&mut self) -> io::Result<()> {
        let (words, _) = self.buffered().as_chunks::<8>();
        let Some((lead, words)) = words.split_first() else { return Ok(()) };
        let lead = u64::from_le_bytes(*lead);
        let mut frame = Incoming::default();
        frame.start(lead);
        if lead & Header::SPARE_BITS != 0 || frame.len > TRAITS.chunk {
            return Err(malformed("bytes that are not a ucp-rs frame"));
        }
        let count = usize::from(frame.header.count);
        let Some(words) = words.get(..count) else { return Ok(()) };
        for (word, bytes) in frame.header.words.iter_mut().zip(words) {
            *word = u64::from_le_bytes(*bytes);
        }
        self.used += 8 * (1 + count);
        self.in_bulk = frame.len > TRAITS.eager;
        self.front = Some(frame);
        Ok(())
    }

    /// One read into `direct`, and then of up to `max` bytes into the staging buffer.
    fn receive(
        &mut self,
        fd: BorrowedFd<'_>,
        spares: &Spares,
        direct: &[SpanMut<'_>],
        max: usize,
    ) -> usize {
        if self.staged.capacity() == 0 {
            self.staged = spares.take();
        }
        self.staged.drain(..std::mem::take(&mut self.used));
        let max = max.min(CAPACITY - self.staged.len());
        let result = sys::receive(fd, direct, &mut self.staged, max);
        self.readable = false;
        match result {
            Ok(0) => {
                let text = "the peer exited, or dropped the connection without closing it";
                self.ended = Some(io::Error::new(io::ErrorKind::UnexpectedEof, text));
            }
            Ok(len) => {
                // After a short read the socket is empty, and new bytes bring a new event.
                self.readable =
                    self.hung_up || len == direct.iter().map(SpanMut::len).sum::<usize>() + max;
                return len;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => self.ended = Some(error),
        }
        0
    }
}

/// Enough for the next header, and little of its payload.
const LOOK_AHEAD: usize = 128;
