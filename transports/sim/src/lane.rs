//! A simulated connection as a lane: it delays frames, splits long payloads and fills up.

use std::io;
use std::net::SocketAddr;

use ucp_transport::{Header, Incoming, Lane, Sent, Socket, Span, SpanMut, Token, Traits};

use crate::Sim;
use crate::world::{Frame, Side};

/// The properties of every simulated lane. The sizes are small, so that short tests cross them.
pub const TRAITS: Traits =
    Traits { eager: 2 << 10, chunk: 16 << 10, polled: false, durable: false, direct: None };

/// How much can be on its way in one direction.
pub(crate) const CAPACITY: usize = 128 << 10;

pub(crate) struct SimLane {
    sim: Sim,
    wire: usize,
    side: usize,
}

impl SimLane {
    pub fn new(sim: Sim, wire: usize, side: usize) -> Self {
        Self { sim, wire, side }
    }

    fn with_side<R>(&self, side: usize, f: impl FnOnce(&mut Side) -> R) -> R {
        f(&mut self.sim.0.lock().wires[self.wire].sides[side])
    }
}

impl Lane for SimLane {
    fn traits(&self) -> Traits {
        TRAITS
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
        let arrives = world.now + world.delay(100);
        let wire = &mut world.wires[self.wire];
        let far = &mut wire.sides[1 - self.side];
        if wire.killed || far.load >= CAPACITY {
            wire.sides[self.side].refused = true;
            return Sent::Full;
        }
        let mut frame = Frame { arrives, header: *header, payload: Vec::new(), done: 0 };
        payload.append_to(&mut frame.payload);
        far.load += size_of::<Header>() + payload.len();
        far.frames.push_back(frame);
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
        let piece = world.random.usize(1..=2 * TRAITS.chunk);
        let pause = world.now + world.delay(20);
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
        self.with_side(self.side, |side| {
            if let Some(frame) = side.frames.pop_front() {
                side.load -= size_of::<Header>() + frame.payload.len();
            }
        });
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
