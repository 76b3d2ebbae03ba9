//! One end of a simulated rail.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use ucp_transport::{Card, Device, Fate, Piece, Rail, RailTraits, Report, Token};

use crate::Sim;
use crate::memory::Memory;
use crate::way::{Name, Way};
use crate::world::Chance;

pub(crate) struct SimRail {
    sim: Sim,
    device: Arc<dyn Device>,
    label: String,
    enforces: bool,
    /// The way in which this end posts, and the one that it serves.
    out: Name,
    back: Name,
}

impl SimRail {
    /// No other rail may have this name.
    pub fn new(
        sim: Sim,
        device: Arc<dyn Device>,
        (out, [near, far]): (Name, [IpAddr; 2]),
        enforces: bool,
    ) -> Self {
        let back = (out.0, 1 - out.1, out.2);
        for (name, hosts) in [(out, [near, far]), (back, [far, near])] {
            let mut world = sim.0.lock();
            let way = world.ways.entry(name).or_default();
            (way.ends, way.hosts) = (way.ends + 1, hosts.into());
        }
        Self { sim, device, label: format!("sim{}", out.2), enforces, out, back }
    }

    fn with<R>(&self, name: Name, f: impl FnOnce(&mut Way, &mut Memory, &mut Chance) -> R) -> R {
        let world = &mut *self.sim.0.lock();
        let way = world.ways.get_mut(&name).expect("a way outlives its ends");
        f(way, &mut world.memory, &mut world.chance)
    }

    /// Returns whether there was room to `add` work.
    fn offer(&self, add: impl FnOnce(&mut Way, Instant)) -> bool {
        self.with(self.out, |way, _, chance| {
            way.wants_room = !way.has_room();
            way.has_room().then(|| add(way, chance.within(100))).is_some()
        })
    }
}

// SAFETY: a way touches only the pieces in its queue, which each leaves before it is reported, and
// which dropping the rail empties. No other rail shares it. It copies a put that is not registered at once.
unsafe impl Rail for SimRail {
    fn traits(&self) -> RailTraits {
        RailTraits { chunk: 64 << 10, staged: 4 << 10, window: 128 << 10, enforces: self.enforces }
    }

    fn name(&self) -> &str {
        &self.label
    }

    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// A rail is reported with its lane's token.
    fn watch(&mut self, _token: Token) {}

    fn open(&mut self) -> io::Result<Card> {
        self.with(self.out, |way, _, _| {
            way.opening += 1;
            Ok(Card([way.opening, 0, 0]))
        })
    }

    fn serve(&mut self, card: Card) -> io::Result<()> {
        self.stop_serving();
        self.with(self.back, |way, _, _| way.served = Some(card.0[0]));
        self.with(self.out, |way, _, _| way.reports.push_back(Report::Served(Some(card))));
        Ok(())
    }

    fn stop_serving(&mut self) {
        self.with(self.back, |way, memory, _| {
            way.land(memory, None);
            way.served = None;
        });
    }

    fn connect(&mut self, card: Option<Card>) -> io::Result<()> {
        card.ok_or(io::ErrorKind::ConnectionRefused)?;
        self.with(self.out, |way, _, chance| way.prove(chance.within(200)));
        Ok(())
    }

    unsafe fn post(&mut self, piece: Piece<'_>) -> bool {
        // SAFETY: as the caller promises.
        self.offer(|way, at| unsafe { way.post(at, piece) })
    }

    fn read_back(&mut self) -> bool {
        self.offer(Way::read_back)
    }

    fn flush(&mut self) {}

    fn stop(&mut self) {
        self.with(self.out, |way, memory, chance| {
            if way.connected {
                way.stop(memory, chance, None);
            }
        });
    }

    fn poll(&mut self) -> Option<Report> {
        self.with(self.out, |way, _, _| way.reports.pop_front())
    }
}

impl Drop for SimRail {
    fn drop(&mut self) {
        self.stop_serving();
        self.with(self.out, |way, _, _| {
            way.end(Fate::Unknown, None);
            way.reports.clear();
        });
        let ways = &mut self.sim.0.lock().ways;
        for name in [self.out, self.back] {
            if ways.entry(name).and_modify(|way| way.ends -= 1).or_default().ends == 0 {
                ways.remove(&name);
            }
        }
    }
}
