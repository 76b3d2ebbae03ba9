//! Streams.

use crate::harness::*;

/// S1, S2, C6.
fn sends_of_every_size_arrive_whether_or_not_a_receive_waits<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in lab.sizes() {
        for (store, expected) in STORES.into_iter().flat_map(|it| [(it, true), (it, false)]) {
            let bytes = pattern(len + usize::from(expected), len);
            let post = || b.stream_recv_exact(b.blank(store, len));
            let early = expected.then(post);
            let send = a.stream_send(a.copy(store, bytes));
            lab.sync(&a, &b);
            let (buffer, count) = lab.ok(early.unwrap_or_else(post));
            assert_same(&buffer[..count], bytes);
            lab.ok(send);
        }
    }
}

/// S1.
fn the_boundaries_of_sends_do_not_show<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut lens = lab.sizes();
    lens.retain(|len| *len < 2 * MIB);
    let whole = pattern(0, lens.iter().sum());
    let (mut unsent, mut unread) = (whole, whole);
    for len in &lens {
        a.stream_send(unsent.split_off(..*len).unwrap()).detach();
    }
    for len in lens.iter().rev() {
        lab.assert_reads(&b, unread.split_off(..*len).unwrap());
    }
    lab.ok(a.flush());
}

/// S1.
fn each_endpoint_and_direction_has_its_own_stream<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (c, d) = lab.link(&a.worker, &b.worker);
    let bytes = |n| pattern(n, lab.large() / 3);
    let receives = [&b, &a, &d, &c].map(|it| it.stream_recv_exact(vec![0; bytes(0).len()]));
    for (n, side) in [&a, &b, &c, &d].into_iter().enumerate() {
        side.stream_send(bytes(n)).detach();
    }
    for (n, receive) in receives.into_iter().enumerate() {
        assert_same(&lab.ok(receive).0, bytes(n));
    }
}

/// S2.
fn a_receive_returns_what_is_there_and_waits_for_a_byte<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let receive = b.stream_recv(vec![BLANK; 100]);
    lab.ok(a.stream_send(b""));
    lab.ok(a.flush());
    assert!(!receive.is_finished(), "an empty send is not the end of the stream");
    lab.ok(a.stream_send(b"a"));
    let (buffer, count) = lab.ok(receive);
    assert_eq!(count, 1);
    assert_holds(&buffer, b"a");

    for piece in ["bc", "def", "g"] {
        lab.ok(a.stream_send(piece));
    }
    lab.ok(a.flush());
    assert_eq!(lab.ok(b.stream_recv(vec![0; 4])), (b"bcde".to_vec(), 4));
    assert_eq!(lab.ok(b.stream_recv(vec![0; 4])), (b"fg\0\0".to_vec(), 2));
}

/// S2.
fn an_exact_receive_waits_for_its_last_byte<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, a.eager() + 10);
    let receive = b.stream_recv_exact(vec![BLANK; bytes.len() - 1]);
    let (most, rest) = bytes.split_at(bytes.len() - 2);
    lab.ok(a.stream_send(most));
    lab.ok(a.flush());
    assert!(!receive.is_finished());
    lab.ok(a.stream_send(rest));
    assert_same(&lab.ok(receive).0, &bytes[..bytes.len() - 1]);
    lab.assert_reads(&b, &rest[1..]);
}

/// S2, S4.
fn an_exact_receive_reports_the_bytes_before_an_early_end<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let receive = b.stream_recv_exact(vec![BLANK; 10]);
    lab.ok(a.stream_send(b"abc"));
    lab.ok(a.stream_shutdown());
    let failure = lab.fails(receive, ErrorKind::UnexpectedEof);
    assert_eq!(failure.outcome(), Outcome::Partial(3));
    assert_holds(&failure.into_buffer().unwrap(), b"abc");
    lab.assert_eof(&b);
    lab.fails(b.stream_recv_exact(vec![0]), ErrorKind::UnexpectedEof);
}

/// S3.
fn a_receive_waits_until_the_one_before_has_been_taken<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let [first, second, third] = [(); 3].map(|()| b.stream_recv_exact(vec![0; 2]));
    lab.ok(a.stream_send(b"aabbcc"));
    lab.ok(a.flush());
    assert!(first.is_finished() && !second.is_finished());
    assert_eq!(lab.ok(first).0, b"aa");
    assert!(!third.is_finished());
    assert_eq!(lab.ok(second).0, b"bb");
    assert_eq!(lab.ok(third).0, b"cc");
}

/// S4.
fn a_shutdown_follows_the_bytes_and_leaves_the_rest_open<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, lab.large());
    let (send, shutdown) = (a.stream_send(bytes), a.stream_shutdown());
    lab.fails(a.stream_send(b"late"), ErrorKind::Closed);
    failed(a.try_stream_send(b"late"), ErrorKind::Closed);
    lab.assert_reads(&b, bytes);
    lab.assert_eof(&b);
    lab.assert_eof(&b);
    lab.ok(send);
    lab.ok(shutdown);

    lab.ok(b.stream_send(b"reply"));
    lab.assert_reads(&a, b"reply");
    lab.assert_works(&a, &b);
    lab.ok(a.close());
}

/// S4, P5.3.
fn a_close_ends_the_stream_after_its_bytes<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, 600 * KIB);
    a.stream_send(bytes).detach();
    let waiting = a.stream_recv(vec![0; 8]);
    lab.ok(a.close());
    lab.finish(b.closed());
    lab.assert_reads(&b, bytes);
    lab.assert_eof(&b);
    assert_eq!(lab.ok(waiting).1, 0);
}

/// S4, P5.4.
fn a_lost_peer_is_an_error_after_the_bytes_that_arrived<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    lab.ok(a.stream_send(b"abcde"));
    lab.ok(a.flush());
    a.force_close();
    lab.finish(b.closed());
    lab.assert_reads(&b, b"ab");
    let failure = lab.fails(b.stream_recv_exact(vec![BLANK; 10]), ErrorKind::PeerLost);
    assert_eq!(failure.outcome(), Outcome::Partial(3));
    assert_holds(&failure.into_buffer().unwrap(), b"cde");
    lab.fails(b.stream_recv(vec![0; 10]), ErrorKind::PeerLost);
}

/// S1.
fn a_try_send_appends_all_or_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    failed(a.try_stream_send(pattern(0, a.eager() + 1)), ErrorKind::TooLarge);
    let (whole, piece) = (pattern(0, 16 * MIB), a.eager() - 7);
    let frozen = lab.freeze(&b.worker);
    let sent = piece * whole.chunks(piece).take_while(|it| a.try_stream_send(it).unwrap()).count();
    assert!((1..=8 * MIB).contains(&sent), "{sent} bytes went to a frozen peer");
    let (queued, last) = whole[sent..][..MIB + 1].split_at(MIB);
    a.stream_send(queued).detach();
    drop(frozen);
    lab.until(|| a.try_stream_send(last).unwrap());
    lab.ok(a.stream_shutdown());
    lab.assert_reads(&b, &whole[..sent + MIB + 1]);
    lab.assert_eof(&b);
}

conformance!(
    sends_of_every_size_arrive_whether_or_not_a_receive_waits,
    the_boundaries_of_sends_do_not_show,
    each_endpoint_and_direction_has_its_own_stream,
    a_receive_returns_what_is_there_and_waits_for_a_byte,
    an_exact_receive_waits_for_its_last_byte,
    an_exact_receive_reports_the_bytes_before_an_early_end,
    a_receive_waits_until_the_one_before_has_been_taken,
    a_shutdown_follows_the_bytes_and_leaves_the_rest_open,
    a_close_ends_the_stream_after_its_bytes,
    a_lost_peer_is_an_error_after_the_bytes_that_arrived,
    a_try_send_appends_all_or_nothing,
);
