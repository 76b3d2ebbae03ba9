//! How many gets, refusals, keys and grants an endpoint keeps track of.

use ucp::{Access, Batch, Key, Piece};

use super::pair::Pair;
use crate::harness::case::{Case, MIB, Transport};
use crate::harness::{Test, heap};
use crate::victim::Victim;
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    vec![
        case!(so_many_gets_and_ranges_are_asked_for_at_once).only(Transport::is_tcp),
        case!(so_many_refusals_are_kept_apart).only(Transport::is_tcp),
        case!(so_many_keys_are_resolved_and_granted).only(Transport::is_shm),
        case!(a_lease_of_so_many_ranges_is_reached_directly).only(Transport::is_shm),
    ]
}

/// N19.
fn so_many_gets_and_ranges_are_asked_for_at_once(case: &Case) {
    let victim = Victim::new(case.builder());
    let key = victim.window.key();
    // A second flush is answered only after all that could go before the first.
    let asked = |lane: &mut Wire| -> Vec<Frame> {
        let until_flushed = |_| {
            lane.send(&FLUSH.with(&[]));
            lane.by_ref().take_while(|frame| frame.number != FLUSHED.number).collect::<Vec<_>>()
        };
        let is_question = |frame: &Frame| [GET.number, GET_LIST.number].contains(&frame.number);
        (0..2).flat_map(until_flushed).filter(is_question).collect()
    };
    let mut peer = victim.admit();
    let _gets: Vec<_> = (0..1025).map(|_| peer.endpoint.get(&key, 0, vec![0])).collect();
    assert_eq!(asked(&mut peer.lane).len(), 1024);
    peer.lane.send(&GET_DATA.carrying(&[0, 0], &[1]));
    assert_eq!(asked(&mut peer.lane).len(), 1);

    let mut peer = victim.admit();
    let batch: Batch = (0..4097).map(|at| Piece::new(&key, 2 * at, 1)).collect();
    let _get = peer.endpoint.get_batch(&batch, vec![0; 4097]);
    let lists = asked(&mut peer.lane);
    assert_eq!(lists.iter().map(|list| list.payload.len() / 16).sum::<usize>(), 4096);
}

/// N20. The puts are in every other epoch.
fn so_many_refusals_are_kept_apart(case: &Case) {
    let victim = Victim::new(case.builder());
    for (count, last) in [(256, [510, 510]), (257, [510, 512]), (100_000, [510, 199_998])] {
        let mut peer = victim.admit();
        let puts: Vec<_> = (0..count).flat_map(|at| PUT.with(&[7, 7, 0, 0, 2 * at])).collect();
        heap::within(MIB, || {
            assert!(peer.lane.send(&puts) && peer.lane.send(&FLUSH.with(&[])));
            for at in 0..255 {
                assert_eq!(peer.lane.expect(FLUSHED).words[2..], [2 * at; 2]);
            }
            assert_eq!(peer.lane.expect(FLUSHED).words, [count, 1, last[0], last[1]]);
        });
    }
}

/// N21, N22.
fn so_many_keys_are_resolved_and_granted(case: &Case) {
    let pair = Pair::new(case);
    let expose =
        |_| pair.workers[1].expose(pair.workers[1].alloc(1).unwrap(), Access::Read).unwrap();
    let windows: Vec<_> = (0..=4096).map(expose).collect();
    let is_direct = |at: usize| is_direct(&pair, &windows[at].key());
    heap::within(8 * MIB, || {
        assert!(!(0..4096).any(is_direct), "a key was known before its first use");
        assert!((0..4096).all(is_direct));
        assert!(!is_direct(4096) && !is_direct(4096), "there was a grant too many");
        assert!(!is_direct(0) && is_direct(0), "the keys were not forgotten");
    });
}

/// N21.
fn a_lease_of_so_many_ranges_is_reached_directly(case: &Case) {
    for (ranges, fits) in [((1 << 18) - 4, true), ((1 << 18) - 3, false)] {
        let pair = Pair::new(case);
        let window =
            pair.workers[1].expose(pair.workers[1].alloc(MIB).unwrap(), Access::Read).unwrap();
        let lease = window.lease((0..ranges).map(|at| 2 * at..2 * at + 1), Access::Read).unwrap();
        heap::within(32 * MIB, || assert!(!is_direct(&pair, &lease.key())));
        assert_eq!(is_direct(&pair, &lease.key()), fits);
    }
}

/// Gets a byte, and returns whether that needed nothing of the target.
fn is_direct(pair: &Pair, key: &Key) -> bool {
    let get = pair.near.get(key, 0, vec![1]);
    let is_direct = get.is_finished();
    assert_eq!(pair.finish(get).unwrap(), [0]);
    is_direct
}
