//! Aborting, timing out and dropping flushes, closes, connects and accepts; and deadlines as such.

use crate::harness::*;

/// A7, P2.4.
fn an_interrupted_flush_lets_the_earlier_operations_go_on<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let bytes = pattern(0, MIB);
    for how in How::ALL {
        let frozen = lab.freeze(&b.worker);
        let send = a.tag_send(1, bytes);
        a.stream_send(bytes).detach();
        lab.cancel(a.flush(), how);
        drop(frozen);
        assert_same(&lab.ok(b.tag_recv(1)), bytes);
        lab.assert_reads(&b, bytes);
        lab.ok(send);
        lab.ok(a.flush());
    }
}

/// A7, P3.5.
fn the_next_flush_reports_what_an_interrupted_one_would_have<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    for (how, settled) in How::ALL.into_iter().flat_map(|how| [(how, true), (how, false)]) {
        a.put(&unknown_key(), 0, b"x").detach();
        lab.cancel(a.flush(), how);
        if settled {
            lab.sync(&a, &b);
        }
        lab.fails(a.flush(), ErrorKind::InvalidKey);
        lab.ok(a.flush());
    }
}

/// A7, P3.5.
fn a_flush_that_failed_unseen_passes_its_error_on<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for get_rid_of in [drop, ucp::Request::detach] {
        a.put(&unknown_key(), 0, b"x").detach();
        let flush = a.flush();
        lab.until(|| flush.is_finished());
        get_rid_of(flush);
        lab.fails(a.flush(), ErrorKind::InvalidKey);
    }
    a.put(&unknown_key(), 0, b"x").detach();
    a.flush().detach();
    lab.sync(&a, &b);
    lab.fails(a.close(), ErrorKind::InvalidKey);
}

/// A8, C5, P3.2.
fn an_aborted_close_ends_the_endpoint_by_force<M: Mode>(lab: &Lab<M>) {
    for how in How::OBSERVED {
        let (a, b) = lab.pair_with(|it| it.memory_budget(0));
        let (send, receive) = (a.tag_send(1, pattern(0, MIB)), a.tag_recv(1));
        let close = a.close();
        lab.round_trip(&b);
        lab.cancel(close, how);
        assert!(a.is_closed() && send.is_finished() && receive.is_finished());
        lab.fails(send, how.kind());
        assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::PeerLost);
    }
}

/// A8.
fn a_dropped_close_goes_on<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    a.tag_send(1, pattern(0, MIB)).detach();
    drop(a.close());
    lab.fails(a.tag_send(1, b"late"), ErrorKind::Closed);
    for side in [&a, &b] {
        assert_eq!(lab.finish(side.closed()).kind(), ErrorKind::Closed);
    }
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, MIB));
}

/// A9, P3.2: at each stage of the handshake.
fn an_aborted_connect_ends_its_endpoint_and_not_the_listener<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.manual());
    let listener = server.listen(LOOPBACK).unwrap();
    let turns = (0..8).chain((1..20).map(|n| 8 * n));
    for (turns, how) in turns.zip(How::OBSERVED.into_iter().cycle()) {
        let connect = client.connect(listener.local_addr());
        let endpoint = connect.endpoint().unwrap();
        let send = endpoint.tag_send(1, vec![1]);
        (0..turns).for_each(|_| _ = lab.turn());
        lab.cancel(connect, how);
        assert!(endpoint.is_closed());
        assert_eq!(lab.fails(send, how.kind()).into_buffer().unwrap(), [1]);
    }
    let connect = client.connect(listener.local_addr());
    let (mut accept, mut accepted) = (listener.accept(), Vec::new());
    // Some of those that gave up may still be in the listener's queue.
    lab.until(|| {
        if let Some(endpoint) = accept.test() {
            accepted.push(endpoint.unwrap());
            accept = listener.accept();
        }
        connect.is_finished()
    });
    let endpoint = lab.side(&client, lab.ok(connect));
    lab.ok(endpoint.tag_send(2, b""));
    assert_eq!(lab.ok(server.tag_recv(TagPattern::ANY)).tag(), 2);
}

/// A9, P4.3.
fn a_dropped_connect_goes_on_while_it_has_a_handle_or_something_to_send<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let (a, Pending { request, listener, .. }) = lab.dial(&client, &server);
    drop(request);
    let b = lab.side(&server, lab.ok(listener.accept()));
    lab.ok(a.ready());
    lab.assert_works(&a, &b);

    let connect = client.connect(listener.local_addr());
    connect.endpoint().unwrap().stream_send(b"parting words").detach();
    drop(connect);
    let accepted = lab.ok(listener.accept());
    lab.assert_reads(&accepted, b"parting words");
    lab.assert_eof(&accepted);
}

/// A9.
fn a_dropped_connect_with_nothing_to_do_gives_up<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let listener = server.listen(LOOPBACK).unwrap();
    let connect = client.connect(listener.local_addr());
    let closed = connect.endpoint().unwrap().closed();
    let _waiting = lab.ok(listener.incoming());
    drop(connect);
    assert_ne!(lab.finish(closed).kind(), ErrorKind::TimedOut);
}

/// A10.
fn an_interrupted_accept_leaves_the_connection_for_the_next<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let idle = pending.server.listen(LOOPBACK).unwrap();
    for how in How::ALL {
        lab.cancel(idle.accept(), how);
        lab.cancel(idle.incoming(), how);
    }
    a.tag_send(1, b"early").detach();
    let (accept, incoming) = (pending.listener.accept(), pending.listener.incoming());
    lab.until(|| accept.is_finished());
    drop(accept);
    lab.until(|| incoming.is_finished());
    drop(incoming);
    lab.fails(pending.server.tag_recv(1).timeout(SOON), ErrorKind::TimedOut);
    assert!(!pending.request.is_finished());
    assert_same(&lab.ok(lab.answer(pending).tag_recv(1)), b"early");
}

/// P2.1, P2.4.
fn interrupting_a_wait_for_the_close_or_for_readiness_has_no_effect<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    for how in How::ALL {
        lab.cancel(a.ready(), how);
        assert!(lab.interrupt(a.closed(), how).is_none_or(|error| error.kind() == how.kind()));
    }
    lab.assert_works(&a, &lab.answer(pending));
}

/// P2.2: no request ends early, and all end with a peer that does nothing.
fn deadlines_pass_while_the_peer_is_frozen<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Heap, 2 * lab.large()));
    let source = pattern(0, window.len());
    let _frozen = lab.freeze(&b.worker);
    let deadline = lab.now() + 4 * SOON;
    let sends = [a.tag_send(1, source), a.stream_send(source), a.put(&window.key(), 0, source)];
    let sends = sends.map(|send| send.deadline(deadline));
    let get = a.get(&window.key(), 0, vec![0; 8]).deadline(deadline);
    let read = a.stream_recv(vec![0; 8]).deadline(deadline);
    lab.fails(a.tag_recv(1).deadline(deadline), ErrorKind::TimedOut);
    assert!(lab.now() >= deadline);
    for send in sends {
        lab.fails(send, ErrorKind::TimedOut);
    }
    lab.fails(get, ErrorKind::TimedOut);
    lab.fails(read, ErrorKind::TimedOut);
    lab.fails(a.flush().timeout(SOON), ErrorKind::TimedOut);
    lab.fails(a.close().timeout(SOON), ErrorKind::TimedOut);
}

/// P2.2.
fn a_later_deadline_replaces_an_earlier_one<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let extended = [NEVER, Duration::MAX].map(|it| b.tag_recv(1).timeout(SOON).timeout(it));
    lab.fails(b.tag_recv(1).timeout(NEVER).timeout(2 * SOON), ErrorKind::TimedOut);
    for receive in extended {
        lab.ok(a.tag_send(1, b""));
        lab.ok(receive);
    }
}

/// P2.1, P3.1.
fn an_abort_that_comes_too_late_changes_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for how in How::OBSERVED {
        let receive = b.tag_recv(1).timeout(NEVER);
        let stale = receive.abort_handle();
        let send = a.tag_send(1, pattern(0, a.eager() + 1));
        lab.until(|| receive.is_finished() && send.is_finished());
        assert_same(&lab.interrupt(receive, how).unwrap().unwrap(), pattern(0, a.eager() + 1));
        lab.interrupt(send, how).unwrap().unwrap();

        // This one probably takes the place in the worker that the handle names.
        let mut next = b.tag_recv(1);
        stale.abort();
        assert!(!next.is_finished());
        next.abort();
        next.abort();
        failed(next.test().unwrap(), ErrorKind::Aborted);
        assert!(next.test().is_none());
    }
}

/// P2.2, P3.5.
fn a_detached_send_keeps_its_deadline<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    a.tag_send(1, pattern(0, MIB)).timeout(SOON).detach();
    lab.fails(a.flush(), ErrorKind::TimedOut);
    lab.assert_no_message(&a, &b);
}

conformance!(
    an_interrupted_flush_lets_the_earlier_operations_go_on,
    the_next_flush_reports_what_an_interrupted_one_would_have,
    a_flush_that_failed_unseen_passes_its_error_on,
    an_aborted_close_ends_the_endpoint_by_force,
    a_dropped_close_goes_on,
    an_aborted_connect_ends_its_endpoint_and_not_the_listener,
    a_dropped_connect_goes_on_while_it_has_a_handle_or_something_to_send,
    a_dropped_connect_with_nothing_to_do_gives_up,
    an_interrupted_accept_leaves_the_connection_for_the_next,
    interrupting_a_wait_for_the_close_or_for_readiness_has_no_effect,
    deadlines_pass_while_the_peer_is_frozen,
    a_later_deadline_replaces_an_earlier_one,
    an_abort_that_comes_too_late_changes_nothing,
    a_detached_send_keeps_its_deadline,
);
