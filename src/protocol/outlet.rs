//! A peer's lane, with what every sender of frames must keep track of.

use std::collections::VecDeque;
use std::io;

use smallvec::SmallVec;
use ucp_transport::{Grant, Header, Incoming, Lane, Sent, Span, SpanMut, Token, Traits};

use super::wire::Frame;
use crate::Context;
use crate::lanes::AnyLane;

pub(super) struct Outlet {
    pub lane: AnyLane,
    pub traits: Traits,
    /// Frames without a payload. They need no credit, and go before everything else.
    pub control: VecDeque<Frame>,
    /// How many frames have been sent, and how many of them a flush must see confirmed.
    pub frames: u64,
    pub sent: u64,
    /// That number as of the last frame that may change the peer's memory.
    pub written: u64,
    /// The lane needs a flush.
    pub held: bool,
    /// The lane refused a frame, so sending must be tried again.
    pub blocked: bool,
    /// A turn is under way, and will flush the lane at its end.
    pub batching: bool,
}

/// What a loan depends on, of its worker.
#[derive(Clone, Copy)]
pub(super) struct Lender<'a> {
    pub context: &'a Context,
    pub has_thread: bool,
}

impl Outlet {
    pub fn new() -> Self {
        Self {
            lane: AnyLane::Other(Box::new(NoLane)),
            traits: NoLane.traits(),
            control: VecDeque::new(),
            frames: 0,
            sent: 0,
            written: 0,
            held: false,
            blocked: false,
            batching: false,
        }
    }

    /// Puts in a lane, or takes the lane out.
    pub fn replace(&mut self, lane: Option<Box<dyn Lane>>) {
        self.lane = lane.unwrap_or_else(|| Box::new(NoLane)).into();
        self.traits = self.lane.traits();
    }

    /// Returns whether the lane took the frame.
    #[inline(always)]
    pub fn send(&mut self, frame: Frame, payload: Span<'_>) -> bool {
        let sent = self.lane.send(
            #[inline(always)]
            || frame.encode(),
            payload,
            self.batching,
        );
        self.note(sent)
    }

    /// Sends a payload that may lie in several places, and returns its length if the lane took it.
    #[inline]
    pub fn send_spans<'a>(
        &mut self,
        frame: Frame,
        mut spans: impl Iterator<Item = Span<'a>>,
    ) -> Option<usize> {
        let first = spans.next().unwrap_or(Span::EMPTY);
        let Some(second) = spans.next() else {
            return self.send(frame, first).then_some(first.len());
        };
        let mut list = SmallVec::<Span<'_>, 16>::new();
        list.extend([first, second]);
        list.extend(spans);
        self.send_list(frame, &list).then(|| list.iter().map(|span| span.len()).sum())
    }

    #[inline(always)]
    pub fn send_list(&mut self, frame: Frame, payload: &[Span<'_>]) -> bool {
        let sent = self.lane.send_list(frame.encode(), payload, self.batching);
        self.note(sent)
    }

    /// Reads the front frame's next bytes into several places, and returns their number.
    #[inline]
    pub fn read_rooms<'a>(&mut self, mut rooms: impl Iterator<Item = SpanMut<'a>>) -> usize {
        let first = rooms.next().unwrap_or_else(|| SpanMut::new(&mut []));
        let Some(second) = rooms.next() else { return self.lane.read(first) };
        let mut list = SmallVec::<SpanMut<'_>, 16>::new();
        list.extend([first, second]);
        list.extend(rooms.take(MAX_SPANS - 2));
        self.lane.read_list(&mut list)
    }

    #[inline(always)]
    fn note(&mut self, sent: Sent) -> bool {
        match sent {
            Sent::Full => {
                self.blocked = true;
                false
            }
            sent => {
                // Only a flush ends the requests of frames that were held, though they may have gone since.
                self.held |= sent == Sent::Held;
                self.frames += 1;
                true
            }
        }
    }

    /// Sends a frame that a flush must see confirmed.
    #[inline(always)]
    pub fn send_counted(&mut self, frame: Frame, payload: Span<'_>) -> bool {
        let taken = self.send(frame, payload);
        self.sent += u64::from(taken);
        taken
    }

    /// Sends a counted frame that may change the peer's memory.
    #[inline(always)]
    pub fn send_write(&mut self, frame: Frame, payload: Span<'_>) -> bool {
        let taken = self.send(frame, payload);
        if taken {
            self.count_write();
        }
        taken
    }

    #[inline(always)]
    pub fn count_write(&mut self) {
        self.sent += 1;
        self.written = self.sent;
    }

    /// Lends a long payload, unless it should go in frames. Those need this side's progress, so they are
    /// not chosen for their speed unless a thread guarantees that.
    pub fn lend(&mut self, bytes: Span<'_>, lender: Lender<'_>) -> Option<Box<dyn Grant>> {
        let arena = lender.context.pool().arena_of(bytes);
        let declined = arena.is_none() && lender.has_thread && self.lane.prefers_frames();
        if declined { None } else { self.lane.lend(bytes, arena.as_ref()) }
    }

    /// Sends a frame that has no payload.
    pub fn signal(&mut self, frame: Frame) -> bool {
        self.send(frame, Span::EMPTY)
    }

    /// Queues a control frame that a flush must see confirmed.
    pub fn queue_counted(&mut self, frame: Frame) {
        self.sent += 1;
        self.control.push_back(frame);
    }

    /// Sends the control frames, and returns whether all went.
    #[inline]
    pub fn send_control(&mut self) -> bool {
        while let Some(&frame) = self.control.front() {
            if !self.signal(frame) {
                return false;
            }
            self.control.pop_front();
        }
        true
    }

    /// Pushes out what the lane holds, and returns whether all went.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.held = self.held && !self.lane.flush();
        !self.held
    }
}

/// The most places from which a frame of a long transfer is gathered, or to which it is scattered.
pub(super) const MAX_SPANS: usize = 128;

/// Stands in while an endpoint is connecting, and after it has closed.
struct NoLane;

impl Lane for NoLane {
    fn traits(&self) -> Traits {
        Traits { eager: 0, chunk: 0, polled: false, durable: false, direct: None }
    }

    fn watch(&mut self, _token: Token) -> io::Result<()> {
        Ok(())
    }

    fn notify(&mut self, _hint: u8) {}

    fn send(&mut self, _header: &Header, _payload: Span<'_>, _more: bool) -> Sent {
        Sent::Full
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn peek(&mut self, _frame: &mut Incoming) -> io::Result<bool> {
        Ok(false)
    }

    fn read(&mut self, _into: SpanMut<'_>) -> usize {
        0
    }

    fn skip(&mut self) {}
}
