//! Connections: making, flushing and ending them.

use std::ops::{Index, IndexMut};

use ucp::{Endpoint, ErrorKind, Local};
use ucp_sim::Wiring;

use crate::streams::Stream;
use crate::tasks::{Ending, Temper, Verdict, is_asked_for};
use crate::world::World;

pub struct Link {
    pub sides: [Side; 2],
    /// Someone has begun to end it.
    pub ended: bool,
}

/// One end, with what it has sent.
pub struct Side {
    pub endpoint: Endpoint<Local>,
    pub host: usize,
    pub stream: Stream,
    /// How many flushes have been posted.
    pub flushes: usize,
    /// What was posted before this many of them is known to have arrived.
    pub confirmed: usize,
    /// It has been told to close.
    pub closes: bool,
    /// The messages that it took in order, by the number of the receive.
    pub in_order: std::collections::BTreeMap<usize, usize>,
}

/// A link's number, and which side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End(pub usize, pub usize);

impl End {
    pub fn far(self) -> Self {
        Self(self.0, 1 - self.1)
    }
}

impl Index<End> for World {
    type Output = Side;

    fn index(&self, end: End) -> &Side {
        &self.links[end.0].sides[end.1]
    }
}

impl IndexMut<End> for World {
    fn index_mut(&mut self, end: End) -> &mut Side {
        &mut self.links[end.0].sides[end.1]
    }
}

impl World {
    /// Between any two hosts, or from one to itself.
    pub fn add_link(&mut self) {
        self.end_stalls();
        let [from, to] = [(); 2].map(|()| self.random.usize(..self.hosts.len()));
        self.trace(format_args!("link {} joins hosts {from} and {to}", self.links.len()));
        let connect = self.hosts[from].worker.connect(self.hosts[to].listener.local_addr());
        let accept = self.hosts[to].listener.accept();
        self.settle(|_| accept.is_finished());
        let accepted = accept.wait().unwrap();
        self.settle(|_| connect.is_finished());
        let sides = [(connect.wait().unwrap(), from), (accepted, to)].map(|(endpoint, host)| {
            let (stream, in_order) = Default::default();
            Side { endpoint, host, stream, flushes: 0, confirmed: 0, closes: false, in_order }
        });
        self.links.push(Link { sides, ended: false });
    }

    pub fn ends(&self) -> impl Iterator<Item = End> + use<> {
        (0..2 * self.links.len()).map(|number| End(number / 2, number % 2))
    }

    /// Mostly one that is open.
    pub fn some_end(&mut self) -> End {
        let any = self.random.u8(..8) == 0;
        let ends: Vec<_> = self.ends().filter(|end| any || !self.links[end.0].ended).collect();
        self.random.choice(ends).expect("a link that ends is replaced")
    }

    /// Checks that an error on this link is one of the `possible` ones, or has a cause in the books.
    #[track_caller]
    pub fn explain(&self, end: End, result: &impl Verdict, possible: &[(ErrorKind, bool)]) {
        let Some(error) = result.error() else { return };
        let explained = match error.kind() {
            ErrorKind::Closed | ErrorKind::PeerLost if self.links[end.0].ended => true,
            kind => is_asked_for(kind) || possible.contains(&(kind, true)),
        };
        assert!(explained, "nothing explains this on {end:?}: {error:?}");
    }

    pub fn may_lose_puts(&self) -> bool {
        self.rough && matches!(self.wiring, Wiring::Rails { enforces: true, .. })
    }

    pub fn fence(&mut self) {
        let end = self.some_end();
        self.trace(format_args!("fence on {end:?}"));
        self[end].endpoint.fence();
    }

    pub fn flush(&mut self) {
        let end = self.some_end();
        self.confirm(end, false);
    }

    pub fn flush_all(&mut self) {
        self.ends().for_each(|end| self.confirm(end, false));
    }

    pub fn close_all(&mut self) {
        for link in 0..self.links.len() {
            let first = End(link, self.random.usize(..2));
            self.confirm(first, true);
            if self.random.bool() {
                self.confirm(first.far(), true);
            }
        }
    }

    pub fn are_links_closed(&self) -> bool {
        self.ends().all(|end| self[end].endpoint.is_closed())
    }

    /// Posts a flush or a close.
    fn confirm(&mut self, end: End, closes: bool) {
        let was_open = !self.links[end.0].ended;
        self.links[end.0].ended |= closes;
        let side = &mut self[end];
        side.flushes += 1;
        side.closes |= closes;
        let (number, host) = (side.flushes, side.host);
        let request = if closes { side.endpoint.close() } else { side.endpoint.flush() };
        let label = format!("{} {number} of {end:?}", if closes { "close" } else { "flush" });
        self.watch((label, host, Temper::Watched), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            // It reports the failures of what came before it.
            let possible = [
                (ErrorKind::InvalidKey, world.has_stale_keys(end)),
                (ErrorKind::PathLost, world.may_lose_puts()),
                (ErrorKind::Closed, world[end].stream.may_be_cut()),
                (ErrorKind::Rejected, world.has_rejected(end)),
            ];
            world.explain(end, &result, &possible);
            if result.is_ok() && was_open {
                world[end].confirmed = world[end].confirmed.max(number);
                world.on_flushed(end, number);
            }
        });
    }

    /// Closes a link from one side or both, or by force, or kills a host. A new link follows.
    pub fn end_link(&mut self) {
        let (end, how) = (self.some_end(), self.random.u8(..4));
        self.trace(format_args!("ending {end:?} in way {how}"));
        match how {
            0 => self.confirm(end, true),
            1 => [end, end.far()].into_iter().for_each(|end| self.confirm(end, true)),
            2 => {
                (self.links[end.0].ended, self[end].closes) = (true, true);
                self[end].endpoint.force_close();
            }
            _ => {
                let host = self[end].host;
                self.sim.kill(self.hosts[host].ip);
                for link in &mut self.links {
                    link.ended |= link.sides.iter().any(|side| side.host == host);
                }
            }
        }
        // A rail whose far end has gone may fail before the link does.
        self.rough = true;
        self.add_link();
    }
}
