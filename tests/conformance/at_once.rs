//! Receives that take their bytes from the lane as they are posted, without a turn.

use futures_lite::{AsyncReadExt, AsyncWriteExt, future};
use ucp::{Request, op};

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

/// Leaves what `send` sends in the lane of a manual side, which makes no turn meanwhile.
fn unseen<M: Mode>(
    lab: &Lab<M>,
    to: &Side<M>,
    send: impl FnOnce() -> Request<op::Transfer<&'static str>, M>,
) {
    while to.worker.progress() {}
    let _frozen = lab.freeze(&to.worker);
    lab.ok(send());
    lab.sim().inspect(|sim| sim.advance(SOON));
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

/// T2. The later receive is the one that is posted, or tested, while the frame is waiting.
fn a_receive_takes_nothing_at_once_that_is_an_earlier_ones<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let earlier = b.tag_recv_into(1, vec![0; 8]);
    unseen(lab, &b, || {
        a.tag_send(1, "first").detach();
        a.tag_send(1, "later")
    });
    let mut later = b.tag_recv_into(1, vec![0; 8]);
    let later = later.test().unwrap_or_else(|| lab.finish(later)).unwrap();
    assert_eq!([lab.ok(earlier).bytes(), later.bytes()], [b"first", b"later"]);
}

/// T2, A2.
fn a_receive_takes_nothing_at_once_that_is_behind_a_stored_message<M: Mode>(lab: &Lab<M>) {
    let (_a, b) = with_frames_waiting(lab, |a| {
        ["first", "second"].into_iter().for_each(|text| a.tag_send(1, text).detach());
    });
    drop(b.tag_recv_into(1, vec![0; 8]));
    assert_eq!(lab.ok(b.tag_recv_into(1, vec![0; 8])).bytes(), b"first");
    assert_eq!(lab.ok(b.tag_recv(1))[..], *b"second");
}

/// M2.
fn an_active_message_is_taken_at_once_only_from_its_queue_and_in_turn<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let earlier = b.am_recv(1);
    unseen(lab, &b, || {
        a.am_send(1, b"first", "").detach();
        a.am_send(1, b"later", "")
    });
    let mut later = b.am_recv(1);
    let later = later.test().unwrap_or_else(|| lab.finish(later)).unwrap();
    assert_eq!([lab.ok(earlier).header(), later.header()], [b"first", b"later"]);

    unseen(lab, &b, || {
        a.am_send(2, b"other", "").detach();
        a.am_send(1, b"right", "")
    });
    assert_eq!(lab.ok(b.am_recv(1)).header(), b"right");
}

/// S1, S5. The frame behind the stream's first byte is a message, and is no business of a reader's.
fn stream_bytes_are_taken_at_once_only_in_their_order<M: Mode>(lab: &Lab<M>) {
    for by_reader in [false, true] {
        let (_a, b) = with_frames_waiting(lab, |a| {
            a.stream_send("a").detach();
            a.stream_send("b").detach();
            a.tag_send(1, "message").detach();
            a.stream_send("c").detach();
        });
        drop(b.stream_recv_exact(vec![0]));
        let mut bytes = vec![0; 3];
        if by_reader {
            future::block_on(b.reader().read_exact(&mut bytes)).unwrap();
        } else {
            bytes = lab.ok(b.stream_recv_exact(bytes)).0;
        }
        assert_eq!((&bytes[..], &lab.ok(b.tag_recv(1))[..]), (&b"abc"[..], &b"message"[..]));
    }
}

/// S3. No frame follows that could make a turn fill the second.
fn taking_a_read_that_ended_at_once_makes_way_for_the_next<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    a.stream_send("ab").detach();
    lab.sync(&a, &b);
    let [first, second] = [(); 2].map(|()| b.stream_recv(vec![0]));
    assert_eq!(first.wait().unwrap().0, b"a");
    assert!(second.is_finished());
    assert_eq!(second.wait().unwrap().0, b"b");
}

/// S5. A reader takes long frames from the lane itself.
fn a_reader_leaves_the_long_frames_of_others_alone<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Heap, a.eager() + 1));
    lab.resolve(&a, &window.key());
    let (frozen, mut first) = (lab.freeze(&b.worker), b.tag_recv_into(0, vec![0; 8]));
    a.tag_send(0, b"first").detach();
    a.stream_send("stream").detach();
    let put = a.put(&window.key(), 0, pattern(0, window.len()));
    (0..100).for_each(|_| _ = lab.turn());
    lab.until(|| first.test().map(Result::unwrap).is_some());
    drop(frozen);
    let (mut reader, mut bytes) = (b.reader(), [0; 100]);
    let mut read = None;
    lab.until(|| {
        read = future::block_on(future::poll_once(reader.read(&mut bytes)));
        read.is_some()
    });
    assert_eq!(bytes[..read.unwrap().unwrap()], *b"stream");
    lab.ok(put);
    lab.ok(a.flush());
    assert_same(&contents(&window), pattern(0, window.len()));
}

/// S1, S5, R9.
fn a_write_does_not_pass_a_send_that_is_waiting<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let frozen = lab.freeze(&b.worker);
    let _get = a.get(&unknown_key(), 0, vec![0]);
    a.fence();
    a.stream_send("first").detach();
    future::block_on(a.writer().write_all(b"second")).unwrap();
    drop(frozen);
    lab.assert_reads(&b, b"firstsecond");
}

conformance!(
    a_receive_takes_nothing_at_once_that_is_an_earlier_ones,
    a_receive_takes_nothing_at_once_that_is_behind_a_stored_message,
    an_active_message_is_taken_at_once_only_from_its_queue_and_in_turn,
    stream_bytes_are_taken_at_once_only_in_their_order,
    taking_a_read_that_ended_at_once_makes_way_for_the_next,
    a_reader_leaves_the_long_frames_of_others_alone,
    a_write_does_not_pass_a_send_that_is_waiting,
    messages_that_were_taken_at_once_are_given_back_in_order,
    a_receive_takes_at_once_only_what_matches_and_fits,
    stream_bytes_that_were_taken_at_once_hold_up_the_next_and_go_back,
);
