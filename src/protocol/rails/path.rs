//! One rail's state: opening it, and replacing it when it has broken.

use std::time::{Duration, Instant};

use ucp_transport::{Card, Fate, Rail, RailTraits, Report};

use super::Rails;
use super::read_back::ReadBacks;
use crate::protocol::outlet::Outlet;
use crate::protocol::timers::Timer;
use crate::protocol::trace::Event;
use crate::protocol::wire::Frame;
use crate::protocol::{Direction, Id, Protocol};
use crate::{Error, ErrorKind};

pub(super) struct Path {
    pub rail: Box<dyn Rail>,
    pub traits: RailTraits,
    /// That of the direction in which this side posts.
    pub state: State,
    /// The bytes in flight.
    pub load: usize,
    /// It has pieces that need a flush.
    pub posted: bool,
    /// The peer's `RailOpen` has not been answered, and this is the answer once there is one.
    serving: bool,
    answer: Option<Option<Card>>,
    /// How many looks in a row have found it not draining.
    stalls: u32,
    /// The peer has been told to stop serving the queue pair that has broken.
    pub shut: bool,
    pub read_backs: ReadBacks,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Shut,
    /// It has failed, and is not tried again before this time.
    Resting(Instant),
    /// This must be sent.
    Asking(Card),
    Asked,
    /// The round trip is under way.
    Proving,
    Open,
    /// It has broken, and has not reported all its pieces.
    Stopping,
}

impl Path {
    pub fn new(rail: Box<dyn Rail>) -> Self {
        Self {
            traits: rail.traits(),
            rail,
            state: State::Shut,
            load: 0,
            posted: false,
            serving: false,
            answer: None,
            stalls: 0,
            shut: false,
            read_backs: ReadBacks::default(),
        }
    }

    pub fn is_changing(&self) -> bool {
        self.serving
            || self.read_backs.are_awaited()
            || matches!(self.state, State::Proving | State::Stopping)
    }

    /// Starts to open it if need be, and returns false if it cannot be used for now.
    pub fn want(&mut self, now: Instant) -> bool {
        if matches!(self.state, State::Resting(until) if until <= now) || self.state == State::Shut
        {
            self.state = self.rail.open().map_or(State::Resting(now + REST), State::Asking);
        }
        !matches!(self.state, State::Resting(_))
    }
}

impl Rails {
    /// Sends the frames that open rails. Returns false if the lane is full.
    #[inline]
    pub fn signal(&mut self, out: &mut Outlet) -> bool {
        self.paths.iter_mut().enumerate().all(|(rail, path)| {
            if let Some(card) = path.answer {
                let (served, card) = (card.is_some(), card.unwrap_or_default());
                if !out.signal(Frame::RailOpened { rail, served, card }) {
                    return false;
                }
                (path.serving, path.answer) = (false, None);
            }
            if let State::Asking(card) = path.state {
                if !out.signal(Frame::RailOpen { rail, card }) {
                    return false;
                }
                path.state = State::Asked;
            }
            true
        })
    }

    fn path(&mut self, index: usize) -> Result<&mut Path, Error> {
        self.paths.get_mut(index).ok_or_else(|| Error::protocol("a frame for a rail that it lacks"))
    }
}

impl Protocol {
    pub(in crate::protocol) fn on_rail_open(
        &mut self,
        peer: Id,
        rail: usize,
        card: Card,
    ) -> Result<(), Error> {
        let path = self.peers[peer].rails.path(rail)?;
        if std::mem::replace(&mut path.serving, true) {
            return Err(Error::protocol("a second request to open a rail"));
        }
        path.answer = path.rail.serve(card).is_err().then_some(None);
        self.activate(peer);
        Ok(())
    }

    pub(in crate::protocol) fn on_rail_opened(
        &mut self,
        peer: Id,
        rail: usize,
        card: Option<Card>,
    ) -> Result<(), Error> {
        let path = self.peers[peer].rails.path(rail)?;
        if path.state != State::Asked {
            return Err(Error::protocol("a rail that was not asked for"));
        }
        let rest = State::Resting(self.now + REST);
        path.state = path.rail.connect(card).map_or(rest, |()| State::Proving);
        self.activate(peer);
        Ok(())
    }

    pub(in crate::protocol) fn on_rail_shut(&mut self, peer: Id, rail: usize) -> Result<(), Error> {
        let state = &mut self.peers[peer];
        state.closing.received += 1;
        state.rails.path(rail).map(|path| path.rail.stop_serving())
    }

    pub(super) fn on_report(&mut self, peer: Id, rail: usize, report: Report) {
        let state = &mut *self.peers[peer];
        let path = &mut state.rails.paths[rail];
        match report {
            Report::Served(card) => path.answer = Some(card),
            Report::Proved if path.state == State::Proving => path.state = State::Open,
            Report::Proved => {}
            Report::ReadBack => self.on_read_back(peer, rail),
            // It rests once the answer that is due has come.
            Report::Ended(_) if path.state == State::Asked => {}
            Report::Ended(error) => {
                let proved = error.is_none() && path.state != State::Proving;
                path.state = if proved { State::Shut } else { State::Resting(self.now + REST) };
                if let Some(cause) = error {
                    let (peer, rail) = (state.info.remote, path.rail.name().to_owned());
                    self.trace(|| Event::RailBroke { peer, rail, cause });
                }
                self.forgo_read_backs(peer, rail);
                self.peers[peer].rails.paths[rail].shut = false;
            }
            Report::Piece(id, fate) => {
                let flight = state.rails.flights.remove(id);
                (path.load, path.stalls) = (path.load - flight.range.len(), 0);
                if fate != Fate::Done {
                    path.state = State::Stopping;
                }
                if fate == Fate::Unknown
                    && state.rails.hauls[flight.haul].direction == Direction::Put
                {
                    self.shut_rail(peer, rail);
                }
                self.on_piece(peer, flight, fate);
            }
        }
    }

    /// Starts to watch a haul that has been abandoned with pieces in flight.
    pub(super) fn watch_drain(&mut self, peer: Id) {
        if !std::mem::replace(&mut self.peers[peer].rails.watching, true) {
            self.add_timer(Timer::Drain(peer), LOOK);
        }
    }

    /// Breaks the rails on which abandoned pieces are stuck. Looks are counted rather than time, so a
    /// worker that was not running does not take that for a stall.
    pub(in crate::protocol) fn check_drain(&mut self, peer: Id) {
        let Some(Rails { paths, hauls, flights, watching, .. }) =
            self.peers.get_mut(peer).map(|it| &mut it.rails)
        else {
            return;
        };
        let (mut draining, mut wedged) = (false, false);
        for (index, path) in paths.iter_mut().enumerate() {
            let flights = flights.iter().filter(|(_, flight)| flight.rail == index);
            let hauls = flights.map(|(_, flight)| &hauls[flight.haul]);
            let (abandoned, puts) = hauls.fold((false, false), |(abandoned, puts), haul| {
                let put = !haul.is_abandoned() && haul.direction == Direction::Put;
                (abandoned || haul.is_abandoned(), puts || put)
            });
            path.stalls = if abandoned { path.stalls + 1 } else { 0 };
            if path.state == State::Open && path.stalls >= if puts { LONG_STALL } else { STALL } {
                path.rail.stop();
                (path.state, path.stalls) = (State::Stopping, 0);
            }
            draining |= abandoned;
            wedged |= path.stalls > 2 * LONG_STALL;
        }
        *watching = false;
        if wedged {
            self.tear_down(peer, Error::new(ErrorKind::Io, "the RDMA device has stopped working"));
        } else if draining {
            self.watch_drain(peer);
        }
    }
}

/// How long a rail that has failed is left alone.
const REST: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_millis(10);
/// After this many looks with no piece done, a rail is broken.
const STALL: u32 = 5;
/// The same while it carries other puts, which would fail. It outlasts the resending of a packet.
const LONG_STALL: u32 = 150;
