//! One run: its hosts, its steps, and its end.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{env, fmt};

use ucp::{Buffer, Builder, Context, Listener, Local, LocalWorker, Usage, Window};
use ucp_sim::{Sim, Wiring};

use crate::Peers;
use crate::bytes::MAX_LEN;
use crate::links::Link;
use crate::messages::Message;
use crate::tasks::{Ending, Task, Temper};
use crate::windows::Exposed;

pub struct World {
    pub sim: Sim,
    pub wiring: Wiring,
    pub peers: Peers,
    /// Of one operation's bytes.
    pub max_len: usize,
    pub random: fastrand::Rng,
    pub tasks: Vec<Task>,
    pub links: Vec<Link>,
    pub messages: Vec<Message>,
    pub windows: Vec<Exposed>,
    /// The windows whose ranges are the local sides of requests, each with its host.
    pub ranges: BTreeMap<usize, (usize, Window<Local>)>,
    /// Buffers that have come back, and that nothing may write.
    pub quiet: Vec<Buffer>,
    pub hosts: Vec<Host>,
    /// Whether something has happened that can break a rail.
    pub rough: bool,
    /// The queues that a lie may have sent an active message to.
    pub active_ids: BTreeSet<u64>,
    pub digest: DefaultHasher,
    /// This run's mix. An action is here once for each share that it has.
    actions: Vec<usize>,
    last_id: usize,
    start: Instant,
    pub traces: bool,
}

pub struct Host {
    pub worker: LocalWorker,
    pub listener: Listener<Local>,
    pub ip: IpAddr,
    /// Or dropped a request. If so, a flush may report its failure.
    pub has_detached: bool,
    /// A window whose range a request may have had. If so, the same goes.
    pub has_revoked: bool,
    /// What is given back may exceed the worker's own.
    pub budget: usize,
}

type Action = fn(&mut World);

/// With the most shares that each can have. A run leaves some out, so that others go deeper.
const ACTIONS: &[(Action, usize)] = &[
    (World::send_message, 60),
    (World::receive_tagged, 60),
    (World::receive_in_order, 30),
    (World::receive_active, 30),
    (World::send_stream, 30),
    (World::receive_stream, 40),
    (World::put, 50),
    (World::get, 50),
    (World::add, 20),
    (World::lease, 10),
    (World::revoke_window, 2),
    (World::flush, 30),
    (World::fence, 4),
    (World::interrupt, 80),
    (World::end_link, 3),
    (World::disturb, 4),
    (World::try_send_message, 15),
    (World::try_send_stream, 10),
    (World::shut_stream, 1),
    (World::probe, 30),
    (World::send_range, 10),
    (World::receive_range, 10),
    (World::revoke_some_range, 10),
    (World::flush_worker, 5),
    (World::await_readiness, 2),
];
/// The numbers of two actions that are not in the table.
const TURN: usize = 62;
const LIE: usize = 63;

impl World {
    pub fn new(seed: u64, peers: Peers) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let wiring = match seed % 4 {
            0 => Wiring::Frames,
            1 => Wiring::Direct,
            kind => Wiring::Rails { count: random.usize(1..=3), enforces: kind == 2 },
        };
        let sim = Sim::with_wiring(seed, wiring).unwrap();
        let hosts = (0..random.usize(2..=4)).map(|at| Host::new(&sim, at, &mut random)).collect();
        let mut actions = vec![TURN; random.usize(50..800)];
        actions.extend(std::iter::repeat_n(LIE, random.usize(5..100)));
        for (action, &(_, most)) in ACTIONS.iter().enumerate() {
            let shares = if random.u8(..4) == 0 { 0 } else { random.usize(1..=most) };
            actions.extend(std::iter::repeat_n(action, shares));
        }
        let mut world = Self {
            start: sim.now(),
            sim,
            wiring,
            peers,
            // Long runs of bytes take most of the time, and short ones cross most thresholds too.
            max_len: MAX_LEN >> [0, 2, 2, 3, 3, 3, 6, 6, 6, 6][random.usize(..10)],
            random,
            tasks: Vec::new(),
            links: Vec::new(),
            messages: Vec::new(),
            windows: Vec::new(),
            ranges: BTreeMap::new(),
            quiet: Vec::new(),
            hosts,
            rough: false,
            active_ids: BTreeSet::new(),
            digest: DefaultHasher::new(),
            actions,
            last_id: 0,
            traces: env::var_os("SIM_TRACE").is_some(),
        };
        world.trace(format_args!("{wiring:?}"));
        world.open();
        world
    }

    /// Makes the first links and windows.
    pub fn open(&mut self) {
        for _ in 0..self.random.usize(1..=3) {
            self.add_link();
        }
        (0..self.hosts.len()).for_each(|host| self.expose(host));
    }

    /// A step from this run's mix.
    pub fn step(&mut self) {
        let action = *self.random.choice(&self.actions).unwrap();
        self.take_step(action);
    }

    /// Does the action with this number. Most of the numbers are turns.
    pub fn take_step(&mut self, number: usize) {
        match ACTIONS.get(number % 64) {
            _ if self.tasks.len() > MAX_TASKS => self.interrupt(),
            Some((action, _)) => action(self),
            None => self.turn(),
        }
        if self.peers == Peers::Lying {
            if number % 64 == LIE {
                self.lie();
            }
            self.mend_links();
        }
        if self.random.bool() {
            self.turn();
        }
    }

    fn turn(&mut self) {
        let Host { worker, budget, .. } = self.random.choice(&self.hosts).unwrap();
        worker.progress();
        let bound = budget + 2 * self.links.len() * ((384 + 2 * 128) << 10);
        assert!(worker.usage().budget_used <= bound, "P8.1: {:?}, {budget}", worker.usage());
        self.reap(3);
    }

    /// Drives all the workers until `done`. The faults have stopped, so that must not take long.
    pub fn settle(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let (start, mut idle) = (self.sim.now(), 0);
        while !done(self) {
            let busy = self.hosts.iter().fold(false, |busy, host| host.worker.progress() | busy);
            idle = if busy { 0 } else { idle + 1 };
            if idle > 200 {
                self.sim.advance(Duration::from_millis(5));
            }
            let labels = || self.tasks.iter().map(|it| &it.label).collect::<Vec<_>>();
            let usage = || self.hosts.iter().map(|it| it.worker.usage()).collect::<Vec<_>>();
            assert!(self.sim.now() - start < PATIENCE, "it hangs: {:?}, {:?}", labels(), usage());
        }
    }

    /// Stops the faults, receives all that is left, closes, and goes through the books.
    pub fn finish(mut self) -> u64 {
        if self.peers == Peers::Lying {
            self.reform();
            (0..50).for_each(|_| self.step());
        }
        self.stop_faults();
        self.flush_all();
        self.drain(|world| world.tasks.iter().all(|it| it.temper == Temper::Receive));
        self.close_all();
        self.revoke_ranges();
        self.drain(|world| world.tasks.is_empty() && world.are_links_closed());
        self.audit_messages();
        self.audit_streams();
        self.audit_windows();
        self.assert_quiet();
        self.links.clear();
        // A revoke that was aborted goes on, and looks only now and then whether it is over.
        self.settle(|world| world.hosts.iter().all(|it| it.worker.usage() == Usage::default()));
        let (sim, digest) = (self.sim.clone(), self.digest.finish());
        drop(self);
        assert_eq!(sim.resources(), 0, "the simulator's resources leak");
        digest
    }

    /// Also drops the requests that may wait for ever.
    pub fn stop_faults(&mut self) {
        self.trace(format_args!("the faults stop"));
        self.end_stalls();
        self.tasks.iter_mut().for_each(|task| task.is_forgotten = false);
        while let Some(at) =
            self.tasks.iter().rposition(|it| matches!(it.temper, Temper::Receive | Temper::Patient))
        {
            self.hosts[self.tasks[at].host].budget += 2 * self.max_len;
            self.end_task(at, Some(Ending::Dropped));
        }
    }

    pub fn drain(&mut self, done: impl Fn(&Self) -> bool) {
        self.settle(|world| {
            world.reap(1);
            let was_done = done(world);
            !(world.drain_messages() | world.drain_streams()) && was_done
        });
    }

    /// A number that nothing else in this run has.
    pub fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    pub fn elapsed(&self) -> Duration {
        self.sim.now() - self.start
    }

    pub fn trace(&self, event: fmt::Arguments<'_>) {
        if self.traces {
            eprintln!("{:>10} µs  {event}", self.elapsed().as_micros());
        }
    }
}

impl Host {
    fn new(sim: &Sim, number: usize, random: &mut fastrand::Rng) -> Self {
        // Touching a new context's pages would take most of a run's time.
        thread_local!(static CONTEXTS: [Context; 4] = Default::default());
        let context = CONTEXTS.with(|contexts| contexts[number].clone());
        let (network, budget) = (sim.host(), [0, 1 << 20, 256 << 20][random.usize(..3)]);
        let ip = network.ip();
        let builder = Builder::new().network(network).context(&context).memory_budget(budget);
        let builder = builder.max_announced([0, 1000][random.usize(..2)]).max_message(MAX_LEN);
        // Stalls are not meant to run into it.
        let worker = builder.linger(Duration::from_secs(3600)).build_local().unwrap();
        Self {
            listener: worker.listen("0.0.0.0:0").unwrap(),
            worker,
            ip,
            has_detached: false,
            has_revoked: false,
            budget,
        }
    }
}

/// A failed run's workers must not linger.
impl Drop for Host {
    fn drop(&mut self) {
        self.worker.endpoints().iter().for_each(ucp::Endpoint::force_close);
    }
}

const MAX_TASKS: usize = 150;
/// Less than a rail rests or anything times out, so that no timer hides a lost wake-up.
const PATIENCE: Duration = Duration::from_secs(3);
