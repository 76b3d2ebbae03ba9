//! Receives that take their bytes from the lane as they are posted, without a turn.

use crate::harness::*;

/// A pair whose second side has what `send` sent in its lane, unseen: a turn stops once it has ended
/// the last receive that is posted.
fn with_frames_waiting<M: Mode>(lab: &Lab<M>, send: impl FnOnce(&Side<M>)) -> Pair<M> {
    let (a, b) = lab.staged();
    let (frozen, mut first) = (lab.freeze(&b.worker), b.tag_recv_into(0, vec![0; 8]));
    a.tag_send(0, b"first").detach();
    send(&a);
    lab.ok(a.tag_send(9, b"last"));
    if let Some(sim) = lab.sim() {
        sim.advance(SOON);
    }
    lab.until(|| first.test().map(Result::unwrap).is_some());
    drop(frozen);
    (a, b)
}

/// A2, P5.2, T2.
fn messages_that_were_taken_at_once_are_given_back_in_order<M: Mode>(lab: &Lab<M>) {
    let (_a, b) = with_frames_waiting(lab, |a| {
        (0..4).for_each(|seed| a.tag_send(1, pattern(seed, 100)).detach());
    });
    let window = b.expose(b.blank(Store::Heap, 100));
    let first = b.tag_recv_into(1, b.blank(Store::Library, 100));
    let second = b.worker.tag_recv_into(1, vec![0; 200]);
    let third = b.tag_recv_into(1, window.range(0, 100).unwrap());
    drop((second, first));
    lab.ok(window.revoke());
    lab.fails(third, ErrorKind::Revoked);
    for seed in 0..4 {
        assert_same(&lab.ok(b.tag_recv(1)), pattern(seed, 100));
    }
}

/// T1, T3.
fn a_receive_takes_at_once_only_what_matches_and_fits<M: Mode>(lab: &Lab<M>) {
    for (tag, room) in [(2, 100), (1, 99)] {
        let (_a, b) = with_frames_waiting(lab, |a| {
            a.tag_send(1, pattern(1, 100)).detach();
            a.tag_send(2, pattern(2, 100)).detach();
        });
        match lab.finish(b.tag_recv_into(tag, vec![BLANK; room])) {
            Ok(received) => assert_eq!((tag, received.bytes()), (2, pattern(2, 100))),
            Err(failure) => assert_eq!((tag, failure.kind()), (1, ErrorKind::Truncated)),
        }
    }
}

/// A4, S3, P5.2.
fn stream_bytes_that_were_taken_at_once_hold_up_the_next_and_go_back<M: Mode>(lab: &Lab<M>) {
    let bytes = pattern(0, 400);
    let (_a, b) = with_frames_waiting(lab, |a| {
        bytes.chunks(100).for_each(|piece| a.stream_send(piece).detach());
    });
    let first = b.stream_recv_exact(vec![0; 150]);
    let second = b.stream_recv_exact(vec![0; 200]);
    lab.assert_pending(&second, &b);
    drop(first);
    assert_same(&lab.ok(second).0, &bytes[..200]);
    b.stream_recv_exact(vec![0; 50]).detach();
    lab.assert_reads(&b, &bytes[250..]);
}

conformance!(
    messages_that_were_taken_at_once_are_given_back_in_order,
    a_receive_takes_at_once_only_what_matches_and_fits,
    stream_bytes_that_were_taken_at_once_hold_up_the_next_and_go_back,
);
