//! What readers, writers and queues take at a time.

use std::fs;
use std::task::{Context, Poll, Waker};

use futures_lite::future::block_on;
use futures_lite::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, FutureExt};
use ucp::{CompletionQueue, op};
use ucp_sim::Wiring;

use super::pair::Pair;
use crate::harness::case::{Build, Case, MIB, Transport};
use crate::harness::{Test, heap};

pub fn tests() -> Vec<Test> {
    vec![
        case!(one_read_takes_so_much).once(),
        case!(a_readers_buffer_grows_so_far).once(),
        case!(a_writer_takes_and_keeps_so_much).only(Transport::is_tcp),
        case!(a_queue_yields_so_many_results_between_turns).only(Transport::is_shm),
        each_worker!(a_queue_has_so_many_descriptors).once(),
    ]
}

/// N41.
fn one_read_takes_so_much(_: &Case) {
    let pair = with_backlog();
    let mut reader = pair.far.reader();
    for len in [MIB, MIB + 1] {
        assert_eq!(block_on(reader.read(&mut vec![0; len])).unwrap(), MIB);
    }
}

/// N43.
fn a_readers_buffer_grows_so_far(_: &Case) {
    let pair = with_backlog();
    let mut reader = pair.far.reader();
    for kib in [8, 16, 32, 64, 128, 256, 256] {
        assert_eq!(block_on(reader.fill_buf()).unwrap().len(), kib << 10);
        reader.consume(kib << 10);
    }
}

/// N41, N42. Nobody reads, but the peer's worker runs.
fn a_writer_takes_and_keeps_so_much(case: &Case) {
    let (pair, bytes) = (Pair::new(case), vec![0; MIB + 1]);
    let (mut writer, mut lens) = (pair.near.writer(), Vec::new());
    let mut write = || writer.write(&bytes).poll(&mut Context::from_waker(Waker::noop()));
    heap::within(12 * MIB, || {
        // A task may have to yield once. The refusal of a key shows that credit has had time to come.
        while let Some(Poll::Ready(len)) =
            (0..4).map(|_| write()).find(Poll::is_ready).or_else(|| {
                let stale = pair.workers[1].expose(vec![0], ucp::Access::Read).unwrap().key();
                (0..4).for_each(|_| drop(pair.finish(pair.near.get(&stale, 0, vec![0]))));
                Some(write())
            })
        {
            lens.push(len.unwrap());
        }
    });
    assert!(lens.iter().all(|len| *len <= MIB), "{lens:?}");
    assert_eq!(lens.last(), Some(&(8 << 10)));
    assert!(lens.iter().sum::<usize>() <= 8 * MIB + (8 << 10));
}

/// N44.
fn a_queue_yields_so_many_results_between_turns(case: &Case) {
    let pair = Pair::new(case);
    let mut queue = CompletionQueue::new(&pair.workers[0]).unwrap();
    (0..200).for_each(|token| queue.push(token, pair.near.ready()).unwrap());
    let mut turns = Vec::new();
    while !queue.is_empty() {
        let before = pair.workers[0].usage().unexpected_messages;
        pair.far.tag_send(1, "").detach();
        queue.test().unwrap().1.unwrap();
        turns.extend((pair.workers[0].usage().unexpected_messages > before).then_some(queue.len()));
    }
    let gaps: Vec<_> = turns.windows(2).map(|it| it[0] - it[1]).collect();
    assert!(gaps.len() >= 2 && gaps.iter().all(|gap| *gap == 64), "{gaps:?}");
}

/// N45.
fn a_queue_has_so_many_descriptors<M: Build>(case: &Case) {
    let (worker, count) = (case.worker::<M>(), || fs::read_dir("/proc/self/fd").unwrap().count());
    let before = count();
    let _queue = CompletionQueue::<op::Done, M>::new(&worker).unwrap();
    assert_eq!(count() - before, if M::HAS_THREAD { 1 } else { 2 });
}

fn with_backlog() -> Pair {
    let (pair, _) = Pair::simulated(Wiring::Frames, |it| it);
    pair.near.stream_send(vec![0; 4 * MIB]).detach();
    pair.settle();
    pair
}
