//! Bad frames on an open endpoint.

use ucp::{Atomic, Batch, ErrorKind, Piece};

use crate::harness::case::{Case, Transport};
use crate::harness::{Test, fails_as, mentions};
use crate::victim::{Faulty, Victim};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_frame_of_the_wrong_shape_costs_its_endpoint),
        case!(a_frame_that_breaks_a_rule_costs_its_endpoint),
        case!(a_frame_on_the_first_socket_costs_its_endpoint),
        case!(a_frame_that_is_cut_short_delivers_nothing),
        case!(frames_that_may_be_stale_are_ignored),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.3.
fn a_frame_of_the_wrong_shape_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder());
    let check = |what: &str, kind: Kind, bytes: Vec<u8>| {
        assert_costs(&victim, &format!("{what}: {kind:?}"), ErrorKind::Protocol, |peer| {
            peer.lane.send(&bytes);
        });
    };
    for &kind in KINDS {
        let words = &[0; 7][..kind.words];
        for count in (0..=7).filter(|count| *count != kind.words) {
            check("a wrong count of words", kind, kind.with(&[0; 7][..count]));
        }
        check("too long a payload", kind, kind.claiming(words, (1 << 20) + 1));
        if kind.is_handshake() {
            check("a handshake frame", kind, kind.zeroed());
        }
        if !kind.has_payload {
            check("a payload", kind, kind.carrying(words, b"x"));
        }
    }
    for number in [0, 12, 15, 20, 45, 52, 78, 79, 83, 255] {
        let kind = Kind { number, ..FLUSH };
        check("an unknown kind", kind, kind.zeroed());
    }
    for bit in 11..32 {
        check("a spare bit", FLUSH, (u64::from(FLUSH.number) | 1 << bit).to_le_bytes().into());
    }
    victim.assert_unharmed();
}

/// P8.3.
fn a_frame_that_breaks_a_rule_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder().memory_budget(0).max_announced(0));
    let [low, high] = name(&victim.window.key());
    let (len, fits, key) = (LEN as u64, [0; 8], [0; 17]);
    let get = |slot| GET.with(&[slot, low, high, 0, Victim::WINDOW_LEN as u64]);
    let data = |offset, bytes: &[u8]| {
        [announce(0, TAG, len), DATA.carrying(&[0, 1, offset], bytes)].concat()
    };
    let broken_rules = [
        ("an unknown class of credit", CREDIT.with(&[4, 1, 0])),
        ("a flag that is neither 0 nor 1", CREDIT.with(&[0, 1, 2])),
        ("an unknown refusal", REFUSED.with(&[0, 5])),
        ("a confirmation of too much", FLUSHED.with(&[u64::MAX, 0, 0, 0])),
        ("an eager message over the limit", EAGER.carrying(&[TAG], &[0; (64 << 10) + 1])),
        ("eager bytes over the credit", EAGER.carrying(&[9], &[0; 60_000]).repeat(8)),
        ("empty messages over the credit", EAGER.with(&[9]).repeat(2000)),
        ("stream bytes over the credit", STREAM.carrying(&[], &[0; 60_000]).repeat(8)),
        ("announcements over the credit", (0..200).flat_map(|seq| announce(seq, 9, 1)).collect()),
        ("an announcement ahead of its turn", announce(1, 9, 1)),
        ("the last sequence number", announce(u64::MAX, 9, 1)),
        ("an announcement twice", announce(0, 9, 1).repeat(2)),
        ("a piece of a message after a gap", data(1, &fits)),
        ("a piece of a message far away", data(u64::MAX, &fits)),
        ("a piece longer than its message", data(0, &[0; LEN + 1])),
        (
            "a second piece longer than the rest of its message",
            [data(0, &fits), DATA.carrying(&[0, 1, 8], &[0; LEN - 7])].concat(),
        ),
        (
            "stream bytes after the end",
            [STREAM_END.with(&[0]), STREAM.carrying(&[], &fits)].concat(),
        ),
        ("a synchronous message out of turn", SYNC.carrying(&[1, TAG], &fits)),
        ("lent bytes where nothing can be lent", STREAM_LENT.with(&[0, 8, 1, 8, 1])),
        ("endless lent bytes", STREAM_LENT.with(&[u64::MAX; 5])),
        ("an acknowledgement of nothing lent", STREAM_TAKEN.with(&[1, 0])),
        ("a get for the slot after the last", get(1024)),
        ("a get for a slot far away", get(u64::MAX)),
        ("a get for a slot in use", get(5).repeat(100)),
        ("a resolve for a slot far away", RESOLVE.with(&[u64::MAX, low, high])),
        ("bytes for a slot that asked for none", GET_DATA.carrying(&[4, 0], &fits)),
        ("bytes for a slot far away", GET_DATA.carrying(&[u64::MAX, 0], &fits)),
        ("a piece of a get after a gap", GET_DATA.carrying(&[0, 1], &fits)),
        ("a piece of a get twice", GET_DATA.carrying(&[0, 0], &fits).repeat(2)),
        ("a piece of a get far away", GET_DATA.carrying(&[0, u64::MAX], &fits)),
        ("a piece longer than its get", GET_DATA.carrying(&[0, 0], &[0; LEN + 1])),
        (
            "a second piece longer than the rest of its get",
            [GET_DATA.carrying(&[0, 0], &fits), GET_DATA.carrying(&[0, 8], &[0; LEN - 7])].concat(),
        ),
        ("a route in answer to a get", RESOLVED.with(&[0, len, 3, 1, 1, 8, 1])),
        ("a route for a slot that asked for none", RESOLVED.with(&[4, len, 3, 1, 1, 8, 1])),
        ("a refusal for a slot that asked for nothing", REFUSED.with(&[4, 1])),
        ("opening a rail where there is none", RAIL_OPEN.zeroed()),
        ("opening a rail far away", RAIL_OPEN.with(&[u64::MAX; 4])),
        ("a rail that was not asked for", RAIL_OPENED.with(&[0, 1, 1, 1, 1])),
        ("a refusal of a rail far away", RAIL_OPENED.with(&[u64::MAX, 0, 0, 0, 0])),
        ("shutting a rail where there is none", RAIL_SHUT.zeroed()),
        ("shutting a rail far away", RAIL_SHUT.with(&[u64::MAX])),
        ("an announcement with a rail's key", ANNOUNCE.carrying(&[0, TAG, len, 1, 8, 1, 0], &key)),
        ("a loan with a rail's key", LENT.carrying(&[0, 1, len, 1, 8, 1], &key)),
        ("a loan with too many keys", LENT.carrying(&[0, 1, len, 1, 8, 1], &key.repeat(5))),
        ("a route with a rail's key", RESOLVED.carrying(&[0, len, 3, 1, 1, 8, 1], &key)),
    ];
    assert_each_costs(&victim, broken_rules);
}

/// P8.3.
fn a_frame_on_the_first_socket_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(case.builder());
    for bytes in [hello(), EAGER.with(&[TAG]), vec![0xff; 8]] {
        assert_costs(&victim, "a frame", ErrorKind::Protocol, |peer| _ = peer.first.send(&bytes));
    }
    victim.assert_unharmed();
}

/// P5.1, P3.2.
fn a_frame_that_is_cut_short_delivers_nothing(case: &Case) {
    let victim = Victim::new(case.builder());
    for bytes in [
        EAGER.carrying(&[TAG], &[0; LEN]),
        [announce(0, TAG, LEN as u64), DATA.carrying(&[0, 1, 0], &[0; LEN])].concat(),
        GET_DATA.carrying(&[0, 0], &[0; LEN]),
        GET_DATA.carrying(&[2, 0], &[0; LEN]),
        SYNC.carrying(&[0, TAG], &[0; LEN]),
        active(TAG, &[LEN as u64], LEN),
    ] {
        for len in [1, 8, 12, 100, bytes.len() - 1] {
            assert_costs(&victim, "part of a frame", ErrorKind::PeerLost, |peer| {
                peer.lane.send(&bytes[..len]);
                peer.lane.hang_up();
            });
        }
    }
    assert!(victim.worker.tag_recv(TAG).test().is_none());
    assert!(victim.worker.am_recv(TAG).test().is_none());
    victim.assert_unharmed();
}

/// P2.4. An honest peer sends these too, when they cross an abort.
fn frames_that_may_be_stale_are_ignored(case: &Case) {
    let victim = Victim::new(case.builder());
    let mut peer = victim.admit();
    for n in [0, 1, 1023, 1024, u64::MAX] {
        let frames = [
            WITHDRAW.with(&[n]),
            FETCH.with(&[n, n, n, 1]),
            STOP.with(&[n]),
            RECALL.with(&[n]),
            DATA.carrying(&[n, n, n], &[0; 100_000]),
            DONE.with(&[n, 1]),
            HASTEN.with(&[n]),
            LENT.with(&[n; 6]),
            GET_CANCEL.with(&[n]),
            CREDIT.with(&[0, n, 0]),
            EAGER.carrying(&[TAG], b"still here"),
        ];
        peer.lane.send(&frames.concat());
        assert_eq!(&peer.endpoint.tag_recv(TAG).wait().unwrap()[..], b"still here");
    }
}

/// Each of these must be a `Protocol` error, and harm nothing else.
pub fn assert_each_costs(
    victim: &Victim,
    table: impl IntoIterator<Item = (&'static str, Vec<u8>)>,
) {
    for (what, bytes) in table {
        assert_costs(victim, what, ErrorKind::Protocol, |peer| _ = peer.lane.send(&bytes));
        // What did arrive whole would use up the next peer's credit.
        while victim.worker.tag_recv(9).test().is_some() {}
        while victim.worker.am_recv(9).test().is_some() {}
        victim.assert_unharmed();
    }
    victim.assert_window_untouched();
}

/// Has a new peer misbehave while requests are pending: a receive for `TAG`, an announced send of
/// `SENT` bytes, a flush, and in slots 0 to 3 a get, a fetching atomic, a batch's list and a batch's
/// check. They must all fail as `kind`, and give their buffers back.
fn assert_costs(victim: &Victim, what: &str, kind: ErrorKind, misbehave: impl FnOnce(&mut Faulty)) {
    // It is shown if the test fails or hangs.
    eprintln!("{what}");
    let mut peer = victim.admit();
    let (endpoint, key) = (peer.endpoint.clone(), victim.window.key());
    let receive = endpoint.tag_recv_into(TAG, vec![0; LEN]);
    let send = endpoint.tag_send(TAG, vec![0; SENT]);
    peer.lane.expect(ANNOUNCE);
    let get = endpoint.get(&key, 0, vec![0; LEN]);
    peer.lane.expect(GET);
    let atomic = endpoint.fetch_atomic(&key, 0, Atomic::Add(1_u64));
    peer.lane.expect(FETCH_UPDATE);
    let batch = Batch::from_iter([Piece::new(&key, 0, LEN / 2).strided(2, LEN, LEN / 2)]);
    let gets = endpoint.get_batch(&batch, vec![0; LEN]);
    peer.lane.expect(GET_LIST);
    let puts = endpoint.put_batch_notify(&batch, vec![0; LEN], TAG, "");
    peer.lane.expect(CHECK);
    let flush = endpoint.flush();
    misbehave(&mut peer);
    let transfers = [get, gets, puts].map(|request| (request.wait().unwrap_err(), LEN));
    let messages = [(receive.wait().unwrap_err(), LEN), (send.wait().unwrap_err(), SENT)];
    for (failure, len) in transfers.into_iter().chain(messages) {
        assert_eq!(failure.kind(), kind, "{failure}");
        mentions(&failure, &[&endpoint.peer_addr().unwrap().to_string()]);
        assert_eq!(failure.into_buffer().unwrap().len(), len);
    }
    fails_as(atomic.wait(), kind);
    fails_as(flush.wait(), kind);
    assert_eq!(endpoint.closed().wait().kind(), kind);
    peer.first.expect_end();
}

pub const TAG: u64 = 1;
pub const LEN: usize = 1000;
pub const SENT: usize = 100_000;
