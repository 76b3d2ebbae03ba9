//! One run: its hosts, its steps, and its end.

use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{env, fmt};

use ucp::{Buffer, Builder, Listener, Local, LocalWorker, Usage};
use ucp_sim::{Sim, Wiring};

use crate::links::Link;
use crate::messages::Message;
use crate::tasks::{Ending, Task, Temper};
use crate::windows::Exposed;

pub struct World {
    pub sim: Sim,
    pub wiring: Wiring,
    pub random: fastrand::Rng,
    pub tasks: Vec<Task>,
    pub links: Vec<Link>,
    pub messages: Vec<Message>,
    pub windows: Vec<Exposed>,
    /// Buffers that have come back, and that nothing may write.
    pub quiet: Vec<Buffer>,
    pub hosts: Vec<Host>,
    /// Whether something has happened that can break a rail.
    pub rough: bool,
    pub digest: DefaultHasher,
    /// This run's mix. An action is here once for each share that it has.
    actions: Vec<Action>,
    last_id: usize,
    start: Instant,
    traces: bool,
}

pub struct Host {
    pub worker: LocalWorker,
    pub listener: Listener<Local>,
    pub ip: IpAddr,
    /// Or dropped a request. If so, a flush may report its failure.
    pub has_detached: bool,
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
    (World::end_link, 1),
    (World::disturb, 3),
];

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let wiring = match seed % 4 {
            0 => Wiring::Frames,
            1 => Wiring::Direct,
            kind => Wiring::Rails { count: random.usize(1..=3), enforces: kind == 2 },
        };
        let sim = Sim::with_wiring(seed, wiring).unwrap();
        let hosts = (0..random.usize(2..=4)).map(|_| Host::new(&sim, &mut random)).collect();
        let mut actions = vec![Self::turn as Action; random.usize(50..800)];
        for &(action, most) in ACTIONS {
            let shares = if random.u8(..4) == 0 { 0 } else { random.usize(1..=most) };
            actions.extend(std::iter::repeat_n(action, shares));
        }
        let mut world = Self {
            start: sim.now(),
            sim,
            wiring,
            random,
            tasks: Vec::new(),
            links: Vec::new(),
            messages: Vec::new(),
            windows: Vec::new(),
            quiet: Vec::new(),
            hosts,
            rough: false,
            digest: DefaultHasher::new(),
            actions,
            last_id: 0,
            traces: env::var_os("SIM_TRACE").is_some(),
        };
        world.trace(format_args!("{wiring:?}"));
        for _ in 0..world.random.usize(1..=3) {
            world.add_link();
        }
        (0..world.hosts.len()).for_each(|host| world.expose(host));
        world
    }

    pub fn step(&mut self) {
        let action = *self.random.choice(&self.actions).unwrap();
        if self.tasks.len() > MAX_TASKS {
            self.interrupt()
        } else {
            action(self)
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

    /// Stalls a host, ends the stalls, or cuts a rail.
    fn disturb(&mut self) {
        let (ip, fault) = (self.random.choice(&self.hosts).unwrap().ip, self.random.u8(..4));
        self.trace(format_args!("fault {fault} at {ip}"));
        self.rough = true;
        match fault {
            0 => self.sim.stall(ip, true),
            1 => self.sim.cut_rail(ip, self.random.usize(..2)),
            _ => self.end_stalls(),
        }
    }

    pub fn end_stalls(&self) {
        self.hosts.iter().for_each(|host| self.sim.stall(host.ip, false));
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
            assert!(self.sim.now() - start < PATIENCE, "it hangs, with {:?}", labels());
        }
    }

    /// Stops the faults, receives all that is left, closes, and goes through the books.
    pub fn finish(mut self) -> u64 {
        self.trace(format_args!("the faults stop"));
        self.end_stalls();
        while let Some(at) =
            self.tasks.iter().rposition(|it| matches!(it.temper, Temper::Receive | Temper::Patient))
        {
            self.end_task(at, Some(Ending::Dropped));
        }
        self.flush_all();
        self.drain(|world| world.tasks.iter().all(|it| it.temper == Temper::Receive));
        self.close_all();
        self.drain(|world| world.tasks.is_empty() && world.are_links_closed());
        self.audit_messages();
        self.audit_streams();
        self.audit_windows();
        self.assert_quiet();
        self.links.clear();
        for host in &self.hosts {
            host.worker.progress();
            assert_eq!(host.worker.usage(), Usage::default());
        }
        let (sim, digest) = (self.sim.clone(), self.digest.finish());
        drop(self);
        assert_eq!(sim.resources(), 0, "the simulator's resources leak");
        digest
    }

    fn drain(&mut self, done: impl Fn(&Self) -> bool) {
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
    fn new(sim: &Sim, random: &mut fastrand::Rng) -> Self {
        let (network, budget) = (sim.host(), [0, 1 << 20, 256 << 20][random.usize(..3)]);
        let ip = network.ip();
        let builder = Builder::new().network(network).memory_budget(budget);
        let builder = builder.max_announced([0, 1000][random.usize(..2)]);
        // Stalls are not meant to run into it.
        let worker = builder.linger(Duration::from_secs(3600)).build_local().unwrap();
        Self {
            listener: worker.listen("0.0.0.0:0").unwrap(),
            worker,
            ip,
            has_detached: false,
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
