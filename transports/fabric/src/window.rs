//! Numbers a lane's segments, puts them back in order, and bounds those that have not been read.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use foldhash::HashMap;
use ucp_transport::staging::{Inbox, Segment};
use ucp_transport::{Span, SpanMut, malformed};

use crate::ofi::Slots;

/// What ends every message. One that has nothing else takes no number.
#[derive(Clone, Copy)]
pub(crate) struct Trailer {
    /// The receiver's name for the lane.
    pub lane: u64,
    /// The segment's number, or else the next one's.
    pub number: u16,
    /// How many segments the sender has read.
    pub read: u16,
    /// The sender wants to hear when those before `number` have been read.
    pub asks: bool,
    /// The provider has finished with the sender's earlier messages, so one that is missing does not
    /// wait for the sender to run.
    pub is_settled: bool,
}

impl Trailer {
    pub const SIZE: usize = 16;

    #[inline]
    pub fn write(self, mut to: SpanMut<'_>) {
        let rest = u64::from(self.number)
            | u64::from(self.read) << 16
            | u64::from(self.asks) << 32
            | u64::from(self.is_settled) << 33;
        to.fill(Span::new([self.lane, rest].map(u64::to_le_bytes).as_flattened()));
    }

    #[inline]
    pub fn read(from: Span<'_>) -> Self {
        let mut words = [[0; 8]; 2];
        SpanMut::new(words.as_flattened_mut()).fill(from);
        let [lane, rest] = words.map(u64::from_le_bytes);
        let (asks, is_settled) = (rest >> 32 & 1 != 0, rest >> 33 & 1 != 0);
        Self { lane, number: rest as u16, read: (rest >> 16) as u16, asks, is_settled }
    }
}

/// The segments that have been sent, and that the peer has not said it has read.
#[derive(Default)]
pub(crate) struct Sending {
    pub next: u16,
    lengths: VecDeque<usize>,
    bytes: usize,
}

impl Sending {
    /// With half of `window` left, the peer can always read on.
    #[inline]
    pub fn has_room(&self, window: usize) -> bool {
        self.lengths.len() < SEGMENTS && self.bytes < window
    }

    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    #[inline]
    pub fn add(&mut self, len: usize) {
        self.lengths.push_back(len);
        (self.next, self.bytes) = (self.next.wrapping_add(1), self.bytes + len);
    }

    /// Returns whether that is news. It may have been overtaken by a later count.
    #[inline]
    pub fn acknowledge(&mut self, read: u16) -> bool {
        let count = self.lengths.len().saturating_sub(self.next.wrapping_sub(read).into());
        for _ in 0..count {
            self.bytes -= self.lengths.pop_front().unwrap_or(0);
        }
        count > 0
    }
}

/// The segments that have arrived.
#[derive(Default)]
pub(crate) struct Receiving {
    pub inbox: Inbox,
    /// The number of the one that the inbox needs next.
    next: u16,
    /// Those that have overtaken it.
    early: HashMap<u16, Segment>,
    /// What has been read as far as the peer knows, and the bytes that have arrived beyond that.
    told: u16,
    bytes: usize,
    early_bytes: usize,
    asked: Option<u16>,
    /// All before this number are on their way, and this is how long one of them has been.
    overdue: Option<(u16, Duration)>,
}

impl Receiving {
    /// Takes a segment, or gives it back if no correct peer would have sent it.
    #[inline]
    pub fn add(&mut self, number: u16, segment: Segment, limit: usize) -> Result<(), Segment> {
        let place = number.wrapping_sub(self.told);
        let is_new = (self.next.wrapping_sub(self.told)..SEGMENTS as u16).contains(&place);
        if !is_new || self.bytes + self.early_bytes + segment.size() > limit {
            return Err(segment);
        }
        if number != self.next {
            return self.add_early(number, segment);
        }
        let mut next = Some(segment);
        while let Some(segment) = next {
            (self.next, self.bytes) = (self.next.wrapping_add(1), self.bytes + segment.size());
            self.inbox.push(segment);
            next = (!self.early.is_empty()).then(|| self.early.remove(&self.next)).flatten();
            self.early_bytes -= next.as_ref().map_or(0, Segment::size);
        }
        Ok(())
    }

    #[cold]
    fn add_early(&mut self, number: u16, segment: Segment) -> Result<(), Segment> {
        if self.early.contains_key(&number) {
            return Err(segment);
        }
        self.early_bytes += segment.size();
        Ok(_ = self.early.insert(number, segment))
    }

    /// Takes the rest of a trailer, and returns whether a segment has become overdue.
    #[inline]
    pub fn note(&mut self, trailer: &Trailer) -> bool {
        if trailer.asks {
            self.asked =
                self.asked.filter(|it| is_after(*it, trailer.number)).or(Some(trailer.number));
        }
        if !trailer.is_settled || !is_after(trailer.number, self.next) {
            return false;
        }
        let missing = self.overdue.filter(|(number, _)| is_after(*number, self.next));
        self.overdue.replace(missing.unwrap_or((trailer.number, Duration::ZERO))).is_none()
    }

    /// Lets time pass, and returns whether a segment is still overdue.
    pub fn wait(&mut self, step: Duration, patience: Duration) -> io::Result<bool> {
        self.overdue.take_if(|(number, _)| !is_after(*number, self.next));
        let Some((_, waited)) = &mut self.overdue else { return Ok(false) };
        *waited += step;
        if *waited > patience {
            Err(io::Error::other("the fabric has lost a message"))
        } else {
            Ok(true)
        }
    }

    /// How many have been read to their end.
    #[inline]
    pub fn read(&self) -> u16 {
        self.next.wrapping_sub(self.inbox.segments() as u16)
    }

    /// Whether the peer must be told that, without waiting for a segment of this end's.
    #[inline]
    pub fn owes_count(&self, window: usize) -> bool {
        let read = self.read();
        usize::from(read.wrapping_sub(self.told)) >= SEGMENTS / 4
            || (read != self.told && self.bytes - self.inbox.unread() >= window / 4)
            || self.asked.is_some_and(|asked| !is_after(asked, read))
    }

    /// The peer has been told.
    #[inline]
    pub fn tell(&mut self) {
        (self.told, self.bytes) = (self.read(), self.inbox.unread());
        self.asked.take_if(|asked| !is_after(*asked, self.told));
    }

    pub fn clear(self, slots: &mut Slots) {
        self.inbox.clear(slots);
        self.early.into_values().for_each(|segment| _ = segment.free(slots));
    }
}

pub(crate) fn out_of_window() -> io::Error {
    malformed("a segment that is repeated, or beyond its window")
}

/// Numbers wrap round.
#[inline]
fn is_after(number: u16, other: u16) -> bool {
    number.wrapping_sub(other) as i16 > 0
}

/// The most in a window.
const SEGMENTS: usize = 128;
