//! Closing an endpoint gracefully, and dropping handles.

use crate::harness::*;

/// C4, P5.3.
fn a_close_delivers_everything_before_it_which_stays_receivable<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let window = b.expose(b.blank(Store::Heap, MIB));
    let lens = [0, 10, a.eager() + 1, a.eager(), lab.large()];
    for (n, len) in lens.into_iter().enumerate() {
        a.tag_send(1, a.copy(STORES[n % 2], pattern(n, len))).detach();
    }
    a.stream_send(pattern(7, MIB)).detach();
    a.put(&window.key(), 0, pattern(8, MIB)).detach();
    lab.ok(a.close());
    assert!(a.is_closed());
    assert_same(&contents(&window), pattern(8, MIB));

    lab.release(&a.worker);
    drop(a);
    assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::Closed);
    lab.assert_reads(&b, pattern(7, MIB));
    assert_same(&lab.ok(b.tag_recv(1)), b"");
    let Side { endpoint, worker } = b;
    let id = endpoint.id();
    drop(endpoint);
    lab.until(|| worker.endpoint(id).is_none());
    for (n, len) in lens.into_iter().enumerate().skip(1) {
        let message = lab.ok(worker.tag_recv(1));
        assert_eq!(message.sender(), id);
        assert_same(&message, pattern(n, len));
    }
}

/// C4, P3.2.
fn a_close_refuses_new_work_on_every_clone<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Library, 8));
    lab.resolve(&a, &window.key());
    let receives = [a.tag_recv(1), b.tag_recv(1)];
    let close = a.endpoint.clone().close();
    lab.assert_refuses(&a, &window.key(), ErrorKind::Closed);
    lab.ok(close);
    for (side, receive) in [&a, &b].into_iter().zip(receives) {
        lab.fails(receive, ErrorKind::Closed);
        lab.assert_refuses(side, &window.key(), ErrorKind::Closed);
        lab.fails(side.tag_recv(1), ErrorKind::Closed);
        lab.ok(side.flush());
        lab.ok(side.close());
    }
    assert_all(&contents(&window), BLANK);
}

/// C4, P3.5.
fn a_close_fails_the_peers_sends_that_have_not_ended<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let bytes = pattern(0, MIB);
    let (message, stream) = (a.tag_send(1, bytes), a.stream_send(bytes));
    a.tag_send(2, bytes).detach();
    lab.assert_reads(&b, &bytes[..1]);
    lab.ok(b.close());
    assert_eq!(lab.fails(message, ErrorKind::Closed).outcome(), Outcome::Withdrawn);
    let outcome = lab.fails(stream, ErrorKind::Closed).outcome();
    let Outcome::Partial(sent) = outcome else { panic!("{outcome:?}") };
    lab.fails(a.close(), ErrorKind::Closed);

    lab.fails(b.tag_recv(TagPattern::ANY), ErrorKind::Closed);
    lab.assert_reads(&b, &bytes[1..sent]);
    assert!(lab.finish(b.stream_recv(vec![0])).is_err(), "a stream that was cut seems whole");
}

/// C4, P5.1, P5.3: whenever the close comes, a send's result tells the truth.
fn a_close_that_crosses_the_peers_sends_tears_nothing<M: Mode>(lab: &Lab<M>) {
    let (first, second) = lab.staged();
    lab.sweep(first.eager(), &mut |case| {
        if case.how != How::Drop {
            return true;
        }
        let (a, b) = lab.link(&first.worker, &second.worker);
        let bytes = pattern(case.seed, case.len);
        let receive = b.tag_recv(1);
        let read = b.stream_recv_exact(b.blank(Store::Library, case.len + 1));
        let [message, stream] = [a.tag_send(1, bytes), a.stream_send(bytes)];
        let ended = case.advance(&stream, [&b, &a]);
        lab.ok(b.close());
        let (received, sent) = (lab.finish(receive), lab.finish(message));
        match sent.map_err(|failure| failure.outcome()) {
            Ok(_) => assert_same(&received.unwrap(), bytes),
            Err(Outcome::Withdrawn) => assert!(received.is_err()),
            Err(_) => received.iter().for_each(|message| assert_same(message, bytes)),
        }
        let (read, written) = (lab.finish(read).unwrap_err(), lab.finish(stream));
        assert_eq!(read.kind() == ErrorKind::UnexpectedEof, written.is_ok(), "{read:?}");
        let count = written.map_or_else(|it| stream_count(it.outcome()), |_| case.len);
        assert_eq!(stream_count(read.outcome()), count);
        assert_same(&read.into_buffer().unwrap()[..count], &bytes[..count]);
        ended
    });
}

/// P7.3, C4.
fn both_sides_can_close_at_once_and_lose_nothing<M: Mode>(lab: &Lab<M>) {
    for (ours, theirs) in [(0, 0), (10, 10), (MIB, 10), (10, MIB), (MIB, MIB)] {
        let (a, b) = lab.staged();
        // The manual side goes last, so each has begun to close before it hears of the other.
        let closes = [(&a, ours), (&b, theirs)].map(|(side, len)| {
            side.tag_send(1, pattern(1, len)).detach();
            side.stream_send(pattern(2, len)).detach();
            side.close()
        });
        for close in closes {
            lab.ok(close);
        }
        for (side, len) in [(&b, ours), (&a, theirs)] {
            assert_same(&lab.ok(side.tag_recv(1)), pattern(1, len));
            lab.assert_reads(side, pattern(2, len));
            lab.assert_eof(side);
        }
    }
}

/// P7.3, C4: a side that has nothing left to send still serves the other's transfers.
fn a_side_that_is_closing_still_serves_the_other_sides_close<M: Mode>(lab: &Lab<M>) {
    for store in STORES {
        let (b, a) = lab.staged();
        let bytes = pattern(0, lab.large());
        let (from, to) = (a.expose(a.copy(store, bytes)), a.expose(a.blank(store, bytes.len())));
        let get = b.get(&from.key(), 0, vec![0; bytes.len()]);
        b.put(&to.key(), 0, bytes).detach();
        for close in [b.close(), a.close()] {
            lab.ok(close);
        }
        assert_same(&lab.ok(get), bytes);
        assert_same(&contents(&to), bytes);
    }
}

/// P7.3.
fn closed_resolves_before_during_and_after_a_close<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let ask = || [a.closed(), b.closed()];
    let before = ask();
    let closes = [a.close(), a.close()];
    let during = ask();
    assert!(!closes[0].is_finished() && !before[0].is_finished() && !a.is_closed());
    for close in closes {
        lab.ok(close);
    }
    for closed in [before, during, ask()].into_iter().flatten() {
        assert_eq!(lab.finish(closed).kind(), ErrorKind::Closed);
    }
}

/// C4, T5.
fn a_close_waits_for_a_message_that_does_not_fit_the_budget<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    a.tag_send(1, pattern(0, MIB)).detach();
    let close = a.close();
    lab.assert_pending(&close, &b);
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, MIB));
    lab.ok(close);
}

/// C1, C4.
fn a_close_that_is_posted_while_connecting_follows_the_sends<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    a.tag_send(1, pattern(0, MIB)).detach();
    let close = a.close();
    let b = lab.answer(pending);
    lab.ok(close);
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, MIB));
}

/// P4.3, P4.1.
fn an_endpoint_closes_with_its_last_handle_and_request<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (closed, receive, clone) = (a.closed(), a.tag_recv(1), a.endpoint.clone());
    a.tag_recv(2).detach();
    drop(a);
    lab.round_trip(&b);
    clone.tag_send(3, pattern(0, MIB)).detach();
    drop(clone);
    lab.ok(b.tag_send(1, b"still open"));
    lab.until(|| receive.is_finished());
    lab.assert_pending(&closed, &b);
    assert_same(&lab.ok(receive), b"still open");
    assert_eq!(lab.finish(closed).kind(), ErrorKind::Closed);
    assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::Closed);
    assert_same(&lab.ok(b.tag_recv(3)), pattern(0, MIB));
}

/// P4.1.
fn a_request_keeps_its_worker_running<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut receive = a.tag_recv(1);
    lab.release(&a.worker);
    drop(a);
    let (send, mut message) = (b.tag_send(1, pattern(0, MIB)), None);
    let keeper = receive.abort_handle();
    lab.until(|| {
        message = receive.test();
        message.is_some()
    });
    assert_same(&message.unwrap().unwrap(), pattern(0, MIB));
    drop((receive, keeper));
    lab.ok(send);
    lab.finish(b.closed());
}

/// P5.5, P4.1.
fn dropping_a_worker_delivers_what_it_had_sent<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let len = if lab.has_threads() { lab.large() } else { 100 };
    a.tag_send(1, pattern(1, len)).detach();
    a.stream_send(pattern(2, len / 2)).detach();
    a.worker.tag_recv(1).detach();
    if !lab.has_threads() {
        // Nobody can drive the peer while this thread lingers.
        lab.ok(a.flush());
    }
    lab.release(&a.worker);
    drop(a);
    assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::Closed);
    assert_same(&lab.ok(b.tag_recv(1)), pattern(1, len));
    lab.assert_reads(&b, pattern(2, len / 2));
    lab.assert_eof(&b);
}

/// P5.5.
fn dropping_a_worker_waits_for_a_frozen_peer_only_if_it_must_and_not_for_ever<M: Mode>(
    lab: &Lab<M>,
) {
    for (linger, unconfirmed) in [(NEVER, false), (4 * SOON, true)] {
        let (a, b) = lab.link(&lab.worker_with(|it| it.linger(linger)), &lab.manual());
        lab.ok(a.tag_send(1, b"confirmed"));
        lab.ok(a.flush());
        if unconfirmed {
            a.tag_send(2, pattern(0, MIB)).detach();
        }
        lab.release(&a.worker);
        let start = lab.now();
        drop(a);
        let waited = lab.now() - start;
        assert!(if unconfirmed { waited >= linger } else { waited < linger }, "{waited:?}");
        let expected = if unconfirmed { ErrorKind::PeerLost } else { ErrorKind::Closed };
        assert_eq!(lab.finish(b.closed()).kind(), expected);
        assert_same(&lab.ok(b.tag_recv(1)), b"confirmed");
        lab.fails(b.tag_recv(2), expected);
    }
}

/// C4: a close that has been confirmed waits for the peer's own for no longer than `linger`.
fn a_close_ends_even_if_the_peers_never_can<M: Mode>(lab: &Lab<M>) {
    let impatient = lab.worker_with(|it| it.memory_budget(0).linger(4 * SOON));
    let (a, b) = lab.link(&impatient, &lab.manual());
    b.tag_send(1, pattern(0, MIB)).detach();
    let stuck = b.close();
    lab.ok(a.close());
    assert!(lab.finish(stuck).is_err(), "a close succeeded without delivering its message");
}

conformance!(
    a_close_delivers_everything_before_it_which_stays_receivable,
    a_close_refuses_new_work_on_every_clone,
    a_close_fails_the_peers_sends_that_have_not_ended,
    a_close_that_crosses_the_peers_sends_tears_nothing,
    both_sides_can_close_at_once_and_lose_nothing,
    a_side_that_is_closing_still_serves_the_other_sides_close,
    closed_resolves_before_during_and_after_a_close,
    a_close_waits_for_a_message_that_does_not_fit_the_budget,
    a_close_that_is_posted_while_connecting_follows_the_sends,
    an_endpoint_closes_with_its_last_handle_and_request,
    a_request_keeps_its_worker_running,
    dropping_a_worker_delivers_what_it_had_sent,
    dropping_a_worker_waits_for_a_frozen_peer_only_if_it_must_and_not_for_ever,
    a_close_ends_even_if_the_peers_never_can,
);
