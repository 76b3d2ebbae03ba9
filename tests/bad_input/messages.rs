//! Bad frames of messages: heads, synchronous sends, loans and fetches.

use ucp::{ErrorKind, Outcome};

use crate::direct;
use crate::frames::{LEN, SENT, TAG, assert_each_costs};
use crate::harness::case::{Case, Transport};
use crate::harness::{Test, fails_as};
use crate::victim::Victim;
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_bad_active_message_costs_its_endpoint),
        case!(a_message_out_of_turn_or_a_misfit_costs_its_endpoint),
        case!(a_loan_that_cannot_be_read_is_fetched_in_frames),
        case!(a_loan_must_fit_what_is_left_of_its_message),
        case!(a_fetch_from_any_offset_gets_the_rest),
        case!(an_absurd_announcement_fails_only_its_receive),
        case!(an_absurd_active_message_fails_only_its_receive),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.3, M1.
fn a_bad_active_message_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder().memory_budget(0));
    let announced = |head: Vec<u8>, len| [head, announce_active(0, 9, len)].concat();
    let piece = |offset, len| HEAD.carrying(&[offset, 16, 0], &vec![0; len]);
    let many = |lens: &[u64], count| {
        (0..count).flat_map(|seq| [head(lens), announce_active(seq, 9, 0)].concat()).collect()
    };
    let table = [
        ("too long a header", ACTIVE.carrying(&[9, 8193, 0], &[0; 8193])),
        ("an endless header", ACTIVE.with(&[9, u64::MAX, 1])),
        ("too many parts", active(9, &[0; 4097], 0)),
        ("parts whose lengths take endless room", ACTIVE.with(&[9, 0, 1 << 61])),
        ("less than its head", ACTIVE.carrying(&[9, 4, 1], &[0; 11])),
        ("parts longer than the message", active(9, &[4, 5], 8)),
        ("parts shorter than the message", active(9, &[4, 3], 8)),
        ("bytes and no parts", active(9, &[], 8)),
        ("parts whose lengths wrap round", active(9, &[u64::MAX, 9], 8)),
        ("an active message over the limit", active(9, &[64 << 10], 64 << 10)),
        ("active bytes over the credit", active(9, &[60_000], 60_000).repeat(8)),
        ("empty active messages over the credit", active(9, &[], 0).repeat(2000)),
        ("announced active messages over the credit", many(&[0], 2000)),
        ("heads over the credit", many(&[0; 4096], 20)),
        ("a head with too long a header", HEAD.with(&[0, 8193, 0])),
        ("a head with too many parts", HEAD.with(&[0, 0, 4097])),
        ("a head of endless size", HEAD.with(&[0, u64::MAX, u64::MAX])),
        ("a piece of a head that has not begun", piece(8, 8)),
        ("a piece of a head after a gap", [piece(0, 4), piece(8, 8)].concat()),
        ("a piece of a head far away", [piece(0, 4), piece(u64::MAX, 8)].concat()),
        ("a piece of a head twice", [piece(0, 4), piece(4, 4).repeat(2)].concat()),
        ("a piece longer than its head", piece(0, 17)),
        ("a head that grows", [piece(0, 16), HEAD.carrying(&[16, 24, 0], &[0; 8])].concat()),
        ("an announcement with no head", announce_active(0, 9, 0)),
        ("an announcement with a part of its head", announced(piece(0, 8), 0)),
        (
            "a head that is used twice",
            [announced(head(&[8]), 8), announce_active(1, 9, 8)].concat(),
        ),
        ("a head that does not add up", announced(head(&[4, 5]), 8)),
        ("a head whose lengths wrap round", announced(head(&[u64::MAX, 9]), 8)),
    ];
    assert_each_costs(&victim, table);
}

/// P8.3.
fn a_message_out_of_turn_or_a_misfit_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder().memory_budget(0).max_announced(0));
    let (len, sync) = (LEN as u64, |seq| SYNC.with(&[seq, 9]));
    let lent =
        |lent, place| [announce(0, TAG, len), LENT.with(&[0, 1, lent, place, 8, 1])].concat();
    let table = [
        ("a synchronous message ahead of its turn", sync(1)),
        ("one with the last number", sync(u64::MAX)),
        ("one that is sent twice", sync(0).repeat(2)),
        ("one with an announcement's number", [announce(0, 9, 1), sync(0)].concat()),
        ("an announcement with its number", [sync(0), announce(0, 9, 1)].concat()),
        ("one that a receive wants, out of turn", SYNC.with(&[1, TAG])),
        ("one over the limit", SYNC.carrying(&[0, 9], &[0; (64 << 10) + 1])),
        ("more of them than the credit", (0..2000).flat_map(sync).collect()),
        ("an unknown kind of announcement", ANNOUNCE.with(&[0, 9, 1, 0, 0, 0, 3])),
        ("an unknown verdict", DONE.with(&[0, 4])),
        ("a fetch from beyond the end", FETCH.with(&[0, 1, SENT as u64 + 1, 0])),
        ("a fetch from far away", FETCH.with(&[0, 1, u64::MAX, 1])),
        ("a loan of nothing", lent(0, 1)),
        ("a loan that is not worth its answer", lent(len, 1)),
        ("a loan longer than its message", lent(LOAN as u64, 1)),
        ("an endless loan", lent(u64::MAX, 1)),
        ("a loan with no ticket", lent(len, 0)),
    ];
    assert_each_costs(&victim, table);
}

/// P5.1.
fn a_loan_that_cannot_be_read_is_fetched_in_frames(case: &Case) {
    let victim = Victim::new(case.builder());
    let mut peer = victim.admit();
    let receive = peer.endpoint.tag_recv(TAG);
    peer.lane.send(&announce(0, TAG, LOAN as u64));
    let attempt = peer.lane.expect(FETCH).words[1];
    peer.lane.send(&LENT.with(&[0, attempt, LOAN as u64, 1, 8, 1]));
    let attempt = peer.lane.expect(FETCH).words[1];
    peer.lane.send(&DATA.carrying(&[0, attempt, 0], &[7; LOAN]));
    assert_eq!(receive.wait().unwrap()[..], [7; LOAN]);
}

/// P8.3, L1.
fn a_loan_must_fit_what_is_left_of_its_message(case: &Case) {
    let victim = Victim::new(direct::builder(case));
    let (loan, whole) = (LOAN as u64, [&[7; 2][..], &[1; LOAN], &[2; LOAN]].concat());
    for (last, expected) in [(loan, Ok(whole)), (loan + 1, Err(ErrorKind::Protocol))] {
        let mut peer = victim.admit();
        let receive = peer.endpoint.tag_recv_into(TAG, vec![0; 2 + 2 * LOAN]);
        peer.lane.send(&announce(0, TAG, 2 + 2 * loan));
        assert_eq!(peer.lane.expect(FETCH).words, [0, 1, 0, 1]);
        peer.lane.send(
            &[DATA.carrying(&[0, 1, 0], &[7; 2]), LENT.with(&[0, 1, loan, 1, 8, 1])].concat(),
        );
        assert_eq!(peer.lane.expect(FETCH).words, [0, 1, 2 + loan, 1]);
        peer.lane.send(&LENT.with(&[0, 1, last, 1, 8, 2]));
        assert_eq!(receive.wait().map(|it| it.buffer).map_err(|it| it.kind()), expected);
    }
}

/// P8.3, L1. An honest peer asks only from the start, or from the end of a loan.
fn a_fetch_from_any_offset_gets_the_rest(case: &Case) {
    let victim = Victim::new(direct::builder(case));
    let mut peer = victim.admit();
    let lists =
        [vec![vec![1; SENT]], vec![vec![], vec![1; 9], vec![], vec![2; SENT], vec![]], vec![]];
    for (seq, list) in (0..).zip(lists) {
        let (bytes, send) = (list.concat(), peer.endpoint.tag_send_sync(TAG, list));
        peer.lane.expect(if bytes.is_empty() { SYNC } else { ANNOUNCE });
        let offsets = [bytes.len(), 0, 1, 9, 10].map(|from| from.min(bytes.len()));
        for (attempt, from) in (1..).zip(offsets) {
            peer.lane.send(&FETCH.with(&[seq, attempt, from as u64, 1]));
            let mut rest = peer.lane.expect(DATA).payload;
            while from + rest.len() < bytes.len() {
                rest.extend(peer.lane.expect(DATA).payload);
            }
            assert!(rest == bytes[from..], "from {from} of list {seq}");
        }
        peer.lane.send(&DONE.with(&[seq, 0]));
        send.wait().unwrap();
    }
}

/// T3, T6, P8.1.
fn an_absurd_announcement_fails_only_its_receive(case: &Case) {
    let limits = [(4 << 30, ErrorKind::TooLarge), (usize::MAX, ErrorKind::OutOfResources)];
    for (max_message, kind) in limits {
        let victim =
            Victim::new(case.builder().max_message(max_message).memory_budget(max_message));
        for len in [1 << 50, u64::MAX / 2, u64::MAX] {
            let mut peer = victim.admit();
            let frames = [announce(0, TAG, len), announce(1, TAG, len), HASTEN.with(&[2])];
            peer.lane.send(&[&frames.concat()[..], &FLUSH.with(&[])].concat());
            peer.lane.expect(FLUSHED);
            let receive = peer.endpoint.tag_recv_into(TAG, vec![0; 8]);
            let outcome = fails_as(receive.wait(), ErrorKind::Truncated).outcome();
            assert!(matches!(outcome, Outcome::Consumed(it) if it.len as u64 == len));
            fails_as(peer.endpoint.tag_recv(TAG).wait(), kind);
            assert!(!peer.endpoint.is_closed());
        }
        victim.assert_unharmed();
    }
}

/// M4, P8.1. The parts' lengths add up, but not once they are aligned.
fn an_absurd_active_message_fails_only_its_receive(case: &Case) {
    let limits = [(4 << 30, ErrorKind::TooLarge), (usize::MAX, ErrorKind::OutOfResources)];
    for (max_message, kind) in limits {
        let victim =
            Victim::new(case.builder().max_message(max_message).memory_budget(max_message));
        for lens in [&[1 << 50][..], &[u64::MAX], &[1, u64::MAX - 64, 1], &[u64::MAX / 4096; 4096]]
        {
            let (mut peer, len) = (victim.admit(), lens.iter().sum());
            for seq in 0..3 {
                peer.lane.send(&[head(lens), announce_active(seq, TAG, len)].concat());
            }
            peer.lane.send(&[HASTEN.with(&[3]), FLUSH.with(&[])].concat());
            peer.lane.expect(FLUSHED);
            let [short, sized, rejected] =
                [(); 3].map(|()| peer.endpoint.am_recv(TAG).wait().unwrap());
            assert!(short.part_lens().map(|len| len as u64).eq(lens.iter().copied()));
            fails_as(short.recv_into(vec![0; 8]).wait(), ErrorKind::Truncated);
            fails_as(sized.recv().wait(), kind);
            rejected.reject();
            assert_eq!([(); 3].map(|()| peer.lane.expect(DONE).words), [[0, 0], [1, 1], [2, 2]]);
        }
        victim.assert_unharmed();
    }
}

/// The shortest that may follow a fetch.
const LOAN: usize = (32 << 10) + 1;
