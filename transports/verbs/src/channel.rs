//! The queue pair that carries a lane's frames, as a stream of segments of up to one slot each.
//!
//! Every segment takes a credit, and its immediate word returns those that are owed. The last
//! credit is kept for a segment that does nothing else, so that the two ends cannot both run dry.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use ucp_transport::staging::{Inbox, Outbox, Packing, Segment, Slot};
use ucp_transport::{Header, Incoming, Sent, Span, SpanMut, Ticket, Token, malformed};

use crate::guards;
use crate::handshake::Path;
use crate::hub::{Hub, Seat};
use crate::ibv::{Completion, Local, QueuePair, SLOT, Work};
use crate::inlet::{FLOOR, MAX_WINDOW};
use crate::send_queue::{self, SendQueue};
use crate::station::{Common, Member, Members};

pub(crate) struct Channel {
    queue: SendQueue<Then>,
    pub token: Option<Token>,
    inbox: Inbox,
    outbox: Outbox,
    /// The segments that this end may send.
    credits: usize,
    /// The peer's credits, its segments in the inbox's slots, and `owed`, together.
    window: usize,
    /// The peer's credits, as far as its segments have arrived.
    granted: usize,
    owed: usize,
    /// The guards to check, each with whether to mark it, and the results.
    checks: VecDeque<(Ticket, bool)>,
    verdicts: VecDeque<bool>,
    probes: bool,
    /// No frame is taken until the outbox is empty, since only then do the sends in it end.
    full: bool,
    /// The worker is waiting for something to go out.
    awaited: bool,
    /// When frames were last posted, unless some have arrived since.
    last_post: Option<Instant>,
    /// The slots of inline sends, which are free once the chain has been posted.
    inlined: Vec<Slot>,
    failure: Option<io::Error>,
}

/// What the peer must know of one end.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub number: u32,
    pub sequence: u32,
    pub window: u32,
}

/// What to do when a request has completed.
#[derive(Default)]
enum Then {
    #[default]
    Nothing,
    Free(Slot),
    /// The slot has a guard's value, which should be this stamp.
    Compare(Slot, u64),
}

impl Channel {
    pub fn create(hub: &Arc<Mutex<Hub>>, path: &Path) -> io::Result<Seat<Self>> {
        let seat = Seat::new(hub, &path.context, |common| {
            let receives = common.inlet.queue(&common.context)?;
            let pair = QueuePair::new(
                &common.completions,
                Some(&receives),
                send_queue::DEPTH,
                &path.link,
            )?;
            let window = common.inlet.admit()?;
            Ok(Self {
                queue: SendQueue::new(pair),
                token: None,
                inbox: Inbox::default(),
                outbox: Outbox::default(),
                credits: 0,
                window,
                granted: 0,
                owed: window,
                checks: VecDeque::new(),
                verdicts: VecDeque::new(),
                probes: false,
                full: false,
                awaited: false,
                last_post: None,
                inlined: Vec::new(),
                failure: None,
            })
        });
        let seat = seat.map_err(|error| path.blame(&error))?;
        seat.with(Self::grant).map(|_| seat)
    }

    pub fn end(&self) -> End {
        let QueuePair { number, sequence, .. } = self.queue.pair;
        End { number, sequence, window: self.granted as u32 }
    }

    /// Starts to connect. The side that `probes` then sends a packet of the largest size, which the
    /// peer's device acknowledges. The channel has not drained until all that is done.
    pub fn connect(
        &mut self,
        path: &Path,
        peer: End,
        probes: bool,
        common: &Common,
    ) -> io::Result<()> {
        if !(FLOOR..=MAX_WINDOW).contains(&(peer.window as usize)) {
            return Err(malformed("a window of the wrong size"));
        }
        (self.credits, self.probes) = (peer.window as usize, probes);
        self.queue.pair.connect(&path.link, (peer.number, peer.sequence), &common.alarms)
    }

    pub fn connected(&mut self, common: &mut Common) {
        match self.queue.pair.take_result() {
            Some(Err(error)) => self.fail(error, false, common),
            Some(Ok(())) if self.probes && self.failure.is_none() => {
                self.credits -= 1;
                let padding = common.beacon.local(0, SLOT / 2);
                self.queue.push(Work::Send(PADDING), padding, Then::Nothing, common);
                self.queue.signal();
                self.pump(common);
            }
            _ => common.wake(self.token),
        }
    }

    #[inline]
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[Span<'_>],
        more: bool,
        common: &mut Common,
    ) -> Sent {
        if self.outbox.segments() >= BACKLOG && !self.full {
            self.full = !self.flush(common);
        }
        self.full &= self.outbox.segments() > 0;
        if self.full || self.failure.is_some() {
            return Sent::Full;
        }
        let hold = more || self.outbox.segments() > 0 || self.is_in_burst();
        let packing = Packing { segment: SLOT, in_slots: self.credits.saturating_sub(1) };
        self.outbox.append(header, payload, packing, &mut common.staging);
        if !hold && self.flush(common) { Sent::Gone } else { Sent::Held }
    }

    #[inline]
    pub fn flush(&mut self, common: &mut Common) -> bool {
        self.pump(common);
        self.outbox.segments() == 0 && self.failure.is_none()
    }

    pub fn drain(&mut self, common: &mut Common) -> bool {
        self.queue.signal_all(common);
        let drained = self.flush(common) && self.queue.is_idle() && self.queue.pair.is_connected();
        self.awaited |= !drained;
        drained
    }

    /// Whether `peek` has nothing to go on.
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.inbox.has_frame()
    }

    #[inline]
    pub fn peek(&mut self, frame: &mut Incoming, common: &mut Common) -> Result<bool, &io::Error> {
        match self.inbox.peek(frame, MAX_PAYLOAD, &common.inlet.slots) {
            Ok(true) => return Ok(true),
            // A narrow window cannot hold all of a long frame.
            Ok(false) if self.window < WIDE && self.inbox.is_in_frame() => {
                let freed = self.inbox.spill(&mut common.inlet.slots);
                self.release(freed, common);
            }
            Ok(false) => {}
            Err(error) => self.failure = Some(error),
        }
        self.failure.as_ref().map_or(Ok(false), Err)
    }

    /// Reads the front frame's payload, or with no destination, skips it.
    #[inline]
    pub fn read(&mut self, into: Option<SpanMut<'_>>, common: &mut Common) -> usize {
        let (moved, freed) = self.inbox.read(into, &mut common.inlet.slots);
        self.release(freed, common);
        moved
    }

    pub fn check(&mut self, ticket: &Ticket, marks: bool) {
        self.checks.push_back((*ticket, marks));
    }

    pub fn verdict(&mut self) -> Option<bool> {
        self.verdicts.pop_front()
    }

    /// Takes a segment that has arrived.
    #[inline]
    pub fn receive(&mut self, slot: Slot, completion: &Completion, common: &mut Common) {
        let (Some((len, word)), 1..) = (completion.received(), self.granted) else {
            common.inlet.slots.give(slot);
            let uncredited = || malformed("a segment without credit, or of the wrong kind");
            let error = if completion.is_success() { uncredited() } else { completion.error() };
            return self.fail(error, false, common);
        };
        self.granted -= 1;
        common.inlet.redeem();
        self.credits = MAX_WINDOW.min(self.credits + (word & CREDITS) as usize);
        if word & HUNGRY != 0 {
            let extra = common.inlet.widen(self.window);
            (self.window, self.owed) = (self.window + extra, self.owed + extra);
        }
        if len == 0 || word & PADDING != 0 {
            common.inlet.slots.give(slot);
            self.owed += 1;
        } else {
            self.inbox.push(Segment::Received(slot, len));
            self.last_post = None;
            common.wake(self.token);
        }
        self.resume(common);
    }

    /// Takes the completion of a request of its own.
    pub fn complete(&mut self, completion: &Completion, common: &mut Common) {
        if !completion.is_success() {
            self.fail(completion.error(), false, common);
        }
        while let Some((then, _)) = self.queue.retire(completion.id(), common) {
            if let (Then::Compare(slot, stamp), true) = (&then, completion.is_success()) {
                self.verdicts.push_back(guards::value(&common.staging, slot) == *stamp);
                common.wake(self.token);
            }
            then.free(common);
        }
        self.resume(common);
    }

    /// Sends what was waiting for credit, room or a slot.
    #[inline]
    pub fn resume(&mut self, common: &mut Common) {
        if std::mem::take(&mut self.awaited) {
            common.wake(self.token);
            self.pump(common);
        } else if self.owes_many() {
            self.pump(common);
        }
    }

    #[cold]
    pub fn fail(&mut self, error: io::Error, lost: bool, common: &mut Common) {
        self.failure.get_or_insert(error);
        self.queue.halt(lost, common);
        common.wake(self.token);
    }

    /// Whether frames were posted so recently that the caller is posting several together.
    #[inline]
    fn is_in_burst(&self) -> bool {
        self.last_post.is_some_and(|last| last.elapsed() < BURST)
    }

    #[inline]
    fn owes_many(&self) -> bool {
        self.owed >= self.window / 2
    }

    #[inline]
    fn release(&mut self, slots: usize, common: &mut Common) {
        self.owed += slots;
        if self.owes_many() {
            self.pump(common);
        }
    }

    /// Returns the credits that the next segment gives the peer.
    #[inline]
    fn grant(&mut self, common: &mut Common) -> io::Result<u32> {
        let cut = common.inlet.narrow(self.window, self.owed.saturating_sub(FLOOR));
        let credits = std::mem::take(&mut self.owed) - cut;
        (self.window, self.granted) = (self.window - cut, self.granted + credits);
        common.inlet.promise(credits, &mut common.counts).map(|()| credits as u32)
    }

    /// Posts all that can go, as one chain.
    fn pump(&mut self, common: &mut Common) {
        if let Err(error) = self.try_pump(common) {
            self.fail(error, false, common);
        }
        self.inlined.drain(..).for_each(|slot| common.staging.give(slot));
        self.awaited |= self.outbox.segments() > 0 || !self.checks.is_empty();
    }

    #[inline]
    fn try_pump(&mut self, common: &mut Common) -> io::Result<()> {
        let (number, mut holds_slots, mut has_frames) = (self.number(), false, false);
        while let Some((ticket, marks)) = self.checks.front()
            && self.queue.room(common) >= 2
            && let Some(slot) = common.stage(number)
        {
            let [mark, look] = guards::check(ticket, &mut common.staging, &slot);
            if *marks {
                self.queue.push(mark.0, mark.1, Then::Nothing, common);
            }
            self.queue.push(look.0, look.1, Then::Compare(slot, ticket.stamp), common);
            self.checks.pop_front();
            holds_slots = true;
        }
        while self.credits > 1 && self.queue.room(common) > 0 && self.outbox.segments() > 0 {
            let Some((slot, len)) = self.outbox.pop(&mut common.staging) else {
                common.starve(number);
                break;
            };
            self.credits -= 1;
            let local = Local::in_slot(&common.staging, &slot, 0, len);
            let then = if self.queue.pair.inlines(&local) {
                self.inlined.push(slot);
                Then::Nothing
            } else {
                holds_slots = true;
                Then::Free(slot)
            };
            let word = self.grant(common)? | if self.credits == 1 { HUNGRY } else { 0 };
            self.queue.push(Work::Send(word), local, then, common);
            has_frames = true;
        }
        if self.owes_many() && self.credits > 0 && self.queue.room(common) > 0 {
            self.credits -= 1;
            let word = self.grant(common)?;
            self.queue.push(Work::Send(word), Local::default(), Then::Nothing, common);
        }
        if holds_slots {
            self.queue.signal();
        }
        self.queue.post(common)?;
        if has_frames {
            self.last_post = Some(Instant::now());
        }
        Ok(())
    }
}

impl Member for Channel {
    const ENTRIES: usize = send_queue::ENTRIES + FLOOR;

    #[inline]
    fn table(members: &mut Members) -> &mut HashMap<u32, Self> {
        &mut members.channels
    }

    fn number(&self) -> u32 {
        self.queue.pair.number
    }

    fn halt(&mut self, common: &mut Common) {
        self.token = None;
        self.queue.halt(false, common);
    }

    fn is_drained(&self) -> bool {
        self.queue.is_drained()
    }

    fn leave(self, common: &mut Common) {
        self.queue.destroy(common).into_iter().for_each(|then| then.free(common));
        self.inbox.clear(&mut common.inlet.slots);
        self.outbox.clear(&mut common.staging);
        common.inlet.dismiss(self.window, self.granted);
    }
}

impl Then {
    #[inline]
    fn free(self, common: &mut Common) {
        if let Self::Free(slot) | Self::Compare(slot, _) = self {
            common.staging.give(slot);
        }
    }
}

/// The longest payload of a frame. Above it, an RDMA read and its validation beat two copies.
pub(crate) const MAX_PAYLOAD: usize = 32 << 10;
/// With half of such a window owed, the other half still holds the longest frame.
const WIDE: usize = 16;
/// The outbox is full if this many segments cannot all be posted.
const BACKLOG: usize = 16;
const BURST: Duration = Duration::from_micros(4);

/// The parts of a segment's immediate word.
const CREDITS: u32 = 0xffff;
/// The sender has no credit left for frames.
const HUNGRY: u32 = 1 << 16;
/// The bytes mean nothing.
const PADDING: u32 = 1 << 17;
