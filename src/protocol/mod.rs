//! The protocol: matching, streams, RMA, credits, connecting and closing.
//!
//! It makes no system call and reads no clock. The engine gives it the time and the wake-ups, and
//! it reaches peers only through the transport traits, so a simulated network runs this very code.
//! It runs no user code either: wakers and buffers that must be dropped are left in a list.
#![forbid(unsafe_code)]

mod abort;
mod close;
mod connect;
mod counts;
mod credit;
mod dispatch;
mod fence;
mod flush;
mod group;
mod jobs;
mod messages;
mod outlet;
mod peer;
mod post;
mod rails;
mod request;
mod revoke;
mod rma;
mod service;
mod slots;
mod stream;
mod table;
mod timers;
mod trace;
mod verb;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

pub(crate) use connect::Routes;
pub(crate) use messages::Shape;
pub use messages::{Arrival, Landing, Parcel};
pub(crate) use peer::Info;
pub(crate) use request::{Deferred, Value};
pub use request::{Ending, Posted};
pub(crate) use rma::Direction;
pub use stream::Reading;
pub use table::Id;
pub(crate) use verb::Verb;

use self::connect::Listeners;
use self::counts::Counts;
use self::credit::Budget;
use self::group::Group;
use self::messages::{Matching, Parcels};
use self::peer::Peer;
use self::revoke::Revokes;
use self::slots::Slots;
use self::table::Table;
use self::timers::Timer;
use crate::Context;
use crate::memory::Recycler;

/// One worker's whole state.
pub(crate) struct Protocol {
    pub routes: Routes,
    /// The time when the engine last looked.
    pub now: Instant,
    /// What must be run or dropped once the worker's lock has been released.
    pub deferred: Vec<Deferred>,
    /// Something happened that a sleeping worker would not notice by itself.
    pub stirred: bool,
    /// A request has ended since the worker's owner last prepared to sleep.
    pub has_news: bool,
    /// The payload bytes that have been copied or sent since the engine last looked.
    pub moved: usize,
    /// The worker makes progress with no call of its user's.
    pub has_thread: bool,
    /// This worker's id, as its peers know it.
    pub id: u128,
    /// The source of secrets.
    random: fn() -> io::Result<u128>,
    context: Context,
    limits: Limits,
    requests: Slots,
    groups: BTreeMap<Id, Group>,
    peers: Table<Box<Peer>>,
    /// Those of the endpoints that have been forgotten, and of requests that had none.
    retired_counts: Counts,
    listeners: Listeners,
    matching: Matching,
    parcels: Parcels,
    budget: Budget,
    recycler: Recycler,
    timers: BTreeSet<(Instant, Timer)>,
    /// The peers that each turn looks at. The others wait for a wake-up.
    active: Vec<Id>,
    /// Requests that have ended with no user to observe them.
    unobserved: Vec<Id>,
    /// Peers that may have lost their last handle or their last request.
    released: Vec<Id>,
    /// How many peers are waiting for frames from the network.
    on_network: usize,
    revokes: Revokes,
    /// How often receives have helped themselves to a message since the last turn, or tried to.
    shortcuts: usize,
    /// Several did before this turn.
    has_takers: bool,
    /// A receive has ended during this turn.
    delivered: bool,
}

/// The settings that the protocol needs. `Builder` says what each means.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub memory_budget: usize,
    pub max_announced: usize,
    pub max_message: usize,
    pub backlog: usize,
    pub connect_timeout: Duration,
    pub handshake_timeout: Duration,
    pub linger: Duration,
}

impl Protocol {
    pub fn new(
        context: Context,
        routes: Routes,
        limits: Limits,
        random: fn() -> io::Result<u128>,
        now: Instant,
    ) -> io::Result<Self> {
        let id = random()?;
        Ok(Self {
            random,
            routes,
            now,
            deferred: Vec::new(),
            stirred: false,
            has_news: false,
            moved: 0,
            has_thread: false,
            id,
            context,
            limits,
            requests: Slots::new(),
            // So that one worker's endpoint id means nothing to another.
            peers: Table::starting_at(id as u64 >> 1),
            groups: BTreeMap::new(),
            retired_counts: Counts::default(),
            listeners: Listeners::default(),
            matching: Matching::default(),
            parcels: Parcels::default(),
            budget: Budget::new(&limits),
            recycler: Recycler::default(),
            timers: BTreeSet::new(),
            active: Vec::new(),
            unobserved: Vec::new(),
            released: Vec::new(),
            on_network: 0,
            revokes: Revokes::default(),
            shortcuts: 0,
            has_takers: false,
            delivered: false,
        })
    }

    /// Whether [`tidy`](Self::tidy) has work to do, or there is something deferred.
    #[inline]
    pub fn is_untidy(&self) -> bool {
        self.unobserved.len() | self.released.len() | self.deferred.len() != 0
    }

    /// Whether a waiter will be woken once the lock has been released.
    pub fn is_waking(&self) -> bool {
        self.deferred.iter().any(|deferred| matches!(deferred, Deferred::Wake(_)))
    }

    /// Removes what has ended. Doing so between operations, and never within one, keeps ids valid
    /// throughout each, and keeps chains of endings from recursing.
    pub fn tidy(&mut self) {
        loop {
            if let Some(request) = self.unobserved.pop() {
                if let Some(group) = self.requests[request].parent.take() {
                    self.on_part_over(group, request);
                } else {
                    let ending = self.take(request);
                    self.dispose(ending);
                }
            } else if let Some(peer) = self.released.pop() {
                self.retire_if_unused(peer);
            } else {
                return;
            }
        }
    }
}
