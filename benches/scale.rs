//! What a crowd costs: `cargo bench --bench scale [WORD...]`.
//!
//! Each row times 8-byte messages between two processes that have the default `Worker` and block in
//! `wait`, first alone and then in the crowd. A figure is the median of interleaved rounds.

#[path = "support/peer.rs"]
mod peer;
mod support;

use std::time::Instant;
use std::{fs, thread};

use peer::{Peer, Rounds};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::{Builder, Endpoint, Listener, Worker};

/// Gives its figure for a transport, alone or in the crowd.
type Row = fn(&'static str, bool) -> f64;

const ROWS: &[(&str, Row)] = &[
    ("Round trip among 1,000 idle endpoints, µs", |transport, crowded| {
        pinned(move || {
            let mut link = Link::new(transport, "pinned");
            let _idle = link.more(if crowded { IDLE } else { 0 });
            link.time(ping_pong) * 1e6
        })
    }),
    ("Round trip behind a message of 1 GiB, µs", |transport, crowded| {
        pinned(move || {
            let mut link = Link::new(transport, if crowded { "pinned bulk" } else { "pinned" });
            if !crowded {
                return link.time(ping_pong) * 1e6;
            }
            let bulk = link.endpoint.tag_send(BULK, vec![1; GIB]);
            ping_pong(&link.endpoint, 1);
            let (start, mut trips) = (Instant::now(), 0);
            while !bulk.is_finished() {
                ping_pong(&link.endpoint, 1);
                trips += 1;
            }
            start.elapsed().as_secs_f64() * 1e6 / f64::from(trips)
        })
    }),
    ("Two threads that send on one worker, M/s in all", |transport, crowded| {
        let threads = 1 + u64::from(crowded);
        1e-6 / Link::new(transport, "free").time(|endpoint, count| {
            thread::scope(|scope| {
                (0..threads).for_each(|_| _ = scope.spawn(|| flow(endpoint, count / threads)))
            });
        })
    }),
    ("Eight processes, M/s in all", |transport, crowded| 1e-6 * pairs(transport, crowded, "flow")),
    ("Eight processes, thousand round trips a second in all", |transport, crowded| {
        1e-3 * pairs(transport, crowded, "ping-pong")
    }),
    ("Resident memory with 1,000 endpoints that have sent a message, MiB", |transport, crowded| {
        let mut client =
            Peer::start(&format!("{transport} memory {}", usize::from(crowded) * IDLE));
        client.line().parse().unwrap()
    }),
];

fn main() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    if let Some(role) = peer::role() {
        let words: Vec<_> = role.leak().split(' ').collect();
        return play(words[0], &words[1..]);
    }
    support::print_heading(&["Case", "Transport", "Alone", "In the crowd"]);
    for (transport, (name, row)) in
        ["shm", "tcp"].into_iter().flat_map(|it| ROWS.iter().map(move |row| (it, row)))
    {
        if support::is_wanted(&[transport, name]) {
            let rounds = (0..ROUNDS).map(|_| (row(transport, false), row(transport, true)));
            let (alone, crowded) = rounds.unzip();
            let (alone, crowded) = (peer::median(alone), peer::median(crowded));
            println!("| {name} | {transport} | {alone:.2} | {crowded:.2} |");
        }
    }
}

fn play(transport: &'static str, role: &[&str]) {
    match *role {
        ["memory", count] => {
            let mut link = Link::new(transport, "free");
            let endpoints = link.more(count.parse().unwrap());
            endpoints.iter().for_each(|it| _ = it.tag_send(IGNORED, MESSAGE).wait().unwrap());
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
            let figure = resident.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.;
            drop((endpoints, link));
            println!("{figure}");
        }
        [job @ ("flow" | "ping-pong")] => {
            let link = Link::new(transport, "free");
            let (start, mut count) = (Instant::now(), 0);
            while start.elapsed().as_secs_f64() < SHARED_SECONDS {
                count += if job == "flow" {
                    flow(&link.endpoint, 10_000);
                    10_000
                } else {
                    ping_pong(&link.endpoint, 100);
                    100
                };
            }
            let rate = f64::from(count) / start.elapsed().as_secs_f64();
            drop(link);
            println!("{rate}");
        }
        _ => {
            if role[0] == "pinned" {
                peer::pin(0);
            }
            let worker = Builder::new().transports([transport]).build().unwrap();
            serve(
                &worker,
                &worker.listen("127.0.0.1:0").unwrap(),
                if role.len() > 1 { GIB } else { 0 },
            );
        }
    }
}

/// Answers each message whose tag asks for that, until the client has gone.
fn serve(worker: &Worker, listener: &Listener, bulk: usize) {
    println!("{}", listener.local_addr());
    let endpoint = listener.accept().wait().unwrap();
    let (mut buffer, mut kept) = (MESSAGE.to_vec(), Vec::new());
    let _bulk = worker.tag_recv_into(BULK, vec![1; bulk]);
    while let Ok(received) = endpoint.tag_recv_into(ucp::TagPattern::masked(0, BULK), buffer).wait()
    {
        match received.tag {
            PING => _ = endpoint.tag_send(PING, MESSAGE).wait().unwrap(),
            ACCEPT => kept.push(listener.accept().wait().unwrap()),
            _ => {}
        }
        buffer = received.buffer;
    }
}

struct Link {
    endpoint: Endpoint,
    worker: Worker,
    server: Peer,
}

impl Link {
    fn new(transport: &str, placement: &str) -> Self {
        let mut server = Peer::start(&format!("{transport} {placement}"));
        let worker = Builder::new().transports([transport]).build().unwrap();
        Self { endpoint: worker.connect(server.address()).wait().unwrap(), worker, server }
    }

    fn more(&mut self, count: usize) -> Vec<Endpoint> {
        let connect = |_| {
            self.endpoint.tag_send(ACCEPT, b"").detach();
            self.worker.connect(self.endpoint.peer_addr().unwrap()).wait().unwrap()
        };
        (0..count).map(connect).collect()
    }

    fn time(&mut self, round: impl Fn(&Endpoint, u64)) -> f64 {
        let mut rounds = Rounds::default();
        while let Some(count) = rounds.next(&mut self.server) {
            round(&self.endpoint, count);
        }
        rounds.seconds_each()
    }
}

fn ping_pong(endpoint: &Endpoint, count: u64) {
    let mut buffer = MESSAGE.to_vec();
    for _ in 0..count {
        endpoint.tag_send(PING, MESSAGE).wait().unwrap();
        buffer = endpoint.tag_recv_into(PING, buffer).wait().unwrap().buffer;
    }
}

fn flow(endpoint: &Endpoint, count: u64) {
    (0..count).for_each(|_| _ = endpoint.tag_send(IGNORED, MESSAGE).wait().unwrap());
    ping_pong(endpoint, 1);
}

/// The sum of the rates of one pair of processes, or of four.
fn pairs(transport: &str, crowded: bool, job: &str) -> f64 {
    let start = |_| Peer::start(&format!("{transport} {job}"));
    let mut clients: Vec<_> = (0..if crowded { 4 } else { 1 }).map(start).collect();
    clients.iter_mut().map(|client| client.line().parse::<f64>().unwrap()).sum()
}

fn pinned(client: impl FnOnce() -> f64 + Send + 'static) -> f64 {
    let run = || {
        peer::pin(1);
        client()
    };
    thread::spawn(run).join().unwrap()
}

const MESSAGE: &[u8; 8] = b"8 bytes.";
const IGNORED: u64 = 0;
const PING: u64 = 1;
const ACCEPT: u64 = 2;
const BULK: u64 = 4;
const GIB: usize = 1 << 30;
const IDLE: usize = 1000;
const ROUNDS: usize = 3;
const SHARED_SECONDS: f64 = 0.3;
