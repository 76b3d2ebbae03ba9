//! One lane's frames, as a stream of segments over its station's endpoint.

use std::io;
use std::time::{Duration, Instant};

use ucp_transport::staging::{Outbox, Packing, Segment};
use ucp_transport::{Header, Incoming, Sent, Span, SpanMut, Token};

use crate::ofi::Refusal;
use crate::post::Route;
use crate::profile::{EAGER, Profile};
use crate::station::Common;
use crate::window::{self, Receiving, Sending, Trailer};

pub(crate) struct Channel {
    /// Its place in the station in the low bits, and a secret in the others.
    pub name: u64,
    pub token: Option<Token>,
    /// With the peer's name for its end.
    route: Option<(Route, u64)>,
    outbox: Outbox,
    sending: Sending,
    receiving: Receiving,
    /// The peer must be asked to say when it has read all that has been sent.
    must_ask: bool,
    /// How far it has been asked.
    asked: Option<u16>,
    /// That was after all the sends before had completed.
    asked_settled: bool,
    /// Nothing has come from the peer, and the path needs proving.
    is_probing: bool,
    /// No frame is taken until all have gone, since only then do the sends among them end.
    is_full: bool,
    /// The worker is waiting for something to go out.
    is_awaited: bool,
    /// The station will try again, since nothing would say when there is room.
    is_retried: bool,
    /// When frames were last posted, unless some have arrived since.
    last_post: Option<Instant>,
    /// Nothing has been sent since it last drained.
    has_drained: bool,
    failure: Option<io::Error>,
    /// Its lane has gone, and it stays only for its sends.
    is_orphan: bool,
}

impl Channel {
    pub fn new(name: u64) -> Self {
        Self {
            name,
            token: None,
            route: None,
            outbox: Outbox::default(),
            sending: Sending::default(),
            receiving: Receiving::default(),
            must_ask: false,
            asked: None,
            asked_settled: false,
            is_probing: false,
            is_full: false,
            is_awaited: false,
            is_retried: false,
            last_post: None,
            has_drained: false,
            failure: None,
            is_orphan: false,
        }
    }

    #[inline]
    pub fn place(name: u64) -> usize {
        (name % PLACES) as usize
    }

    /// The side that `probes` has not drained until the peer has answered.
    pub fn connect(&mut self, route: Route, peer: u64, probes: bool, common: &mut Common) {
        (self.route, self.is_probing, self.must_ask) = (Some((route, peer)), probes, probes);
        self.pump(common);
    }

    #[inline]
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[Span<'_>],
        more: bool,
        common: &mut Common,
    ) -> Sent {
        if self.backlog() >= BACKLOG && !self.is_full {
            self.pump(common);
            self.is_full = self.outbox.segments() > 0;
        }
        self.is_full &= !self.is_flushed(common);
        if self.is_full || self.failure.is_some() {
            self.is_awaited = true;
            return Sent::Full;
        }
        let hold = more || self.outbox.segments() > 0 || self.is_in_burst();
        self.append(header, payload, common);
        if !hold && self.flush(common) { Sent::Gone } else { Sent::Held }
    }

    /// Adds a frame even if the channel is full. It needs a flush.
    #[inline]
    pub fn append(&mut self, header: &Header, payload: &[Span<'_>], common: &mut Common) {
        let Profile { short, slot, .. } = common.profile;
        let is_short = payload.iter().map(|span| span.len()).sum::<usize>() <= EAGER;
        let segment = if is_short { short } else { slot } - Trailer::SIZE;
        let packing = Packing { segment, in_slots: usize::MAX };
        self.outbox.append(header, payload, packing, &mut common.post.sends);
    }

    /// The bytes that have not been posted.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.outbox.bytes()
    }

    #[inline]
    pub fn flush(&mut self, common: &mut Common) -> bool {
        self.pump(common);
        let flushed = self.is_flushed(common);
        self.is_awaited |= !flushed;
        flushed
    }

    /// Where messages keep their order, one that has been transmitted stands for all before it.
    /// Elsewhere each completes only then.
    pub fn drain(&mut self, common: &mut Common) -> bool {
        let needs_marker = common.is_ordered && self.asked != Some(self.sending.next);
        if self.flush(common) && !self.sending.is_empty() && needs_marker {
            self.ask(common);
        }
        let is_out = self.sending.is_empty() || (!self.must_ask && self.is_idle());
        let drained = is_out && self.is_flushed(common) && !self.is_probing;
        (self.is_awaited, self.has_drained) = (self.is_awaited || !drained, drained);
        drained
    }

    /// Sends a message that has a completion, and so an error that names this channel. It and its
    /// reply show each side whether a segment is missing.
    pub fn ask(&mut self, common: &mut Common) {
        self.must_ask = true;
        self.pump(common);
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether `peek` has nothing to go on.
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.receiving.inbox.has_frame()
    }

    #[inline]
    pub fn peek(&mut self, frame: &mut Incoming, common: &Common) -> io::Result<bool> {
        match self.receiving.inbox.peek(frame, common.profile.chunk, &common.post.receives) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => self.failure = Some(error),
        }
        let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
        self.failure.as_ref().map(copy).map_or(Ok(false), Err)
    }

    /// Reads the front frame's payload, or with no destination, skips it.
    #[inline]
    pub fn read(&mut self, into: Option<SpanMut<'_>>, common: &mut Common) -> usize {
        let (moved, _) = self.receiving.inbox.read(into, &mut common.post.receives);
        if self.receiving.owes_count(common.profile.window()) {
            self.pump(common);
        }
        moved
    }

    #[inline]
    pub fn receive(&mut self, trailer: &Trailer, segment: Option<Segment>, common: &mut Common) {
        let window = common.profile.window();
        if let Some(segment) = segment {
            let added = self.receiving.add(trailer.number, segment, window + common.profile.slot);
            if let Err(segment) = added {
                segment.free(&mut common.post.receives);
                return self.fail(window::out_of_window(), common);
            }
            self.last_post = None;
            common.wake(self.token);
        }
        if self.receiving.note(trailer) {
            common.overdue.push(self.name);
        }
        let has_room = self.sending.acknowledge(trailer.read);
        if (std::mem::take(&mut self.is_probing) || has_room) && self.is_awaited {
            self.resume(common);
        } else if self.receiving.owes_count(window) {
            self.pump(common);
        }
    }

    /// One of its sends has completed.
    #[inline]
    pub fn complete(&mut self, error: Option<io::Error>, common: &mut Common) {
        self.route.iter_mut().for_each(|(route, _)| route.complete());
        match error {
            Some(error) => self.fail(error, common),
            None => self.resume(common),
        }
    }

    /// Tries again what the provider has refused.
    pub fn retry(&mut self, common: &mut Common) {
        self.is_retried = false;
        if (self.pump(common) || self.is_flushed(common)) && std::mem::take(&mut self.is_awaited) {
            common.wake(self.token);
        }
    }

    /// Lets time pass, and returns whether a segment is still overdue.
    pub fn wait(&mut self, step: Duration, common: &mut Common) -> bool {
        self.receiving.wait(step, common.patience).map_err(|error| self.fail(error, common))
            == Ok(true)
    }

    #[cold]
    pub fn fail(&mut self, error: io::Error, common: &mut Common) {
        self.failure.get_or_insert(error);
        common.wake(self.token);
    }

    /// Its lane has gone.
    pub fn orphan(&mut self, common: &mut Common) {
        (self.token, self.is_orphan) = (None, true);
        if self.route.is_some() && !self.has_drained {
            common.post.count_lost_peer();
        }
        self.fail(io::ErrorKind::NotConnected.into(), common);
        std::mem::take(&mut self.outbox).clear(&mut common.post.sends);
        std::mem::take(&mut self.receiving).clear(&mut common.post.receives);
    }

    #[inline]
    pub fn is_orphan(&self) -> bool {
        self.is_orphan
    }

    pub fn orphaned_sends(&self) -> usize {
        self.route.as_ref().filter(|_| self.is_orphan).map_or(0, |(route, _)| route.flying())
    }

    /// Whether the provider has finished with its sends.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.route.as_ref().is_none_or(|(route, _)| route.is_idle())
    }

    /// It must be idle.
    pub fn leave(self, common: &mut Common) {
        self.route.into_iter().for_each(|(route, _)| common.post.give_back(route));
    }

    #[inline]
    fn resume(&mut self, common: &mut Common) {
        if std::mem::take(&mut self.is_awaited) {
            common.wake(self.token);
        }
        self.pump(common);
    }

    /// Whether all has been posted, and some of it has not completed.
    #[inline]
    pub fn awaits_only_completions(&self) -> bool {
        self.outbox.segments() == 0 && !self.is_idle()
    }

    /// Whether its frames will arrive with no further call.
    #[inline]
    pub fn is_flushed(&self, common: &Common) -> bool {
        self.outbox.segments() == 0
            && (common.profile.is_offloaded || self.is_idle())
            && self.failure.is_none()
    }

    /// Whether frames were posted so recently that the caller is posting several together.
    #[inline]
    fn is_in_burst(&self) -> bool {
        self.last_post.is_some_and(|last| last.elapsed() < BURST)
    }

    /// Posts all that can go, and returns whether anything did.
    #[inline]
    fn pump(&mut self, common: &mut Common) -> bool {
        let (activity, next) = (common.sends, self.sending.next);
        match self.failure.is_none().then(|| self.try_pump(common)) {
            Some(Err(Refusal::Failed(error))) => self.fail(error, common),
            Some(Err(Refusal::Again)) if !std::mem::replace(&mut self.is_retried, true) => {
                common.retries.push(self.name);
            }
            _ => {}
        }
        if self.sending.next != next {
            self.last_post = Some(Instant::now());
        }
        self.is_awaited |= self.outbox.segments() > 0;
        common.sends != activity
    }

    #[inline]
    fn try_pump(&mut self, common: &mut Common) -> Result<(), Refusal> {
        let Some((route, peer)) = &mut self.route else { return Ok(()) };
        let window = common.profile.window();
        loop {
            let has_frames = self.outbox.segments() > 0 && self.sending.has_room(window);
            // Otherwise a peer that misses one of a full window's segments might never be sure of that.
            let is_stuck = self.outbox.segments() > 0 && !self.asked_settled && route.is_idle();
            let asks = (self.must_ask || is_stuck) && !has_frames;
            if !(has_frames || asks || self.receiving.owes_count(window))
                || !common.post.has_room(route)
            {
                return Ok(());
            }
            let sends = &mut common.post.sends;
            let segment = match has_frames {
                true => self.outbox.pop(sends),
                false => sends.take_or_grow().map(|slot| (slot, 0)),
            };
            let (slot, len) = segment.ok_or(Refusal::Again)?;
            let (number, read) = (self.sending.next, self.receiving.read());
            let trailer = Trailer { lane: *peer, number, read, asks, is_settled: route.is_idle() };
            let transmits = asks || !common.is_ordered;
            let from = (Self::place(self.name), &mut *route);
            if let Err((refusal, slot)) = common.post.send(from, (slot, len), trailer, transmits) {
                if has_frames {
                    self.outbox.put_back(slot, len)
                } else {
                    common.post.sends.give(slot)
                }
                return Err(refusal);
            }
            common.sends += 1;
            self.receiving.tell();
            if has_frames {
                self.sending.add(len);
                (self.asked, self.asked_settled, self.has_drained) = (None, false, false);
            } else if asks {
                (self.must_ask, self.asked) = (false, Some(number));
                self.asked_settled |= trailer.is_settled;
            }
        }
    }
}

/// The most channels in a station.
pub(crate) const PLACES: u64 = 1 << 20;
/// The outbox is full if this many bytes cannot all be posted.
const BACKLOG: usize = 64 << 10;
const BURST: Duration = Duration::from_micros(4);
