//! The sending half of a socket.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::Socket;
use ucp_transport::{Header, Sent, Span};

use crate::spares::Spares;
use crate::sys;

/// Gathers small frames into one write, and writes large payloads from where they lie. What the
/// socket does not take of a frame is copied, so a frame is never left half sent from a buffer
/// that its owner may want back.
#[derive(Default)]
pub(crate) struct Outbox {
    staged: Vec<u8>,
    /// How much of `staged` the socket has taken.
    written: usize,
    /// The socket is full, or not yet connected.
    blocked: bool,
    /// The kernel is keeping back a partial segment.
    corked: bool,
    last_write: Option<Instant>,
    broken: Option<io::Error>,
}

impl Outbox {
    #[inline]
    pub fn send(
        &mut self,
        socket: &Socket,
        spares: &Spares,
        header: &Header,
        payload: &[Span<'_>],
        more: bool,
    ) -> Sent {
        if self.blocked || (self.staged.len() >= BATCH && !self.drain(socket, true)) {
            return Sent::Full;
        }
        let hold = more || !self.staged.is_empty() || self.in_burst();
        if self.staged.capacity() == 0 {
            self.staged = spares.take();
        }
        let (start, len) = (self.staged.len(), payload.iter().map(|span| span.len()).sum());
        self.staged.extend_from_slice(&header.lead(len).to_le_bytes());
        for word in header.words() {
            self.staged.extend_from_slice(&word.to_le_bytes());
        }
        let mut taken = 0;
        if len > COPY_LIMIT.max(payload.len() * COPY_LIMIT_PER_SPAN) {
            taken = self.write(socket, payload, hold);
            if self.blocked {
                self.staged.truncate(start);
                return Sent::Full;
            }
        }
        for span in payload {
            span.part(taken, usize::MAX).append_to(&mut self.staged);
            taken = taken.saturating_sub(span.len());
        }
        if !hold && self.flush(socket, spares) { Sent::Gone } else { Sent::Held }
    }

    pub fn flush(&mut self, socket: &Socket, spares: &Spares) -> bool {
        if !self.drain(socket, false) {
            return false;
        }
        if std::mem::take(&mut self.corked) {
            // Setting the option, though it is set already, pushes out what is kept back.
            let _ = socket.set_tcp_nodelay(true);
        }
        spares.give(&mut self.staged);
        true
    }

    pub fn unblock(&mut self) {
        self.blocked = self.broken.is_some();
    }

    /// Why nothing more can be sent, if that is so.
    pub fn broken(&self) -> Option<&io::Error> {
        self.broken.as_ref()
    }

    /// Whether the last write was so recent that the caller is posting several frames together.
    fn in_burst(&self) -> bool {
        self.last_write.is_some_and(|last| last.elapsed() < BURST)
    }

    /// Writes what is staged, and returns whether all of it went.
    fn drain(&mut self, socket: &Socket, more: bool) -> bool {
        while self.written < self.staged.len() && !self.blocked {
            self.write(socket, &[], more);
        }
        self.written == self.staged.len() && self.broken.is_none()
    }

    /// One write of what is staged and then of `payload`. Returns how much of `payload` went.
    fn write(&mut self, socket: &Socket, payload: &[Span<'_>], more: bool) -> usize {
        let staged = &self.staged[self.written..];
        match sys::send(socket.as_fd(), staged, payload, more) {
            Ok(len) => {
                let beyond = len.checked_sub(staged.len());
                self.corked = more;
                self.last_write = Some(Instant::now());
                self.written += len;
                if beyond.is_some() {
                    self.staged.clear();
                    self.written = 0;
                }
                beyond.unwrap_or(0)
            }
            Err(error) => {
                self.blocked = true;
                if error.kind() != io::ErrorKind::WouldBlock {
                    self.broken = Some(error);
                }
                0
            }
        }
    }
}

/// Payloads up to this size are cheaper to copy than to give a system call of their own.
const COPY_LIMIT: usize = 16 << 10;
/// The same for the spans of a list, on average.
const COPY_LIMIT_PER_SPAN: usize = 256;
/// How much is staged before it is written without waiting for a flush.
const BATCH: usize = 128 << 10;
/// Shorter than any round trip, so that a reply never counts as part of a burst.
const BURST: Duration = Duration::from_micros(4);
