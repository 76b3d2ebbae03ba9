//! One reliable, ordered, two-way path to a peer.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::sync::Arc;

use crate::{Arena, Header, Incoming, Rail, Span, SpanMut, Token, Update};

/// Carries frames to and from one peer. No method waits for the peer, and none keeps a span after it
/// returns, which is why an abort never has to wait for a lane.
///
/// The methods from [`lend`](Self::lend) to [`claim`](Self::claim) give direct access to the peer's
/// memory, and those after them RDMA. A lane that has neither keeps their defaults, and the protocol
/// does the same work with frames.
pub trait Lane: Any + Send {
    /// The lane's fixed properties. Both ends must report the same sizes.
    fn traits(&self) -> Traits;

    /// Has the lane's driver report `token` whenever the lane needs attention. A second call
    /// replaces the token.
    fn watch(&mut self, token: Token) -> io::Result<()>;

    /// Passes on the hint of a [`Wake`](crate::Wake). It may be left over from an earlier lane.
    fn notify(&mut self, hint: u8);

    /// Takes a whole frame or none of it. The payload is at most [`Traits::chunk`] bytes. `more`
    /// promises a [`flush`](Self::flush) soon. A broken lane is full, and `peek` says why.
    fn send(&mut self, header: &Header, payload: Span<'_>, more: bool) -> Sent;

    /// The same, for a payload that lies in several places.
    fn send_list(&mut self, header: &Header, payload: &[Span<'_>], more: bool) -> Sent {
        thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
        let mut bytes = SCRATCH.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        payload.iter().for_each(|span| span.append_to(&mut bytes));
        let sent = self.send(header, Span::new(&bytes), more);
        let _ = SCRATCH.try_with(|scratch| scratch.set(bytes));
        sent
    }

    /// Pushes out held frames, and returns whether none is left.
    fn flush(&mut self) -> bool;

    /// Whether the frames that have gone would still arrive if the lane were dropped now. If not, the
    /// driver will report it. A new lane says no until it can be used, which for the side that
    /// answered includes a round trip.
    fn drain(&mut self) -> bool {
        true
    }

    /// Describes the front frame in `frame`, and returns whether there is one to work on. It stays
    /// in front until a `read` reaches its end, or until `skip`; either ends an empty one.
    ///
    /// Each call fills in all of `frame`, with how much has been read, since it may be a new value.
    /// After a report of its driver, the worker keeps calling this until it returns false.
    ///
    /// # Errors
    /// The lane has ended. Every frame that arrived before has been returned. An error from
    /// [`malformed`](crate::malformed) blames the peer's protocol, and any other counts as its loss.
    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool>;

    /// Moves the next bytes of the front frame's payload, and returns their number. A payload of
    /// at most [`Traits::eager`] bytes is there in full; a longer one may come in pieces.
    fn read(&mut self, into: SpanMut<'_>) -> usize;

    /// The same, into several places in order. None is empty, and together they are no longer than
    /// the rest of the payload.
    fn read_list(&mut self, into: &mut [SpanMut<'_>]) -> usize {
        let mut total = 0;
        for room in into {
            let moved = self.read(room.reborrow());
            total += moved;
            if moved < room.len() {
                break;
            }
        }
        total
    }

    /// Discards the rest of the front frame.
    fn skip(&mut self);

    /// Says that a [polled](Traits::polled) lane will not be looked at until its driver reports
    /// it. The worker then calls [`Driver::settle`](crate::Driver::settle) and looks once more.
    fn park(&mut self) {}

    /// Says that the lane is being looked at again.
    fn unpark(&mut self) {}

    /// Lets the peer read and [claim](Self::claim) `bytes`, which lie in `arena` if that is given.
    /// Reads that overlap the grant's end fail, so the bytes may be freed right after it.
    fn lend(&mut self, _bytes: Span<'_>, _arena: Option<&Arc<Arena>>) -> Option<Box<dyn Grant>> {
        None
    }

    /// Whether frames would now bring bytes that lie outside an arena faster than a loan.
    fn prefers_frames(&self) -> bool {
        false
    }

    /// Lets the peer read `bytes`, and write them too if `write` is set and the lane is able.
    ///
    /// # Safety
    /// With `write`, the bytes must stay writable, and free of references, until the grant has
    /// been revoked and is quiet.
    unsafe fn expose(
        &mut self,
        _bytes: Span<'_>,
        _arena: Option<&Arc<Arena>>,
        _write: bool,
    ) -> Option<Box<dyn Grant>> {
        None
    }

    /// Fills `into` from the peer's memory. It succeeds only if the grant still stood after the
    /// last byte. `whole` is as for [`SpanMut::fill_piece`].
    fn get(
        &mut self,
        _from: &Ticket,
        _offset: u64,
        _into: SpanMut<'_>,
        _whole: usize,
    ) -> Result<(), Denied> {
        Err(Denied::Unavailable(io::ErrorKind::Unsupported.into()))
    }

    /// Writes `from` to the peer's memory, where it is visible on return.
    fn put(
        &mut self,
        _to: &Ticket,
        _offset: u64,
        _from: Span<'_>,
        _whole: usize,
    ) -> Result<(), Denied> {
        Err(Denied::Unavailable(io::ErrorKind::Unsupported.into()))
    }

    /// Says where the get or put after the next one will start.
    fn prefetch(&mut self, _ticket: &Ticket, _offset: u64) {}

    /// Updates a word of the peer's memory, atomically for every processor, and returns what it was.
    /// None if the word is not aligned.
    fn update(
        &mut self,
        _at: &Ticket,
        _offset: u64,
        _update: &Update,
    ) -> Result<Option<u64>, Denied> {
        Err(Denied::Unavailable(io::ErrorKind::Unsupported.into()))
    }

    /// Takes the first `len` lent bytes for good, unless the grant was revoked first.
    fn claim(&mut self, _ticket: &Ticket, _len: u64) -> bool {
        false
    }

    /// Hands over the lane's rails, at most [`MAX_RAILS`](crate::MAX_RAILS) and best first.
    fn take_rails(&mut self) -> Vec<Box<dyn Rail>> {
        Vec::new()
    }

    /// A grant that gives no access, and tells the peer whether bytes that it has read over rails
    /// were still on offer.
    fn guard(&mut self) -> Option<Box<dyn Grant>> {
        None
    }

    /// Starts to check a [guard](Self::guard) of the peer's. It needs a flush. Only a check that
    /// `marks` the guard puts it [in doubt](Grant::is_in_doubt). One of a ticket that may be long stale
    /// must not, since the guard may be another's by now.
    fn validate(&mut self, _ticket: &Ticket, _marks: bool) {}

    /// Whether the guard still stood, for the oldest check that has not been returned.
    fn validated(&mut self) -> Option<bool> {
        None
    }
}

/// What the protocol must know about a lane.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// The largest payload that arrives in one piece: at most [`Traits::MAX_EAGER`].
    pub eager: usize,
    /// The largest payload of a frame: at least `eager`.
    pub chunk: usize,
    /// Whether frames arrive unannounced unless the lane is parked.
    pub polled: bool,
    /// Whether the peer can still read a frame that has gone, after this process has exited. If so, a
    /// dropped worker need not wait for the peer's confirmation.
    pub durable: bool,
    /// Whether the lane gives direct access to the peer's memory.
    pub direct: Option<Direct>,
}

/// A lane's promise that its direct access is sound.
#[derive(Clone, Copy, Debug)]
pub struct Direct(());

impl Direct {
    /// Makes the promise. Only a lane that has made it is given arenas, or asked for grants.
    ///
    /// # Safety
    /// The lane must let peers write only what is [exposed](Lane::expose) for writing, and its grants
    /// must not say that they are [quiet](Grant::is_quiet) while such a write can still land.
    pub const unsafe fn promise() -> Self {
        Self(())
    }
}

impl Traits {
    /// The bound on [`eager`](Self::eager): 64 KiB.
    pub const MAX_EAGER: usize = 64 << 10;
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It will reach the peer with no further call.
    Gone,
    /// The lane has it, and needs a flush.
    Held,
    /// The lane took none of it, and its driver will report when to try again.
    Full,
}

/// One peer's direct access to a range of memory. Dropping it revokes it.
pub trait Grant: Send {
    /// What the peer must present.
    fn ticket(&self) -> Ticket;

    /// Whether the peer can write.
    fn is_writable(&self) -> bool;

    /// Ends the access without waiting, and returns how many bytes the peer has claimed.
    fn revoke(&mut self) -> u64;

    /// Whether the peer may have validated a revoked [guard](Lane::guard) in time.
    fn is_in_doubt(&self) -> bool {
        false
    }

    /// Whether a revoked grant is past its last write.
    fn is_quiet(&self) -> bool;
}

/// Names granted memory to the lane at the other end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    /// Whatever else the lane needs to find the memory. Zero stands for no ticket.
    pub place: u64,
    /// Where the unclaimed bytes start.
    pub address: u64,
    /// The value of the grant's guard while those bytes are on offer.
    pub stamp: u64,
}

impl Ticket {
    /// The ticket for what remains once `len` bytes have been claimed.
    pub fn after(self, len: u64) -> Self {
        let (address, stamp) = (self.address.wrapping_add(len), self.stamp.wrapping_add(len));
        Self { address, stamp, ..self }
    }
}

/// Why a direct access failed.
#[derive(Debug)]
pub enum Denied {
    /// The grant was revoked.
    Revoked,
    /// The peer has exited or closed the lane.
    Gone,
    /// This process cannot reach the memory.
    Unavailable(io::Error),
}
