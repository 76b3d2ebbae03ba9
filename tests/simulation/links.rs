//! Connections: making, flushing and ending them.

use std::ops::{Index, IndexMut};

use ucp::{Endpoint, Error, ErrorKind, Local};
use ucp_sim::Wiring;

use crate::Peers;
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

struct Flush {
    end: End,
    number: usize,
    was_open: bool,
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
        assert!(self.explains(end, error, possible), "nothing explains this on {end:?}: {error:?}");
    }

    fn explains(&self, end: End, error: &Error, possible: &[(ErrorKind, bool)]) -> bool {
        match error.kind() {
            _ if self.peers == Peers::Lying => true,
            ErrorKind::Closed | ErrorKind::PeerLost if self.links[end.0].ended => true,
            kind => is_asked_for(kind) || possible.contains(&(kind, true)),
        }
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
    pub fn confirm(&mut self, end: End, closes: bool) {
        let (host, flush) = (self[end].host, self.begin_flush(end));
        self.links[end.0].ended |= closes;
        let side = &mut self[end];
        side.closes |= closes;
        let request = if closes { side.endpoint.close() } else { side.endpoint.flush() };
        let label =
            format!("{} {} of {end:?}", if closes { "close" } else { "flush" }, flush.number);
        self.watch((label, host, Temper::Watched), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain(end, &result, &world.faults_before(end));
            result.into_iter().for_each(|()| world.end_flush(&flush));
        });
    }

    pub fn flush_worker(&mut self) {
        let host = self.random.usize(..self.hosts.len());
        let ends: Vec<_> = self.ends().filter(|end| self[*end].host == host).collect();
        let flushes: Vec<_> = ends.iter().map(|end| self.begin_flush(*end)).collect();
        let task = (format!("flush of host {host}"), host, Temper::Watched);
        self.watch(task, self.hosts[host].worker.flush(), move |world, ending| match ending {
            Ending::Result(Ok(())) => flushes.iter().for_each(|flush| world.end_flush(flush)),
            Ending::Result(Err(error)) => {
                let explains = |end: &End| world.explains(*end, &error, &world.faults_before(*end));
                assert!(ends.iter().any(explains), "nothing explains {error:?}");
            }
            _ => {}
        });
    }

    pub fn await_readiness(&mut self) {
        let end = self.some_end();
        let task = (format!("readiness of {end:?}"), self[end].host, Temper::Send);
        self.watch(task, self[end].endpoint.ready(), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain(end, &result, &[]);
        });
    }

    fn begin_flush(&mut self, end: End) -> Flush {
        self[end].flushes += 1;
        Flush { end, number: self[end].flushes, was_open: !self.links[end.0].ended }
    }

    /// It has succeeded.
    fn end_flush(&mut self, &Flush { end, number, was_open }: &Flush) {
        if was_open {
            self[end].confirmed = self[end].confirmed.max(number);
            self.on_flushed(end, number);
        }
    }

    /// A flush reports the failures of what came before it.
    fn faults_before(&self, end: End) -> [(ErrorKind, bool); 5] {
        [
            (ErrorKind::InvalidKey, self.has_stale_keys(end)),
            (ErrorKind::PathLost, self.may_lose_puts()),
            (ErrorKind::Closed, self[end].stream.may_be_cut()),
            (ErrorKind::Rejected, self.has_rejected(end)),
            (ErrorKind::Revoked, self.hosts[self[end].host].has_revoked),
        ]
    }
}
