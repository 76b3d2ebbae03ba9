//! The endpoint from which a station's rails read.
//!
//! Only closing an endpoint stops a read, and an error may disable one. So this one carries nothing
//! but reads, which can be repeated. It is opened at the first, and replaced after an error or when
//! the reads of a rail that has ended do not drain. Meanwhile the others wait, and lose nothing.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use ucp_transport::staging::{Block as _, Slot};
use ucp_transport::{Card, Fate, Load, Piece, RailTraits, Reach, Report, Span, SpanMut, Token};

use crate::address_book::{AddressBook, Contact};
use crate::ofi::{Block, Completion, Domain, Endpoint, Local, Refusal, Registry, Rest, Work};
use crate::profile::LEAST_SLOT as BEACON;
use crate::station::Common;

pub(crate) struct Reader {
    /// Before the blocks, so that it is closed first.
    open: Option<(Endpoint<Read>, AddressBook)>,
    rails: Slab<Source>,
    /// Those that have reads queued or in flight, or an end to report.
    busy: Vec<usize>,
    /// It has had an error, and must be replaced.
    is_broken: bool,
    /// How long it has had nothing complete, while it is waiting to be replaced.
    stalled: Duration,
    /// What peers read to test a path, and where this side's tests land.
    beacon: (Block, Reach),
    landing: Block,
    domain: Arc<Domain>,
    epoll: Arc<OwnedFd>,
    pub reads: u64,
    pub zero_copy: u64,
}

/// One rail's state.
struct Source {
    peer: Vec<u8>,
    contact: Option<Contact>,
    token: Option<Token>,
    queued: VecDeque<Read>,
    flying: usize,
    /// How long it has been busy with nothing done.
    waited: Duration,
    reports: VecDeque<Report>,
    /// It starts no more reads, and reports this once none is in flight.
    ending: Option<Option<io::Error>>,
}

struct Read {
    rail: usize,
    /// None for the test of the path.
    piece: Option<usize>,
    remote: Reach,
    into: (*mut u8, usize),
    local: Option<Reach>,
    /// Where it lands first, if the provider cannot reach its bytes.
    slot: Option<Slot>,
}

// SAFETY: whoever posted the piece keeps the bytes for it, whatever the thread.
unsafe impl Send for Read {}

/// What the rails ask for.
impl Reader {
    pub fn new(domain: Arc<Domain>, registry: &Registry, epoll: Arc<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            open: None,
            rails: Slab::new(),
            busy: Vec::new(),
            is_broken: false,
            stalled: Duration::ZERO,
            beacon: Block::readable(registry, BEACON)?,
            landing: Block::for_slots(registry, BEACON)?,
            domain,
            epoll,
            reads: 0,
            zero_copy: 0,
        })
    }

    pub fn traits(&self, common: &Common) -> RailTraits {
        let info = &self.domain.info;
        let chunk = info.max_message.min(256 << 10);
        let staged = if info.pins() { common.profile.slot } else { chunk };
        RailTraits { chunk, staged, window: 2 << 20, enforces: false }
    }

    pub fn add(&mut self, peer: &[u8]) -> usize {
        self.rails.insert(Source {
            peer: peer.to_vec(),
            contact: None,
            token: None,
            queued: VecDeque::new(),
            flying: 0,
            waited: Duration::ZERO,
            reports: VecDeque::new(),
            ending: None,
        })
    }

    pub fn has_rails(&self) -> bool {
        !self.rails.is_empty()
    }

    pub fn watch(&mut self, rail: usize, token: Token) {
        self.rails[rail].token = Some(token);
    }

    pub fn report(&mut self, rail: usize) -> Option<Report> {
        self.rails[rail].reports.pop_front()
    }

    pub fn serve(&mut self, rail: usize, common: &mut Common) {
        let Reach { key, address } = self.beacon.1;
        self.rails[rail].tell(Report::Served(Some(Card([0, key, address]))), common);
    }

    pub fn prove(&mut self, rail: usize, remote: Reach, common: &mut Common) {
        let (into, local) = ((self.landing.span_mut().as_ptr(), BEACON), self.landing.reach());
        self.push(Read { rail, piece: None, remote, into, local, slot: None });
        self.flush(rail, common);
    }

    /// # Safety
    /// As for [`Rail::post`](ucp_transport::Rail::post).
    pub unsafe fn queue(
        &mut self,
        rail: usize,
        Piece { id, bytes, local, remote }: Piece<'_>,
    ) -> bool {
        let source = &self.rails[rail];
        let has_room = source.queued.len() + source.flying < DEPTH
            && source.ending.is_none()
            && !source.reports.iter().any(|it| matches!(it, Report::Ended(_)));
        let (Load::Get(into), true) = (bytes, has_room) else { return false };
        let into = (into.as_ptr(), into.len());
        self.push(Read { rail, piece: Some(id), remote, into, local, slot: None });
        true
    }

    pub fn flush(&mut self, rail: usize, common: &mut Common) {
        if self.is_waiting() {
            self.tend(Duration::ZERO, common);
        } else {
            self.start(rail, common);
        }
    }

    pub fn stop(&mut self, rail: usize, common: &mut Common) {
        self.end(rail, None);
        self.tend(Duration::ZERO, common);
    }

    /// Returns once no read of the rail's can land.
    pub fn remove(&mut self, rail: usize, common: &mut Common) {
        self.rails[rail].token = None;
        self.stop(rail, common);
        let mut last = Instant::now();
        while self.rails[rail].flying > 0 {
            std::thread::yield_now();
            let step = std::mem::replace(&mut last, Instant::now()).elapsed();
            self.tend(step.min(STALL / 16), common);
        }
        self.busy.retain(|busy| *busy != rail);
        if let (Some(contact), Some((endpoint, book))) =
            (self.rails.remove(rail).contact, &mut self.open)
        {
            // SAFETY: closing an endpoint forgets its contacts, and the rail has nothing in flight.
            unsafe { book.release(endpoint, contact) };
        }
    }
}

/// Progress.
impl Reader {
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// `step` has passed since the last call that counted time.
    pub fn tend(&mut self, step: Duration, common: &mut Common) {
        self.stalled = if self.is_waiting() { self.stalled + step } else { Duration::ZERO };
        self.complete(common);
        if !self.is_waiting() {
            (0..self.busy.len()).for_each(|index| self.start(self.busy[index], common));
        }
        let is_empty = self.open.as_ref().is_none_or(|(endpoint, _)| endpoint.flying() == 0);
        if self.is_waiting() && (is_empty || self.stalled >= STALL) {
            self.close(common);
        }
        self.busy.retain(|rail| self.rails[*rail].settle(step, common));
    }

    pub fn arm(&mut self, common: &mut Common) -> Rest {
        self.tend(Duration::ZERO, common);
        match self.open.as_mut().map(|(endpoint, _)| endpoint.arm()) {
            Some(Rest::None) => Rest::None,
            // It has to count time, and nothing says when a refused read can be started.
            _ if self.is_busy() => Rest::Nap,
            _ => Rest::Sleep,
        }
    }

    /// Whether it is draining, in order to be replaced if that does not end.
    fn is_waiting(&self) -> bool {
        let is_draining =
            |rail: &usize| self.rails[*rail].ending.is_some() && self.rails[*rail].flying > 0;
        self.is_broken || self.busy.iter().any(is_draining)
    }

    fn push(&mut self, read: Read) {
        self.mark_busy(read.rail);
        self.rails[read.rail].queued.push_back(read);
    }

    fn end(&mut self, rail: usize, error: Option<io::Error>) {
        self.mark_busy(rail);
        self.rails[rail].ending.get_or_insert(error);
    }

    fn mark_busy(&mut self, rail: usize) {
        if !self.busy.contains(&rail) {
            self.busy.push(rail);
        }
    }

    /// Starts as many of a rail's reads as the provider takes.
    fn start(&mut self, rail: usize, common: &mut Common) {
        while self.rails[rail].ending.is_none()
            && let Some(read) = self.rails[rail].queued.pop_front()
        {
            if let Err((refusal, read)) = self.start_read(read, common) {
                self.rails[rail].queued.push_front(read);
                let Refusal::Failed(error) = refusal else { return };
                self.end(rail, Some(error));
            }
        }
    }

    fn start_read(&mut self, mut read: Read, common: &mut Common) -> Result<(), (Refusal, Read)> {
        if let Err(error) = self.introduce(read.rail) {
            return Err((Refusal::Failed(error), read));
        }
        let (rail, len, is_test) = (read.rail, read.into.1, read.piece.is_none());
        let (source, slots) = (&mut self.rails[rail], &mut common.post.sends);
        let (Some((endpoint, _)), Some(contact)) = (&mut self.open, &source.contact) else {
            unreachable!("it has been introduced")
        };
        let info = &self.domain.info;
        let is_staged = read.local.is_none() && info.pins();
        read.slot = read.slot.or_else(|| is_staged.then(|| slots.take_or_grow()).flatten());
        let local = match &read.slot {
            Some(slot) => Local::in_slot(slots, slot, len),
            None if is_staged => return Err((Refusal::Again, read)),
            // SAFETY: the piece has not been reported, so its poster is keeping the bytes.
            None => Local::new(unsafe { Span::from_raw(read.into.0, len) }, read.local),
        };
        // A descriptor may be bound to the other endpoint.
        let local = if info.registers_locally() { local } else { local.without_descriptor() };
        // SAFETY: the contact is this endpoint's. The read has its slot, and the blocks outlive the
        // endpoint. A piece is reported only after its completion, or after the endpoint's close.
        unsafe { endpoint.post(Work::Read(contact.address, read.remote), local, read) }?;
        (source.flying, self.reads) = (source.flying + 1, self.reads + 1);
        self.zero_copy += if is_staged || is_test { 0 } else { len as u64 };
        Ok(())
    }

    /// Opens the endpoint, and gives it the rail's peer, unless that has been done.
    fn introduce(&mut self, rail: usize) -> io::Result<()> {
        let (endpoint, book) = match &mut self.open {
            Some(open) => open,
            closed => {
                let depth = self.domain.info.send_depth.clamp(1, 16 * DEPTH);
                closed.insert((Endpoint::open(&self.domain, depth, &self.epoll)?, <_>::default()))
            }
        };
        let source = &mut self.rails[rail];
        if source.contact.is_none() {
            source.contact = Some(book.acquire(endpoint, &source.peer)?);
        }
        Ok(())
    }

    fn complete(&mut self, common: &mut Common) {
        let Some((endpoint, _)) = &mut self.open else { return };
        self.is_broken |= endpoint.poll().is_err();
        while let Some(completion) = self.open.as_mut().and_then(|(endpoint, _)| endpoint.take()) {
            self.stalled = Duration::ZERO;
            let (read, fate) = match completion {
                Completion::Done(read, _) => (read, Fate::Done),
                Completion::Failed(read, error) => {
                    self.is_broken = true;
                    let Some(read) = read else { continue };
                    self.end(read.rail, read.piece.is_none().then_some(error));
                    // Providers do not agree on how a stale key is reported. Frames will tell.
                    (read, Fate::Refused)
                }
            };
            self.rails[read.rail].flying -= 1;
            self.conclude(read, fate, common);
        }
    }

    fn conclude(&mut self, read: Read, fate: Fate, common: &mut Common) {
        let (rail, slots) = (read.rail, &mut common.post.sends);
        if let (Fate::Done, Some(slot)) = (fate, &read.slot) {
            // SAFETY: the piece has not been reported, so its poster is keeping the bytes.
            let mut into = unsafe { SpanMut::from_raw(read.into.0, read.into.1) };
            slots.copied += into.fill(slots.span(slot)) as u64;
        }
        if fate != Fate::Done {
            self.end(rail, None);
        }
        self.rails[rail].conclude(read, fate, common);
    }

    #[cold]
    fn close(&mut self, common: &mut Common) {
        (self.is_broken, self.stalled) = (false, Duration::ZERO);
        self.rails.iter_mut().for_each(|(_, source)| source.contact = None);
        let Some((endpoint, _)) = self.open.take() else { return };
        for read in endpoint.close().unwrap_or_else(|| cannot_stop()) {
            self.rails[read.rail].flying -= 1;
            self.end(read.rail, Some(io::Error::other("its reads have stalled")));
            self.conclude(read, Fate::Unknown, common);
        }
    }
}

impl Source {
    fn tell(&mut self, report: Report, common: &mut Common) {
        self.reports.push_back(report);
        common.wake(self.token);
    }

    fn conclude(&mut self, read: Read, fate: Fate, common: &mut Common) {
        read.slot.into_iter().for_each(|slot| common.post.sends.give(slot));
        self.waited = Duration::ZERO;
        match read.piece {
            Some(id) => self.tell(Report::Piece(id, fate), common),
            None if fate == Fate::Done && self.ending.is_none() => {
                self.tell(Report::Proved, common)
            }
            None => {}
        }
    }

    /// Ends it if it has waited too long or has drained, and returns whether it is still busy.
    fn settle(&mut self, step: Duration, common: &mut Common) -> bool {
        self.waited += step;
        if self.waited > SILENCE.min(common.patience) {
            self.ending.get_or_insert(Some(io::Error::other("no read has completed in time")));
        }
        if let Some(error) = self.ending.take_if(|_| self.flying == 0) {
            while let Some(read) = self.queued.pop_front() {
                self.conclude(read, Fate::Skipped, common);
            }
            self.waited = Duration::ZERO;
            self.tell(Report::Ended(error), common);
        }
        self.flying > 0 || !self.queued.is_empty()
    }
}

/// Handing the buffers back would let the device write to freed memory.
#[cold]
fn cannot_stop() -> ! {
    eprintln!("ucp-rs: libfabric cannot close an endpoint that has reads in flight");
    std::process::abort()
}

/// One rail's reads, queued or in flight.
const DEPTH: usize = 64;
/// With no completion for this long, the reads in flight will not drain.
const STALL: Duration = Duration::from_millis(500);
/// With none of its own for this long, a rail has failed.
const SILENCE: Duration = Duration::from_millis(7500);
