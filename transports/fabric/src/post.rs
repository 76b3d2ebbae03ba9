//! A station's endpoint for messages, with the buffers that it sends from and receives into.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucp_transport::staging::{Segment, Slot};

use crate::address_book::{AddressBook, Contact};
use crate::ofi::{Completion, Domain, Endpoint, Local, Refusal, Registry, Rest, Slots, Work};
use crate::window::Trailer;

pub(crate) struct Post {
    /// None only while it is being dropped.
    endpoint: Option<Endpoint<Then>>,
    book: AddressBook,
    pub registry: Registry,
    pub sends: Slots,
    pub receives: Slots,
    /// The receive buffers that are the endpoint's, and those of them that it has not taken yet.
    offered: usize,
    unposted: Vec<Slot>,
    peers: usize,
    lost_peers: usize,
    limits: Limits,
}

struct Limits {
    inject: usize,
    sends: usize,
    receives: usize,
}

/// A lane's way to its peer. It must be given back to the post that made it.
pub(crate) struct Route {
    contact: Contact,
    /// Its sends that have not completed.
    flying: usize,
}

enum Then {
    Received(Slot),
    Sent(Slot, usize),
}

pub(crate) enum Event {
    /// With its segment, unless that is empty.
    Arrived(Trailer, Option<Segment>),
    /// A send of this lane's has completed, which its route must be told.
    Sent(usize, Option<io::Error>),
    /// A message of some lane's may have been lost.
    Trouble,
}

impl Route {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.flying == 0
    }

    pub fn flying(&self) -> usize {
        self.flying
    }

    #[inline]
    pub fn complete(&mut self) {
        self.flying -= 1;
    }
}

impl Post {
    /// Its messages have up to `slot` bytes.
    pub fn open(domain: &Arc<Domain>, slot: usize, epoll: &Arc<OwnedFd>) -> io::Result<Self> {
        let [sends, receives] = [domain.info.send_depth, domain.info.receive_depth];
        let [sends, receives] = [sends, receives].map(|depth| depth.clamp(1, MAX_DEPTH));
        let endpoint = Endpoint::open(domain, sends + receives, epoll)?;
        // SAFETY: dropping the post closes bound registrations first.
        let registry = unsafe { Registry::new(&endpoint) };
        let slots = || Slots::new(registry.clone(), slot);
        let mut post = Self {
            endpoint: Some(endpoint),
            book: AddressBook::default(),
            sends: slots(),
            receives: slots(),
            registry,
            offered: 0,
            unposted: Vec::new(),
            peers: 0,
            lost_peers: 0,
            limits: Limits { inject: domain.info.inject_size, sends, receives },
        };
        post.sends.grow()?;
        post.receives.grow()?;
        post.offer_more();
        post.refill().map(|()| post)
    }

    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint<Then> {
        self.endpoint.as_mut().expect("it is open")
    }

    pub fn name(&mut self) -> &[u8] {
        self.endpoint().name()
    }

    pub fn efa_reads_with_device(&mut self) -> bool {
        self.endpoint().efa_reads_with_device()
    }

    pub fn route_to(&mut self, name: &[u8]) -> io::Result<Route> {
        let contact = self.book.acquire(self.endpoint.as_mut().expect("it is open"), name)?;
        self.peers += 1;
        self.offer_more();
        Ok(Route { contact, flying: 0 })
    }

    /// A lane has ended without draining, so its peer may have died in the middle of a message.
    pub fn count_lost_peer(&mut self) {
        self.lost_peers += 1;
    }

    /// Whether dead peers may be keeping so many of its buffers that it should take no new lane.
    /// `orphaned` counts the sends of lanes that have gone.
    pub fn is_worn(&mut self, orphaned: impl FnOnce() -> usize) -> bool {
        let many = self.limits.sends.max(PER_ROUTE * 2) / 2;
        self.lost_peers >= LOST_PEERS || (self.sends_in_flight() >= many && orphaned() >= many)
    }

    #[inline]
    fn sends_in_flight(&mut self) -> usize {
        self.endpoint().flying() + self.unposted.len() - self.offered
    }

    pub fn give_back(&mut self, route: Route) {
        assert!(route.is_idle());
        self.peers -= 1;
        // SAFETY: the route is this post's, and has nothing in flight.
        unsafe { self.book.release(self.endpoint.as_mut().expect("it is open"), route.contact) };
    }

    /// Whether a route may have another send. Once half the queue is taken, each has only one, so
    /// that frozen peers cannot fill it.
    #[inline]
    pub fn has_room(&mut self, route: &Route) -> bool {
        route.is_idle()
            || (route.flying < PER_ROUTE && self.sends_in_flight() < self.limits.sends / 2)
    }

    /// Sends the first `len` bytes of a slot, and a trailer. If it `transmits`, it completes only once
    /// it no longer depends on this process.
    #[inline]
    pub fn send(
        &mut self,
        (lane, route): (usize, &mut Route),
        (slot, len): (Slot, usize),
        trailer: Trailer,
        transmits: bool,
    ) -> Result<(), (Refusal, Slot)> {
        trailer.write(self.sends.span_mut(&slot).part(len, Trailer::SIZE));
        let (len, to) = (len + Trailer::SIZE, route.contact.address);
        let endpoint = self.endpoint.as_mut().expect("it is open");
        // Behind another send it might be queued, and nothing would say when it had gone.
        if len <= self.limits.inject && route.is_idle() && !transmits {
            let bytes = self.sends.span(&slot).part(0, len);
            // SAFETY: the route is this post's.
            if let Err(refusal) = unsafe { endpoint.inject(bytes, to) } {
                return Err((refusal, slot));
            }
            self.sends.give(slot);
            return Ok(());
        }
        if endpoint.flying() + self.unposted.len() - self.offered >= self.limits.sends {
            return Err((Refusal::Again, slot));
        }
        let work = if transmits { Work::Transmit(to) } else { Work::Send(to) };
        let local = Local::in_slot(&self.sends, &slot, len);
        // SAFETY: the route is this post's. The operation has the slot, whose block outlives the
        // endpoint.
        let posted = unsafe { endpoint.post(work, local, Then::Sent(slot, lane)) };
        route.flying += usize::from(posted.is_ok());
        posted.map_err(|(refusal, Then::Sent(slot, _) | Then::Received(slot))| (refusal, slot))
    }

    /// Makes progress, and returns whether there is something to [take](Self::take). Buffers are
    /// posted again only now, which is after the reply to a message has gone.
    #[inline]
    pub fn poll(&mut self) -> io::Result<bool> {
        if !self.unposted.is_empty() {
            self.refill()?;
        }
        self.endpoint().poll()
    }

    #[inline]
    pub fn take(&mut self) -> Option<Event> {
        loop {
            let (then, result) = match self.endpoint().take()? {
                Completion::Done(then, len) => (then, Ok(len)),
                Completion::Failed(Some(then), error) => (then, Err(error)),
                Completion::Failed(None, _) => return Some(Event::Trouble),
            };
            match (then, result) {
                (Then::Sent(slot, lane), result) => {
                    self.sends.give(slot);
                    return Some(Event::Sent(lane, result.err()));
                }
                (Then::Received(slot), Ok(len @ Trailer::SIZE..)) => {
                    return Some(self.arrived(slot, len - Trailer::SIZE));
                }
                (Then::Received(slot), Ok(_)) => self.unposted.push(slot),
                (Then::Received(slot), Err(_)) => {
                    self.unposted.push(slot);
                    return Some(Event::Trouble);
                }
            }
        }
    }

    /// A segment keeps its slot, unless there is none to post in its place.
    #[inline]
    fn arrived(&mut self, slot: Slot, len: usize) -> Event {
        let len = len.min(self.receives.span(&slot).len() - Trailer::SIZE);
        let trailer = Trailer::read(self.receives.span(&slot).part(len, Trailer::SIZE));
        let spare = match len {
            0 => None,
            _ if self.receives.total() < self.offered + KEPT => self.receives.take_or_grow(),
            _ => self.receives.take(),
        };
        let (segment, spare) = match spare {
            Some(spare) => (Some(Segment::Received(slot, len)), spare),
            None => ((len > 0).then(|| Segment::copy_of(&slot, len, &mut self.receives)), slot),
        };
        self.unposted.push(spare);
        Event::Arrived(trailer, segment)
    }

    /// A peer that freezes or dies in the middle of a message keeps a buffer, so there is one more for each.
    fn offer_more(&mut self) {
        while self.offered < self.limits.receives.min(POSTED + self.peers + self.lost_peers)
            && let Some(slot) = self.receives.take_or_grow()
        {
            self.offered += 1;
            self.unposted.push(slot);
        }
    }

    fn refill(&mut self) -> io::Result<()> {
        while let Some(slot) = self.unposted.pop() {
            let local = Local::in_slot(&self.receives, &slot, usize::MAX);
            // SAFETY: the operation has the slot, whose block outlives the endpoint.
            let posted =
                unsafe { self.endpoint().post(Work::Receive, local, Then::Received(slot)) };
            if let Err((refusal, Then::Received(slot) | Then::Sent(slot, _))) = posted {
                self.unposted.push(slot);
                let Refusal::Failed(error) = refusal else { break };
                return Err(error);
            }
        }
        Ok(())
    }

    /// The endpoint has failed, and will not be polled again.
    pub fn stop_waking(&mut self) {
        self.endpoint().stop_waking();
    }

    pub fn arm(&mut self) -> Rest {
        let rest = if self.unposted.is_empty() { Rest::Sleep } else { Rest::Nap };
        rest.max(self.endpoint().arm())
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        let Some(endpoint) = self.endpoint.take() else { return };
        if endpoint.info().binds_registrations() {
            self.registry.close();
        }
        if endpoint.close().is_none() {
            // The provider may still write them.
            let none = || Slots::new(self.registry.clone(), 0);
            let (sends, receives) = (none(), none());
            std::mem::forget(std::mem::replace(&mut self.sends, sends));
            std::mem::forget(std::mem::replace(&mut self.receives, receives));
        }
        self.registry.close();
    }
}

/// The receive buffers that are posted, besides one for each peer.
const POSTED: usize = 16;
/// How many more may hold segments that have not been read. Later ones are copied.
const KEPT: usize = 128;
const LOST_PEERS: usize = 64;
const PER_ROUTE: usize = 16;
const MAX_DEPTH: usize = 1024;
