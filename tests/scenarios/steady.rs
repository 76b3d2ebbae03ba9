//! What a small message costs once things have warmed up.

use std::time::{Duration, Instant};

use ucp::{
    Access, Atomic, Batch, Buffer, Builder, Endpoint, GenericWorker, Local, Mode, Piece, Window,
};

use crate::harness::case::{ANY_PORT, Build, Case, Memory, Transport};
use crate::harness::host::Host;
use crate::harness::{Test, child, heap};
use crate::seccomp::Tally;

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(small_messages_make_no_allocation_at_either_end).each_memory(),
        each_worker!(sleeping_for_a_small_message_makes_no_allocation),
        each_worker!(small_messages_make_no_system_call).each_memory().only(Transport::is_shm),
        case!(posting_a_batch_allocates_nothing_per_piece),
    ]
}

/// P9.4.
fn small_messages_make_no_allocation_at_either_end<M: Build>(case: &Case) {
    // A waiter that never sleeps leaves that path to the next test. With io_uring it needs the progress
    // thread, and on a busy machine would spin for a time slice at each step.
    let spin = if case.transport().uses_epoll() { Duration::from_secs(1) } else { Duration::ZERO };
    let pair = Pair::<M>::new(case, case.builder().spin(spin));
    for len in [8, 1000] {
        for (name, step) in Pair::STEPS {
            assert_no_allocation(
                case,
                name,
                case.buffer(&pair.worker, len),
                case.buffer(&pair.worker, len),
                |a, b| step(&pair, a, b),
            );
        }
    }
}

/// P9.4.
fn sleeping_for_a_small_message_makes_no_allocation<M: Build>(case: &Case) {
    let worker = M::build(case.builder().spin(Duration::ZERO)).unwrap();
    let host = Host::start(case, 0);
    let endpoint = host.connect(&worker);
    assert_no_allocation(
        case,
        "a ping",
        case.buffer(&worker, 8),
        case.buffer(&worker, 8),
        |from, into| {
            let from = endpoint.tag_send(1, from).wait().unwrap();
            (from, endpoint.tag_recv_into(1, into).wait().unwrap().buffer)
        },
    );
}

/// P9.4.
fn small_messages_make_no_system_call<M: Build>(case: &Case) {
    // Sleeping and waking, which a progress thread would do, are system calls.
    let pair = Pair::<M>::new(case, case.builder().thread(false).spin(Duration::MAX));
    let tally = Tally::start();
    for (name, step) in Pair::STEPS {
        let run = |buffers| (0..5000).fold(buffers, |(from, into), _| step(&pair, from, into));
        let mut buffers = (case.buffer(&pair.worker, 8), case.buffer(&pair.worker, 8));
        // The first runs map memory, whose descriptor may not be taken until the kernel next ticks.
        for runs_left in (0..10).rev() {
            let start = Instant::now();
            tally.take();
            buffers = run(buffers);
            let mut calls = tally.take();
            // No kernel ticks more often than once a millisecond, and there are two drivers to poll.
            let allowed = 2 * (start.elapsed().as_millis() + 2);
            // Some machines have no clock that can be read without a call.
            calls.remove(&libc::SYS_clock_gettime);
            if name == "a get" && case.memory == Memory::Vec {
                // There is no other way into memory that the library did not allocate.
                calls.remove(&libc::SYS_process_vm_readv);
            }
            if calls.values().sum::<u128>() <= allowed {
                break;
            }
            assert!(runs_left > 0, "{name} made these calls, by number: {calls:?}");
        }
    }
    child::exit_unchecked();
}

/// B2.
fn posting_a_batch_allocates_nothing_per_piece(case: &Case) {
    let (worker, count) = (case.worker::<Local>(), case.scaled(100_000, 1000));
    // The peer is elsewhere, so that what serving the batch takes is not counted.
    let host = Host::start(case, 2 * count);
    let endpoint = host.connect(&worker);
    let batch: Batch = (0..count).map(|n| Piece::new(&host.key, 2 * n, 1)).collect();
    let mut buffer = case.buffer(&worker, count);
    for (round, puts) in [false, true, false, true].into_iter().enumerate() {
        let before = (heap::allocations(), heap::live_bytes());
        let request = if puts {
            endpoint.put_batch(&batch, buffer)
        } else {
            endpoint.get_batch(&batch, buffer)
        };
        let cost = (heap::allocations() - before.0, heap::live_bytes().saturating_sub(before.1));
        // The first rounds grow queues and caches.
        assert!(round < 2 || (cost.0 <= 16 && cost.1 < 4096), "it cost {cost:?}");
        buffer = request.wait().unwrap();
        endpoint.flush().wait().unwrap();
    }
}

/// Some run of steps must make no allocation, on any thread. The first few grow queues and caches.
fn assert_no_allocation(
    case: &Case,
    what: &str,
    from: Buffer,
    into: Buffer,
    step: impl Fn(Buffer, Buffer) -> (Buffer, Buffer),
) {
    let mut buffers = (from, into);
    let (mut counts, steps) = (Vec::new(), case.scaled(300, 40));
    for _ in 0..10 {
        let before = heap::allocations();
        buffers = (0..steps).fold(buffers, |(from, into), _| step(from, into));
        match heap::allocations() - before {
            0 => return,
            count => counts.push(count),
        }
    }
    panic!("each {steps} times {what} made this many allocations: {counts:?}");
}

/// Both ends of a connection are in this process, so that the costs of both are counted.
struct Pair<M: Mode> {
    near: Endpoint<M>,
    far: Endpoint<M>,
    window: Window<M>,
    worker: GenericWorker<M>,
}

type Step<M> = fn(&Pair<M>, Buffer, Buffer) -> (Buffer, Buffer);

impl<M: Build> Pair<M> {
    const STEPS: [(&str, Step<M>); 7] = [
        ("an expected message", |pair, from, into| {
            let receive = pair.far.tag_recv_into(1, into);
            (pair.near.tag_send(1, from).wait().unwrap(), receive.wait().unwrap().buffer)
        }),
        ("an unexpected message", |pair, from, into| {
            let from = pair.near.tag_send(1, from).wait().unwrap();
            pair.near.flush().wait().unwrap();
            (from, pair.worker.tag_recv_into(1, into).wait().unwrap().buffer)
        }),
        ("a stream send", |pair, from, into| {
            let from = pair.near.stream_send(from).wait().unwrap();
            (from, pair.far.stream_recv_exact(into).wait().unwrap().0)
        }),
        ("a put", |pair, from, into| {
            let from = pair.near.put(&pair.window.key(), 0, from).wait().unwrap();
            pair.near.flush().wait().unwrap();
            (from, into)
        }),
        ("a get", |pair, from, into| {
            (from, pair.near.get(&pair.window.key(), 0, into).wait().unwrap())
        }),
        ("an atomic that fetches", |pair, from, into| {
            pair.near.fetch_atomic(&pair.window.key(), 0, Atomic::Add(1_u64)).wait().unwrap();
            (from, into)
        }),
        ("an atomic behind a fence", |pair, from, into| {
            let first = pair.near.atomic(&pair.window.key(), 0, Atomic::Add(1_u32));
            pair.near.fence();
            pair.near.atomic(&pair.window.key(), 8, Atomic::Swap(1_u64)).wait().unwrap();
            first.wait().and_then(|()| pair.near.flush().wait()).unwrap();
            (from, into)
        }),
    ];

    fn new(case: &Case, builder: Builder) -> Self {
        let worker = M::build(builder).unwrap();
        let listener = worker.listen(ANY_PORT).unwrap();
        let connect = worker.connect(listener.local_addr());
        let (far, near) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
        let window = worker.expose(case.buffer(&worker, 1000), Access::ReadWrite).unwrap();
        Self { near, far, window, worker }
    }
}
