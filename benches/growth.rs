//! How time grows with the work: `cargo bench --bench growth [WORD...]`.
//!
//! Each job is done at its usual size and at ten and a hundred times that, on two workers of one thread.
//! The figure is CPU time for each unit, at its best of three, so a flat row is a linear job.

#[path = "support/pair.rs"]
mod pair;
mod support;

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use pair::Pair;
use rustix::time::{ClockId, clock_gettime};
use ucp::op::Operation;
use ucp::{Access, Atomic, Builder, Endpoint, Local, Request, TagPattern};

type Job = fn(&Pair, usize);

const JOBS: &[(&str, usize, Job)] = &[
    ("endpoints", 10, |pair, count| {
        let address = pair.workers[1].address().unwrap();
        let connects: Vec<_> = (0..count).map(|_| pair.workers[0].connect(&address)).collect();
        let endpoints: Vec<_> = connects.into_iter().map(|it| pair.finish(it).unwrap()).collect();
        pair.all(endpoints.iter().map(|it| it.tag_send(1, "hello")));
        pair.all(endpoints.iter().map(|_| pair.workers[1].tag_recv(1)));
        pair.all(endpoints.iter().map(Endpoint::close));
    }),
    ("posted receives", 1000, |pair, count| {
        let receives: Vec<_> = tags(count).map(|tag| pair.far.tag_recv(tag)).collect();
        pair.all(tags(count).rev().map(|tag| pair.near.tag_send(tag, "hello")));
        pair.all(receives);
    }),
    ("unexpected messages", 1000, |pair, count| {
        pair.all(tags(count).map(|tag| pair.near.tag_send(tag, "hello")));
        pair.all([pair.near.flush()]);
        pair.all(tags(count).rev().map(|tag| pair.far.tag_recv(TagPattern::masked(tag, 0xf_ffff))));
    }),
    ("synchronous sends", 1000, |pair, count| {
        let sends: Vec<_> = tags(count).map(|tag| pair.near.tag_send_sync(tag, "hello")).collect();
        pair.all(tags(count).rev().map(|tag| pair.far.tag_recv(tag)));
        pair.all(sends);
    }),
    ("announced messages", 100, |pair, count| {
        static LONG: [u8; 70_000] = [0; 70_000];
        let sends: Vec<_> = tags(count).map(|tag| pair.near.tag_send(tag, &LONG)).collect();
        tags(count).rev().for_each(|tag| pair.all([pair.far.tag_recv(tag)]));
        pair.all(sends);
    }),
    ("messages given back", 1000, |pair, count| {
        let mut receives: Vec<_> = tags(count).map(|_| pair.far.tag_recv(1)).collect();
        pair.all(tags(count).map(|_| pair.near.tag_send(1, "hello")));
        pair.all([pair.near.flush()]);
        fastrand::Rng::with_seed(0).shuffle(&mut receives);
        for receive in receives {
            drop(receive);
            assert!(pair.far.try_tag_probe(1).is_some());
        }
        pair.all(tags(count).map(|_| pair.far.tag_recv(1)));
    }),
    ("active messages", 1000, |pair, count| {
        pair.all(tags(count).map(|id| pair.near.am_send(id, b"header", "hello")));
        pair.all(tags(count).rev().map(|id| pair.far.am_recv(id)));
    }),
    ("stream sends and receives", 1000, |pair, count| {
        let sends: Vec<_> = tags(count).map(|_| pair.near.stream_send(&[0; 100])).collect();
        pair.all(tags(count).map(|_| pair.far.stream_recv_exact(vec![0; 100])));
        pair.all(sends);
    }),
    ("gets, puts and atomics", 1000, |pair, count| {
        let window = pair.workers[1].expose(vec![0; 16], Access::ReadWrite).unwrap();
        pair.all(tags(count).map(|_| pair.near.get(&window.key(), 0, vec![0; 8])));
        pair.all(tags(count).map(|_| pair.near.put(&window.key(), 0, &[0; 8])));
        pair.all(tags(count).map(|_| pair.near.fetch_atomic(&window.key(), 8, Atomic::Add(1_u32))));
    }),
    ("flushes and fences", 1000, |pair, count| {
        let window = pair.workers[1].expose(vec![0; 8], Access::ReadWrite).unwrap();
        pair.all(tags(count).map(|_| {
            pair.near.put(&window.key(), 0, &[0; 8]).detach();
            pair.near.fence();
            pair.near.flush()
        }));
    }),
    ("aborts and deadlines", 1000, |pair, count| {
        let window = pair.workers[1].expose(vec![0; 8], Access::Read).unwrap();
        let later = Duration::from_secs(100);
        let post = |tag| {
            let get = pair.near.get(&window.key(), 0, vec![0; 8]).timeout(later);
            (get, pair.near.tag_send_sync(tag, "hello"), pair.near.tag_recv(tag).timeout(later))
        };
        let mut requests: Vec<_> = tags(count).map(post).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut requests);
        drop(requests);
        pair.all([pair.near.flush()]);
    }),
    ("windows", 100, |pair, count| {
        let expose = |_| pair.workers[1].expose(pair.workers[1].alloc(64).unwrap(), Access::Read);
        let windows: Vec<_> = tags(count).map(|tag| expose(tag).unwrap()).collect();
        pair.all(windows.iter().map(|window| pair.near.get(&window.key(), 0, vec![0; 8])));
        pair.all(windows.into_iter().map(|window| window.revoke()));
    }),
    ("leases", 100, |pair, count| {
        let window = pair.workers[1].expose(pair.workers[1].alloc(count).unwrap(), Access::Read);
        let lease = |at| window.as_ref().unwrap().lease(Some(at..at + 1), Access::Read).unwrap();
        let leases: Vec<_> = (0..count).map(lease).collect();
        pair.all(leases.iter().map(|lease| pair.near.get(&lease.key(), 0, vec![0])));
        pair.all(leases.iter().map(|lease| lease.revoke()));
    }),
    ("MiB of one message", 4, |pair, count| {
        // Only the first run touches their pages.
        static SOURCE: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 400 << 20]);
        thread_local!(static ROOM: Cell<Vec<u8>> = Cell::new(SOURCE.clone()));
        let send = pair.near.tag_send(1, &SOURCE[..count << 20]);
        ROOM.set(pair.finish(pair.far.tag_recv_into(1, ROOM.take())).unwrap().buffer);
        pair.all([send]);
    }),
];

fn main() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    support::print_heading(&["Job", "Usual size", "Transport", "µs each", "At 10x", "At 100x"]);
    for (name, usual, job) in JOBS.iter().filter(|(name, ..)| support::is_wanted(&[name])) {
        for transport in ["shm", "tcp"] {
            let each = |size: usize| {
                let best = (0..3)
                    .map(|_| time(&Pair::new(transport, Builder::build_local), *job, size))
                    .min()
                    .unwrap();
                best.as_secs_f64() * 1e6 / size as f64
            };
            let [first, second, third] = [1, 10, 100].map(|times| each(times * usual));
            println!("| {name} | {usual} | {transport} | {first:.2} | {second:.2} | {third:.2} |");
        }
    }
}

fn time(pair: &Pair, job: Job, size: usize) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let start = now();
    job(pair, size);
    now() - start
}

fn tags(count: usize) -> std::ops::Range<u64> {
    0..count as u64
}

impl Pair {
    /// Posts all the requests, and then waits for each to succeed.
    fn all<O: Operation<Output<Local> = Result<T, E>>, T, E: std::fmt::Debug>(
        &self,
        requests: impl IntoIterator<Item = Request<O, Local>>,
    ) {
        let requests: Vec<_> = requests.into_iter().collect();
        requests.into_iter().for_each(|request| drop(self.finish(request).unwrap()));
    }
}
