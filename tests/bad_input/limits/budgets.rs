//! How much a worker keeps for a peer that it does not listen to.

use ucp::{Builder, Local, Request, op};
use ucp_sim::Wiring;

use super::pair::Pair;
use crate::harness::case::{Case, MIB};
use crate::harness::{Test, heap};

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_flush_brings_in_a_message_only_if_it_fits),
        case!(each_class_fills_its_share_and_no_more),
        case!(so_many_messages_are_announced),
        case!(an_endpoint_is_ready_until_so_much_is_in_flight),
    ];
    tests.map(Test::once).into()
}

/// N1. A message costs 256 bytes besides its own.
fn a_flush_brings_in_a_message_only_if_it_fits(_: &Case) {
    for fits in [true, false] {
        let (pair, _) = Pair::simulated(Wiring::Frames, modest);
        let free = BUDGET + (384 << 10) - pair.workers[1].usage().budget_used;
        let len = free - 256 + usize::from(!fits);
        let (send, flush) = (pair.near.tag_send(1, &BYTES[..len]), pair.near.flush());
        heap::within(MIB, || pair.settle());
        assert_eq!([send.is_finished(), flush.is_finished()], [fits; 2]);
        assert_eq!(pair.finish(pair.far.tag_recv(1)).unwrap().len(), len);
        pair.finish(flush).unwrap();
    }
}

/// N2, N3, N5. Credit comes in steps of 32 KiB.
fn each_class_fills_its_share_and_no_more(_: &Case) {
    type Send = fn(&Pair) -> Request<op::Transfer<&'static [u8]>, Local>;
    let check = |settings, share: usize, cost: usize, send: Send| {
        let (pair, _) = Pair::simulated(Wiring::Frames, settings);
        let sends: Vec<_> = (0..share / cost + 100).map(|_| send(&pair)).collect();
        heap::within(share + MIB, || pair.settle());
        let kept = cost * sends.iter().filter(|send| send.is_finished()).count();
        assert!((share - (32 << 10) - cost..=share).contains(&kept), "{kept} of {share} bytes");
    };
    let half = BUDGET / 2 + (128 << 10);
    check(modest as fn(_) -> _, half, 2048 + 256, |it| it.near.tag_send(1, &BYTES[..2048]));
    check(modest, half, 2048 + 256, |it| it.near.am_send(1, b"", &BYTES[..2040]));
    check(|it| it, 8 * MIB, 2048, |it| it.near.stream_send(&BYTES[..2048]));
}

/// N6.
fn so_many_messages_are_announced(_: &Case) {
    let (pair, _) = Pair::simulated(Wiring::Frames, |it| it.max_announced(10_000));
    let sends: Vec<_> = (0..=10_064).map(|tag| pair.near.tag_send(tag, &BYTES[..MIB])).collect();
    // That is for both workers, while their tables double.
    heap::within(1000 * sends.len(), || pair.settle());
    assert_eq!(pair.workers[1].usage().unexpected_messages, 10_064);
    pair.finish(pair.far.tag_recv(0)).unwrap();
    pair.finish(pair.far.tag_recv(10_064)).unwrap();
}

/// N24. A request counts for 256 bytes besides its own.
fn an_endpoint_is_ready_until_so_much_is_in_flight(_: &Case) {
    for (len, is_ready) in [(8 * MIB - 257, true), (8 * MIB - 256, false)] {
        let (pair, _) = Pair::simulated(Wiring::Frames, |it| it);
        let (_send, ready) = (pair.near.tag_send(1, &BYTES[..len]), pair.near.ready());
        assert_eq!(ready.is_finished(), is_ready);
    }
}

fn modest(builder: Builder) -> Builder {
    builder.memory_budget(BUDGET)
}

const BUDGET: usize = 4 * MIB;
static BYTES: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| vec![0; 8 * MIB]);
