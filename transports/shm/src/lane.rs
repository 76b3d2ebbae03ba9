//! The lane: two rings, the grants in each direction, and the wake-ups.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use ucp_transport::sync::{AtomicU64, fence};
use ucp_transport::{
    Arena, Denied, Direct, Epoll, Grant, Header, Incoming, Lane, Sent, Span, SpanMut, Ticket,
    Token, Traits, Update, has_hung_up, is_readable, malformed,
};

use crate::channel::{Channel, Note, departed};
use crate::grant::{Grants, Place, Purpose};
use crate::pace::{Pace, Way};
use crate::remote::{self, Remote};
use crate::ring::{MAX_PAYLOAD, Reader, Writer};
use crate::segment::{Doorbell, Segment};
use crate::{Home, barrier};

/// A lane of this transport. A worker knows the type so that it can call it directly.
pub struct ShmLane {
    link: Arc<Link>,
    writer: Writer,
    reader: Reader,
    /// A frame was refused since the last one went, so parking must ask for a wake-up on space.
    refused: bool,
    /// The kernel had no memory for the last wake-up.
    owes_wake: Cell<bool>,
    /// Why the lane will end, once its ring is empty.
    ended: Option<io::Error>,
    token: Option<Token>,
    grants: Grants,
    remote: Remote,
    pace: Pace,
    /// The peer's.
    doorbell: Doorbell,
    home: Arc<Home>,
}

/// The part of a lane that its grants need, and may need for longer than the lane lives.
pub(crate) struct Link {
    pub segment: Segment,
    pub channel: Channel,
    /// The peer's pidfd: a forked child can keep a dead process's socket open.
    pub process: Option<OwnedFd>,
    /// Whether both sides can use the light and heavy barriers.
    pub asymmetric: bool,
}

impl Link {
    /// Whether the peer is certain never to touch shared memory again.
    pub fn peer_has_left(&self) -> bool {
        self.process.as_ref().is_some_and(is_readable) || has_hung_up(&self.channel)
    }
}

impl ShmLane {
    pub(crate) fn new(link: Link, remote: Remote, doorbell: Doorbell, home: Arc<Home>) -> Self {
        Self {
            link: Arc::new(link),
            writer: Writer::default(),
            reader: Reader::default(),
            refused: false,
            owes_wake: Cell::new(false),
            ended: None,
            token: None,
            grants: Grants::default(),
            remote,
            pace: Pace::default(),
            doorbell,
            home,
        }
    }

    /// Waits for a frame, for a fraction of a microsecond.
    #[inline(always)]
    pub fn linger(&mut self) {
        self.reader.linger(self.link.segment.peer());
    }

    #[inline(always)]
    fn write(&mut self, header: &Header, payload: &[Span<'_>]) -> Sent {
        let own = self.link.segment.own();
        if self.ended.is_some() || !self.writer.write(own, header, payload) {
            self.refused = true;
            return Sent::Full;
        }
        self.wake_if(&own.reader_parked);
        Sent::Gone
    }

    /// Wakes the peer if it has set `parked`, after a store that it is waiting for.
    #[inline]
    fn wake_if(&self, parked: &AtomicU64) {
        barrier::light(self.link.asymmetric);
        if parked.load(Relaxed) != 0 {
            self.wake(parked);
        }
    }

    #[cold]
    fn wake(&self, parked: &AtomicU64) {
        parked.store(0, Relaxed);
        self.send_wake();
    }

    fn send_wake(&self) {
        // A full socket has wake-ups in it already, and a broken one is noticed by reading.
        let failure = self.link.channel.send(Note::Wake, &[]).err();
        let errno = failure.as_ref().and_then(Errno::from_io_error);
        self.owes_wake.set(matches!(errno, Some(Errno::NOBUFS | Errno::NOMEM)));
        if self.owes_wake.get() {
            // Changing a watch allocates nothing, so it cannot fail in the same way.
            let _ = self.ask_for_notice();
        }
        self.doorbell.ring();
    }

    /// Has `notify` called soon: epoll reports a socket that is writable, and `notify` takes that
    /// interest back.
    fn ask_for_notice(&self) -> io::Result<()> {
        self.watch_channel(Epoll::WRITABLE).inspect(|()| self.home.doorbell.ring())
    }

    #[inline(always)]
    fn read_ring(&mut self, into: SpanMut<'_>) -> usize {
        let peer = self.link.segment.peer();
        let (moved, freed) = self.reader.read(peer, into);
        if freed {
            self.wake_if(&peer.writer_parked);
        }
        moved
    }

    #[inline(never)]
    fn read_long(&mut self, into: SpanMut<'_>) -> usize {
        let start = Instant::now();
        let moved = self.read_ring(into);
        self.keep_pace(Way::Frames, moved, start);
        moved
    }

    #[inline(never)]
    fn get_by_kernel(
        &mut self,
        from: &Ticket,
        offset: u64,
        into: SpanMut<'_>,
    ) -> Result<(), Denied> {
        let (len, start) = (into.len(), Instant::now());
        self.remote.get(&self.link, from, offset, into, 0)?;
        self.keep_pace(Way::Kernel, len, start);
        Ok(())
    }

    fn keep_pace(&mut self, way: Way, len: usize, start: Instant) {
        if len > EAGER && way == self.pace.way() {
            self.pace.note(len, start);
            let wanted = u64::from(self.pace.way() == Way::Frames);
            if way != self.pace.way() {
                self.link.segment.peer().wants_frames.store(wanted, Relaxed);
            }
        }
    }

    #[cold]
    fn read_notes(&mut self) {
        if self.ended.is_none() {
            self.ended = self.try_read_notes().err();
        }
    }

    fn try_read_notes(&mut self) -> io::Result<()> {
        for _ in 0..MAX_NOTES {
            match self.link.channel.receive()? {
                None => return Ok(()),
                Some((Note::Wake, _)) => {}
                Some((Note::Arena(id), fds)) => self.remote.add_arena(id, fds)?,
                Some((Note::Retired(id), _)) => self.remote.retire_arena(id),
                Some((Note::Hello { .. }, _)) => return Err(malformed("a second greeting")),
            }
        }
        Err(malformed("a flood of notes on the lane's socket"))
    }

    /// An arena's descriptor is in the socket before any ticket for it is in the ring.
    #[inline]
    fn receive_arena(&mut self, ticket: &Ticket) -> Result<(), Denied> {
        if self.remote.knows(ticket) { Ok(()) } else { self.look_for_arena(ticket) }
    }

    #[cold]
    fn look_for_arena(&mut self, ticket: &Ticket) -> Result<(), Denied> {
        self.read_notes();
        // That may have taken a wake-up, which epoll would then not report.
        if let Err(error) = self.ask_for_notice() {
            self.ended.get_or_insert(error);
        }
        if self.ended.is_some() && !self.remote.knows(ticket) { Err(Denied::Gone) } else { Ok(()) }
    }

    fn watch_channel(&self, interest: u8) -> io::Result<()> {
        let watch = |token| self.home.epoll.watch(self.link.channel.as_fd(), token, interest);
        self.token.map_or(Ok(()), watch)
    }
}

impl Lane for ShmLane {
    fn traits(&self) -> Traits {
        // SAFETY: a peer writes only under a grant's marker, which `is_quiet` checks.
        let direct = Some(unsafe { Direct::promise() });
        Traits { eager: EAGER, chunk: MAX_PAYLOAD, polled: true, durable: true, direct }
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        self.token = Some(token);
        for fd in self.link.process.iter().map(AsFd::as_fd).chain([self.link.channel.as_fd()]) {
            self.home.epoll.watch(fd, token, Epoll::READABLE)?;
        }
        Ok(())
    }

    fn notify(&mut self, hint: u8) {
        if hint & (Epoll::WRITABLE | Epoll::HUNG_UP) == Epoll::WRITABLE
            && let Err(error) = self.watch_channel(Epoll::READABLE)
        {
            self.ended.get_or_insert(error);
        }
        if self.owes_wake.get() {
            self.send_wake();
        }
        self.read_notes();
        if self.ended.is_none() && self.link.process.as_ref().is_some_and(is_readable) {
            self.ended = Some(departed());
        }
    }

    #[inline(always)]
    fn send(&mut self, header: &Header, payload: Span<'_>, _more: bool) -> Sent {
        self.write(header, &[payload])
    }

    #[inline(always)]
    fn send_list(&mut self, header: &Header, payload: &[Span<'_>], _more: bool) -> Sent {
        self.write(header, payload)
    }

    fn flush(&mut self) -> bool {
        true
    }

    #[inline(always)]
    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        if self.reader.peek(self.link.segment.peer(), frame)? {
            if self.reader.was_awaited() {
                self.writer.expect_reply(self.link.segment.own());
            }
            return Ok(true);
        }
        self.ended.take().map_or(Ok(false), Err)
    }

    #[inline(always)]
    fn read(&mut self, into: SpanMut<'_>) -> usize {
        if self.reader.front_len() > EAGER { self.read_long(into) } else { self.read_ring(into) }
    }

    fn skip(&mut self) {
        let peer = self.link.segment.peer();
        if self.reader.skip(peer) {
            self.wake_if(&peer.writer_parked);
        }
    }

    fn park(&mut self) {
        let segment = &self.link.segment;
        segment.peer().reader_parked.store(1, Relaxed);
        if std::mem::take(&mut self.refused) {
            segment.own().writer_parked.store(1, Relaxed);
        }
        fence(SeqCst);
        self.home.unsettled.fetch_or(self.link.asymmetric, Relaxed);
    }

    fn unpark(&mut self) {
        self.link.segment.peer().reader_parked.store(0, Relaxed);
    }

    fn lend(&mut self, bytes: Span<'_>, arena: Option<&Arc<Arena>>) -> Option<Box<dyn Grant>> {
        self.grants.issue(&self.link, bytes, arena, Purpose::Claim)
    }

    fn prefers_frames(&self) -> bool {
        self.link.segment.own().wants_frames.load(Relaxed) != 0
    }

    unsafe fn expose(
        &mut self,
        bytes: Span<'_>,
        arena: Option<&Arc<Arena>>,
        write: bool,
    ) -> Option<Box<dyn Grant>> {
        let purpose = if write { Purpose::Write } else { Purpose::Read };
        self.grants.issue(&self.link, bytes, arena, purpose)
    }

    #[inline(always)]
    fn get(
        &mut self,
        from: &Ticket,
        offset: u64,
        into: SpanMut<'_>,
        whole: usize,
    ) -> Result<(), Denied> {
        if Place::of(from).arena == 0 {
            return self.get_by_kernel(from, offset, into);
        }
        self.receive_arena(from)?;
        self.remote.get(&self.link, from, offset, into, whole)
    }

    #[inline(always)]
    fn put(
        &mut self,
        to: &Ticket,
        offset: u64,
        from: Span<'_>,
        whole: usize,
    ) -> Result<(), Denied> {
        self.receive_arena(to)?;
        self.remote.write(
            &self.link,
            to,
            (offset, from.len()),
            #[inline(always)]
            |mut room| _ = room.fill_piece(from, whole),
        )
    }

    fn prefetch(&mut self, ticket: &Ticket, offset: u64) {
        self.remote.prefetch(ticket, offset);
    }

    #[inline(always)]
    fn update(&mut self, at: &Ticket, offset: u64, update: &Update) -> Result<Option<u64>, Denied> {
        self.receive_arena(at)?;
        self.remote.write(&self.link, at, (offset, update.size()), |mut word| word.update(update))
    }

    fn claim(&mut self, ticket: &Ticket, len: u64) -> bool {
        remote::claim(&self.link, ticket, len)
    }
}

impl Drop for ShmLane {
    fn drop(&mut self) {
        self.link.segment.own().closed.store(1, Release);
        self.home.epoll.forget(self.link.channel.as_fd());
        if let Some(process) = &self.link.process {
            self.home.epoll.forget(process.as_fd());
        }
        // Only this direction: a grant may still need to see the peer hang up.
        let _ = shutdown(&self.link.channel, Shutdown::Write);
        self.doorbell.ring();
    }
}

/// Above about 8 KiB, one copy and an acknowledgement beat two copies. The rest is for a header.
const EAGER: usize = 9 << 10;
/// Far more than a socket can hold, so only a peer that never stops sending gets here.
const MAX_NOTES: usize = 1 << 16;
