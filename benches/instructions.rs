//! Instructions for each operation on shared memory: `cargo bench --bench instructions [WORD...]`.
//!
//! Unlike times, they repeat on a noisy machine. It needs valgrind, under which it runs each job at two
//! lengths, so that starting up drops out. Both ends are in one thread, and both are counted.

#[path = "support/pair.rs"]
mod pair;
mod support;

use std::process::Command;
use std::{env, hint};

use futures_lite::future::block_on;
use pair::Pair;
use ucp::{Access, Atomic, Builder, CompletionQueue, Local, Mode, Shared};

type Job<M> = (&'static str, fn(&Pair<M>, u32));

fn jobs<M: Mode>() -> [Job<M>; 11] {
    [
        ("8 B tagged message", |pair, count| {
            repeat(count, vec![0; 8], |buffer| {
                pair.near.tag_send(1, &[0; 8]).wait().unwrap();
                pair.far.tag_recv_into(1, buffer).wait().unwrap().buffer
            });
        }),
        ("The same, awaited", |pair, count| {
            block_on(async {
                let mut buffer = vec![0; 8];
                for _ in 0..count {
                    pair.near.tag_send(1, &[0; 8]).await.unwrap();
                    buffer = pair.far.tag_recv_into(1, buffer).await.unwrap().buffer;
                }
            });
        }),
        ("The same, with its receive posted first", |pair, count| {
            repeat(count, vec![0; 8], |buffer| {
                let receive = pair.far.tag_recv_into(1, buffer);
                pair.near.tag_send(1, &[0; 8]).wait().unwrap();
                receive.wait().unwrap().buffer
            });
        }),
        ("The same, through a completion queue", |pair, count| {
            let mut queue = CompletionQueue::new(&pair.workers[1]).unwrap();
            repeat(count, vec![0; 8], |buffer| {
                queue.push(0, pair.far.tag_recv_into(1, buffer)).unwrap();
                pair.near.tag_send(1, &[0; 8]).wait().unwrap();
                queue.wait().unwrap().1.unwrap().buffer
            });
        }),
        ("The same, library-sized", |pair, count| {
            repeat(count, (), |()| {
                pair.near.tag_send(1, &[0; 8]).wait().unwrap();
                hint::black_box(&pair.far.tag_recv(1).wait().unwrap()[..]);
            });
        }),
        ("8 B active message", |pair, count| {
            repeat(count, vec![0; 8], |buffer| {
                pair.near.am_send(1, &[], &[0; 8]).wait().unwrap();
                pair.far.am_recv(1).wait().unwrap().recv_into(buffer).wait().unwrap().buffer
            });
        }),
        ("8 B on the stream", |pair, count| {
            repeat(count, vec![0; 8], |buffer| {
                pair.near.stream_send(&[0; 8]).wait().unwrap();
                pair.far.stream_recv_exact(buffer).wait().unwrap().0
            });
        }),
        ("Lent message, with its copy of 8,200 B", |pair, count| {
            let buffers = [(); 2].map(|()| pair.workers[0].alloc(8200).unwrap());
            repeat(count, buffers, |[source, destination]| {
                let send = pair.near.tag_send(1, source);
                let received = pair.finish(pair.far.tag_recv_into(1, destination)).unwrap();
                [pair.finish(send).unwrap(), received.buffer]
            });
        }),
        ("8 B put", |pair, count| {
            with_key(pair, |key| {
                repeat(count, (), |()| _ = pair.near.put(key, 0, &[0; 8]).wait().unwrap())
            });
        }),
        ("8 B get", |pair, count| {
            with_key(pair, |key| {
                repeat(count, vec![0; 8], |it| pair.near.get(key, 0, it).wait().unwrap())
            });
        }),
        ("Fetch-and-add", |pair, count| {
            let add = Atomic::Add(1_u64);
            with_key(pair, |key| {
                repeat(count, 0, |_| pair.near.fetch_atomic(key, 0, add).wait().unwrap())
            });
        }),
    ]
}

fn main() {
    if let Ok(run) = env::var(RUN) {
        let numbers: Vec<u32> = run.split(' ').map(|it| it.parse().unwrap()).collect();
        let (job, count) = (numbers[0] as usize, numbers[2]);
        return match numbers[1] {
            0 => jobs::<Local>()[job].1(&Pair::new("shm", Builder::build_local), count),
            _ => jobs::<Shared>()[job].1(&Pair::new("shm", Builder::build), count),
        };
    }
    support::print_heading(&["Operation", "`LocalWorker`", "`Worker`"]);
    for (job, (name, _)) in jobs::<Local>().into_iter().enumerate() {
        if support::is_wanted(&[name]) {
            let each =
                |mode| (count(job, mode, 2 * COUNT) - count(job, mode, COUNT)) / u64::from(COUNT);
            println!("| {name} | {} | {} |", each(0), each(1));
        }
    }
}

fn count(job: usize, mode: u32, iterations: u32) -> u64 {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    valgrind.arg(env::current_exe().unwrap()).env(RUN, format!("{job} {mode} {iterations}"));
    let log = String::from_utf8(valgrind.output().expect("valgrind is needed").stderr).unwrap();
    let total = log.lines().find_map(|line| line.split_once("Collected :"));
    total.unwrap_or_else(|| panic!("valgrind said: {log}")).1.trim().parse().unwrap()
}

#[inline(always)]
fn repeat<T>(count: u32, state: T, mut step: impl FnMut(T) -> T) {
    hint::black_box((0..count).fold(state, |state, _| step(state)));
}

fn with_key<M: Mode>(pair: &Pair<M>, job: impl FnOnce(&ucp::Key)) {
    let memory = pair.workers[1].alloc(8).unwrap();
    let window = pair.workers[1].expose(memory, Access::ReadWrite).unwrap();
    pair.finish(pair.near.get(&window.key(), 0, vec![0; 8])).unwrap();
    job(&window.key());
}

const RUN: &str = "BENCH_RUN";
const COUNT: u32 = 10_000;
