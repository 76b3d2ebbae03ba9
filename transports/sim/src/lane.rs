//! A simulated connection as a lane: it delays frames, splits long payloads and fills up.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ucp_transport::{
    Arena, Denied, Device, Direct, Grant, Header, Incoming, Lane, MAX_RAILS, Rail, Reach, Rights,
    Sent, Socket, Span, SpanMut, Ticket, Token, Traits, Update,
};

use crate::memory::{Hold, Memory, READ};
use crate::rail::SimRail;
use crate::world::{Side, Transit};
use crate::{Sim, Wiring};

/// The properties of a lane that carries only frames. The sizes are small, so that short tests cross them.
pub const TRAITS: Traits =
    Traits { eager: 2 << 10, chunk: 16 << 10, polled: false, durable: false, direct: None };

/// How much can be on its way in one direction.
pub(crate) const CAPACITY: usize = 128 << 10;

pub(crate) struct SimLane {
    sim: Sim,
    wire: usize,
    side: usize,
    /// Until the rails have been taken.
    adapters: Option<Adapters>,
}

/// A host's, by rail.
pub(crate) type Adapters = [Arc<dyn Device>; MAX_RAILS];

impl SimLane {
    pub fn new(sim: Sim, adapters: Adapters, wire: usize, side: usize) -> Self {
        Self { sim, wire, side, adapters: Some(adapters) }
    }

    /// Accesses the peer's memory. With no result, the ticket did not allow that.
    fn reach<R>(
        &self,
        ticket: &Ticket,
        offset: u64,
        access: impl FnOnce(&mut Memory, Reach) -> Option<R>,
    ) -> Result<R, Denied> {
        let world = &mut *self.sim.0.lock();
        if !world.wires[self.wire].is_whole() {
            return Err(Denied::Gone);
        }
        let at = world.memory.locate(ticket, offset)?;
        access(&mut world.memory, at).ok_or(Denied::Revoked)
    }

    fn with_side<R>(&self, side: usize, f: impl FnOnce(&mut Side) -> R) -> R {
        f(&mut self.sim.0.lock().wires[self.wire].sides[side])
    }
}

impl Lane for SimLane {
    fn traits(&self) -> Traits {
        let is_direct = self.sim.0.lock().wiring == Wiring::Direct;
        // SAFETY: peers write only through `Memory::room`, to a hold that is writable and not closed.
        Traits { direct: is_direct.then(|| unsafe { Direct::promise() }), ..TRAITS }
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        self.with_side(self.side, |side| side.token = Some(token));
        Ok(())
    }

    fn notify(&mut self, _hint: u8) {
        self.with_side(self.side, |side| side.refused = false);
    }

    fn send(&mut self, header: &Header, payload: Span<'_>, _more: bool) -> Sent {
        let mut world = self.sim.0.lock();
        let arrives = world.chance.within(100);
        let wire = &mut world.wires[self.wire];
        let far = &mut wire.sides[1 - self.side];
        if wire.killed || far.load >= CAPACITY {
            wire.sides[self.side].refused = true;
            return Sent::Full;
        }
        let mut frame = Transit { arrives, header: *header, payload: Vec::new(), done: 0 };
        payload.append_to(&mut frame.payload);
        far.push(frame);
        Sent::Gone
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        let world = self.sim.0.lock();
        let wire = &world.wires[self.wire];
        if !world.is_readable(wire, self.side) {
            return Ok(false);
        }
        let front = wire.sides[self.side].frames.front().ok_or(io::ErrorKind::ConnectionReset)?;
        *frame = Incoming { header: front.header, len: front.payload.len(), done: front.done };
        Ok(true)
    }

    fn read(&mut self, mut into: SpanMut<'_>) -> usize {
        let mut world = self.sim.0.lock();
        let piece = world.chance.random.usize(1..=2 * TRAITS.chunk);
        let pause = world.chance.within(20);
        let Some(front) = world.wires[self.wire].sides[self.side].frames.front_mut() else {
            return 0;
        };
        let piece = if front.payload.len() > TRAITS.eager { piece } else { usize::MAX };
        let moved = into.fill(Span::new(&front.payload).part(front.done, piece));
        front.done += moved;
        if front.done == front.payload.len() {
            drop(world);
            self.skip();
        } else if moved == piece {
            front.arrives = pause;
        }
        moved
    }

    fn skip(&mut self) {
        self.with_side(self.side, Side::pop);
    }

    fn lend(&mut self, bytes: Span<'_>, _: Option<&Arc<Arena>>) -> Option<Box<dyn Grant>> {
        Some(Box::new(Hold::to_read(&self.sim, bytes)))
    }

    unsafe fn expose(
        &mut self,
        bytes: Span<'_>,
        arena: Option<&Arc<Arena>>,
        write: bool,
    ) -> Option<Box<dyn Grant>> {
        // As on shared memory, only library memory can be written.
        let (address, write) = (bytes.as_ptr().expose_provenance(), write && arena.is_some());
        // SAFETY: the caller keeps the bytes until the grant is quiet, and so closed.
        Some(Box::new(unsafe {
            Hold::new(&self.sim, address, bytes.len(), Rights { remote_write: write, ..READ })
        }))
    }

    fn get(
        &mut self,
        from: &Ticket,
        offset: u64,
        into: SpanMut<'_>,
        _: usize,
    ) -> Result<(), Denied> {
        self.reach(from, offset, |memory, at| memory.read(at, into).then_some(()))
    }

    fn put(&mut self, to: &Ticket, offset: u64, from: Span<'_>, _: usize) -> Result<(), Denied> {
        self.reach(to, offset, |memory, at| Some(_ = memory.room(at, from.len())?.fill(from)))
    }

    fn update(&mut self, at: &Ticket, offset: u64, update: &Update) -> Result<Option<u64>, Denied> {
        self.reach(at, offset, |memory, at| Some(memory.room(at, update.size())?.update(update)))
    }

    fn claim(&mut self, ticket: &Ticket, len: u64) -> bool {
        self.sim.0.lock().memory.claim(ticket, len)
    }

    fn take_rails(&mut self) -> Vec<Box<dyn Rail>> {
        let Wiring::Rails { count, enforces } = self.sim.0.lock().wiring else { return Vec::new() };
        let serial = self.sim.0.lock().wires[self.wire].serial;
        let hosts = [self.local_address().ip(), self.peer_address().ip()];
        let adapters = self.adapters.take().into_iter().flatten();
        let rail = |(number, device)| {
            Box::new(SimRail::new(
                self.sim.clone(),
                device,
                ((serial, self.side, number), hosts),
                enforces,
            )) as _
        };
        adapters.enumerate().take(count).map(rail).collect()
    }

    fn guard(&mut self) -> Option<Box<dyn Grant>> {
        Some(Box::new(Hold::to_read(&self.sim, Span::EMPTY)))
    }

    fn validate(&mut self, ticket: &Ticket, marks: bool) {
        let due = self.sim.0.lock().chance.within(200);
        self.with_side(self.side, |side| side.checks.push_back((due, *ticket, marks)));
    }

    fn validated(&mut self) -> Option<bool> {
        let world = &mut *self.sim.0.lock();
        world.has_verdict(&world.wires[self.wire], self.side).then_some(())?;
        let (_, ticket, marks) = world.wires[self.wire].sides[self.side].checks.pop_front()?;
        Some(world.memory.check(&ticket, marks))
    }
}

impl Socket for SimLane {
    fn local_address(&self) -> SocketAddr {
        self.with_side(self.side, |side| side.address)
    }

    fn peer_address(&self) -> SocketAddr {
        self.with_side(1 - self.side, |side| side.address)
    }
}

impl Drop for SimLane {
    fn drop(&mut self) {
        self.sim.0.lock().hang_up(self.wire, self.side);
    }
}
