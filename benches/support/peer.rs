//! A second process that runs this program, and does rounds of work when it is told to.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Peer(Child);

impl Peer {
    /// Starts one whose [`role`] is `role`.
    pub fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        Self(command.env(ROLE, role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// The next line that it prints. It must print no other before that is asked for.
    pub fn line(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    pub fn address(&mut self) -> SocketAddr {
        self.line().parse().unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Ever longer rounds, until one is long enough to tell the time for each iteration.
#[derive(Default)]
pub struct Rounds {
    count: u64,
    start: Option<Instant>,
    time: Duration,
}

impl Rounds {
    /// Ends a round, and tells the peer how many iterations the next one has, if there is one.
    pub fn next(&mut self, peer: &mut Peer) -> Option<u64> {
        self.time = self.start.map_or(Duration::ZERO, |start| start.elapsed());
        // The first touches memory.
        if self.time >= ROUND && self.count > FIRST {
            return None;
        }
        let growth = (1.5 * ROUND.div_duration_f64(self.time)).clamp(2., 30.);
        self.count = FIRST.max((self.count as f64 * growth) as u64);
        writeln!(peer.0.stdin.as_ref().unwrap(), "{}", self.count).unwrap();
        self.start = Some(Instant::now());
        Some(self.count)
    }

    pub fn seconds_each(&self) -> f64 {
        self.time.as_secs_f64() / self.count as f64
    }
}

/// What this process is to do, if it is a peer.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Confines this thread, and those that it starts later, to one of the CPUs that the benchmark may use.
pub fn pin(index: usize) {
    let parent = role().and(rustix::process::getppid());
    let allowed = sched_getaffinity(Some(parent.unwrap_or_else(rustix::process::getpid))).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).nth(index);
    let mut set = CpuSet::new();
    set.set(cpu.expect("the benchmark needs two CPUs"));
    sched_setaffinity(None, &set).unwrap();
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

const ROLE: &str = "BENCH_ROLE";
const FIRST: u64 = 8;
const ROUND: Duration = Duration::from_millis(30);
