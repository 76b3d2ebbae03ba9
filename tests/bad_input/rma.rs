//! Bad frames of puts, gets, batches and atomics, and replies that do not fit them.

use ucp::Access;

use crate::frames::{LEN, assert_each_costs};
use crate::harness::case::{Case, Transport};
use crate::harness::{Test, pattern};
use crate::victim::{Faulty, Victim};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_bad_question_or_a_reply_of_the_wrong_kind_costs_its_endpoint),
        case!(access_outside_a_window_is_refused_and_touches_nothing),
        case!(a_list_or_a_check_outside_its_key_is_refused),
        case!(an_atomic_that_is_not_on_a_word_of_its_key_is_refused_and_touches_nothing),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.3. The slots 0 to 3 wait for a get's bytes, a word, a list's bytes and a check.
fn a_bad_question_or_a_reply_of_the_wrong_kind_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder());
    let [low, high] = name(&victim.window.key());
    let list = |slot, count| get_list(slot, [low, high], &vec![[0, END]; count]);
    // Its answer is far more than the sockets hold, so its slot stays in use.
    let after_a_list = |bytes| [list(5, 100), bytes].concat();
    let fetch = |slot, code| FETCH_UPDATE.with(&[slot, low, high, 0, code, 0, 0]);
    let table = [
        ("a part of a range", GET_LIST.carrying(&[0, low, high], &[0; 24])),
        ("too many ranges in a list", list(0, 4097)),
        ("too many ranges in all", [list(0, 4000), list(1, 97)].concat()),
        ("a list for the slot after the last", list(1024, 1)),
        ("a list for a slot in use", after_a_list(list(5, 1))),
        ("a check for a slot far away", CHECK.with(&[u64::MAX, low, high, 0])),
        ("a check for a slot in use", after_a_list(CHECK.with(&[5, low, high, 0]))),
        ("an atomic for the slot after the last", fetch(1024, 0)),
        ("an atomic for a slot in use", after_a_list(fetch(5, 0))),
        ("the operator after the last", UPDATE.with(&[low, high, 0, 12, 1, 0, 0])),
        ("an operator far away", UPDATE.with(&[low, high, 0, 1 << 32, 1, 0, 0])),
        ("an unknown operator that fetches", fetch(0, u64::MAX)),
        ("a piece longer than its list", GET_DATA.carrying(&[2, 0], &[0; LEN + 1])),
        ("a piece of a list after a gap", GET_DATA.carrying(&[2, 1], &[0; 8])),
    ];
    let replies = [
        ("bytes for another kind of slot", GET_DATA, &[1, 3][..]),
        ("a word for another kind of slot", FETCHED, &[0, 2, 3, 4, u64::MAX]),
        ("a gate for another kind of slot", GATE, &[0, 1, 2, 3, 4]),
        ("extents for another kind of slot", EXTENTS, &[0, 1, 2, 3, 4]),
        ("a route for another kind of slot", RESOLVED, &[1, 2, 3]),
    ];
    let replies = replies.into_iter().flat_map(|(what, kind, slots)| {
        slots.iter().map(move |&slot| (what, kind.with(&[slot, 0, 1, 0, 0, 0, 0][..kind.words])))
    });
    assert_each_costs(&victim, table.into_iter().chain(replies));
}

/// P6.3. The checks of the initiator's own library are no defence.
fn access_outside_a_window_is_refused_and_touches_nothing(case: &Case) {
    let victim = Victim::new(case.builder());
    let expose = |access| victim.worker.expose(vec![7; 8], access).unwrap();
    let (readable, writable) = (expose(Access::Read), expose(Access::Write));
    let mut peer = victim.admit();
    let mut refusals = |[put, get]: [[u64; 2]; 2], offset: u64, len: u64| {
        let put = PUT.carrying(&[put[0], put[1], offset, offset.wrapping_add(len), 0], &[0; 8]);
        peer.lane.send(&[put, FLUSH.with(&[])].concat());
        let for_put = peer.lane.expect(FLUSHED).words[1];
        peer.lane.send(&GET.with(&[0, get[0], get[1], offset, len]));
        [for_put, peer.lane.expect(REFUSED).words[1]]
    };
    let right = name(&victim.window.key());
    for (offset, len) in [(END - 7, 8), (END, 8), (0, END + 1), (u64::MAX - 3, 8), (0, u64::MAX)] {
        assert_eq!(refusals([right; 2], offset, len), [BOUNDS; 2], "{len} bytes at {offset}");
    }
    assert_eq!(refusals([[right[0], !right[1]]; 2], 0, 8), [KEY; 2]);
    assert_eq!(refusals([name(&readable.key()), name(&writable.key())], 0, 8), [RIGHTS; 2]);
    assert_eq!(readable.revoke().wait().unwrap()[..], [7; 8]);
    victim.assert_window_untouched();
}

/// P6.3, B3, E1.
fn a_list_or_a_check_outside_its_key_is_refused(case: &Case) {
    let victim = Victim::new(case.builder());
    let lease = |ranges, access| victim.window.lease(ranges, access).unwrap();
    let leases = [lease([100..104, 0..4], Access::Read), lease([8..12, 20..24], Access::Write)];
    let [readable, writable] = leases.each_ref().map(|lease| name(&lease.key()));
    let (window, mut peer) = (name(&victim.window.key()), victim.admit());
    for (key, ranges, refusal) in [
        (window, &[[0, 8], [END - 7, 8]][..], BOUNDS),
        (window, &[[END + 1, 0], [0, 8]], BOUNDS),
        (window, &[[u64::MAX, 2]], BOUNDS),
        (window, &[[8, u64::MAX - 3], [0, u64::MAX]], BOUNDS),
        (readable, &[[0, 4], [5, 4]], BOUNDS),
        (writable, &[[0, 4]], RIGHTS),
        ([0, 0], &[[0, 4]], KEY),
        ([0, 0], &[], KEY),
    ] {
        assert_eq!(refusal_of(&mut peer, &get_list(0, key, ranges)), refusal, "{ranges:?}");
    }
    for ([low, high], end, refusal) in [
        (window, END, 0),
        (window, END + 1, BOUNDS),
        (writable, 9, BOUNDS),
        (writable, u64::MAX, BOUNDS),
        (readable, 1, RIGHTS),
        ([0, 0], 0, KEY),
    ] {
        assert_eq!(refusal_of(&mut peer, &CHECK.with(&[0, low, high, end])), refusal, "{end}");
    }

    // No honest peer lists empty ranges, or none. They are answered, and free their slot.
    let bytes = pattern::bytes(104, 1);
    for (ranges, expected) in [
        (&[][..], vec![]),
        (&[[8, 0], [0, 0]], vec![]),
        (&[[8, 0], [3, 2], [1, 0], [3, 1], [8, 0]], vec![bytes[103], bytes[0], bytes[103]]),
    ] {
        peer.lane.send(&get_list(0, readable, ranges));
        assert_eq!(peer.lane.expect(GET_DATA).payload, expected);
    }
}

/// P6.3, R8.
fn an_atomic_that_is_not_on_a_word_of_its_key_is_refused_and_touches_nothing(case: &Case) {
    let victim = Victim::new(case.builder());
    let lease = |ranges, access| victim.window.lease(ranges, access).unwrap();
    let leases = [
        lease([0..2, 8..14], Access::ReadWrite),
        lease([17..25, 0..0], Access::ReadWrite),
        lease([32..40, 0..0], Access::Read),
        lease([40..48, 0..0], Access::Write),
    ];
    let [cut, odd, readable, writable] = leases.each_ref().map(|lease| name(&lease.key()));
    let (window, mut peer) = (name(&victim.window.key()), victim.admit());
    let table = [
        (window, 2, ALIGNMENT),
        (window, END - 3, BOUNDS),
        (window, END, BOUNDS),
        (window, u64::MAX - 3, BOUNDS),
        (window, u64::MAX, BOUNDS),
        (cut, 0, ALIGNMENT),
        (odd, 0, ALIGNMENT),
        (odd, 8, BOUNDS),
        (readable, 0, RIGHTS),
        ([0, 0], 0, KEY),
    ];
    // Every operator, in both widths.
    for code in 0..12 {
        for ([low, high], offset, refusal) in table {
            peer.lane.send(
                &[UPDATE.with(&[low, high, offset, code, 1, 0, 0]), FLUSH.with(&[])].concat(),
            );
            assert_eq!(peer.lane.expect(FLUSHED).words[1], refusal, "{code} at {offset}");
            let fetch = FETCH_UPDATE.with(&[0, low, high, offset, code, 1, 0]);
            assert_eq!(refusal_of(&mut peer, &fetch), refusal, "{code} at {offset}");
        }
        let fetch = FETCH_UPDATE.with(&[0, writable[0], writable[1], 0, code, 1, 0]);
        assert_eq!(refusal_of(&mut peer, &fetch), RIGHTS);
    }
    victim.assert_window_untouched();
}

/// Nothing else may answer the question first.
fn refusal_of(peer: &mut Faulty, question: &[u8]) -> u64 {
    peer.lane.send(question);
    let answer = peer.lane.find(|frame| frame.number != CREDIT.number).unwrap();
    assert_eq!(answer.number, REFUSED.number);
    answer.words[1]
}

fn get_list(slot: u64, [low, high]: [u64; 2], ranges: &[[u64; 2]]) -> Vec<u8> {
    GET_LIST.carrying(&[slot, low, high], &bytes_of(ranges.as_flattened()))
}

const END: u64 = Victim::WINDOW_LEN as u64;

// The refusals.
const KEY: u64 = 1;
const BOUNDS: u64 = 2;
const RIGHTS: u64 = 3;
const ALIGNMENT: u64 = 4;
