//! Aborting, timing out, dropping and detaching tagged sends and receives.

use crate::harness::*;

/// A1, P2.1 to P2.4, P5.1.
fn a_send_that_is_interrupted_at_any_stage_arrives_whole_or_not_at_all<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let mut withdrawn = 0;
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let receive = b.tag_recv_into(1, b.blank(case.store, case.len));
        let send = a.tag_send(1, a.copy(case.store, bytes));
        let ended = case.advance(&send, [&b, &a]);
        let (arrives, _source) = match lab.interrupt(send, case.how) {
            None => (ended.then_some(true), None),
            Some(Ok(source)) => (Some(true), Some(overwrite(source))),
            Some(result) => {
                let failure = failed(result, case.how.kind());
                let known = failure.outcome() == Outcome::Withdrawn;
                assert!(known || failure.outcome() == Outcome::Unknown, "{failure:?}");
                (known.then_some(false), Some(reuse(failure)))
            }
        };
        lab.ok(a.flush());
        match lab.interrupt(receive, How::Abort).unwrap() {
            Ok(received) => {
                assert_ne!(arrives, Some(false), "a withdrawn message arrived");
                assert_same(received.bytes(), bytes);
            }
            Err(failure) => {
                assert_ne!(arrives, Some(true), "a message that was sent is lost: {failure:?}");
                assert!(matches!(failure.kind(), ErrorKind::AbortedByPeer | ErrorKind::Aborted));
                withdrawn += 1;
            }
        }
        lab.assert_no_message(&a, &b);
        ended
    });
    assert!(withdrawn > 0);
}

/// A2, P2.1 to P2.4, P5.2.
fn a_receive_that_is_interrupted_at_any_stage_gives_its_message_back<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let mut cut_in_flight = false;
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let receive = a.tag_recv_into(1, a.blank(case.store, case.len));
        let send = b.tag_send(1, b.copy(case.store, bytes));
        let ended = case.advance(&receive, [&a, &b]);
        match lab.interrupt(receive, case.how) {
            Some(Ok(received)) => assert_same(received.bytes(), bytes),
            result => {
                let returned = result.map(|result| {
                    let failure = failed(result, case.how.kind());
                    assert_eq!(failure.outcome(), Outcome::Withdrawn);
                    let buffer = failure.into_buffer().unwrap();
                    cut_in_flight |= is_partly_written(&buffer);
                    overwrite(buffer)
                });
                let again = lab.ok(a.tag_recv_into(1, a.blank(Store::Library, case.len)));
                assert_same(again.bytes(), bytes);
                assert_all(returned.as_deref().unwrap_or_default(), REUSED);
            }
        }
        lab.ok(send);
        lab.assert_no_message(&b, &a);
        ended
    });
    assert!(cut_in_flight || lab.has_threads(), "no abort came in the middle of a transfer");
}

/// A2, P5.2.
fn a_library_sized_receive_gives_its_message_back_too<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let receive = a.worker.tag_recv(1);
        let send = b.tag_send(1, b.copy(case.store, bytes));
        let ended = case.advance(&receive, [&a, &b]);
        match lab.interrupt(receive, case.how) {
            Some(Ok(message)) => assert_same(&message, bytes),
            _ if case.seed.is_multiple_of(2) => assert_same(&lab.ok(a.tag_recv(1)), bytes),
            _ => {
                let again = a.tag_recv_into(1, a.blank(Store::Library, case.len + 1));
                assert_holds(&lab.ok(again).buffer, bytes);
            }
        }
        lab.ok(send);
        lab.assert_no_message(&b, &a);
        ended
    });
}

/// A1, T2.
fn an_unmatched_send_is_withdrawn_from_between_its_neighbours<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let bytes = |n| pattern(n, a.eager() + 1);
    for (how, seen) in How::ALL.into_iter().flat_map(|how| [(how, true), (how, false)]) {
        let [before, unwanted, after] = [0, 1, 2].map(|n| a.tag_send(1, bytes(n)));
        if seen {
            lab.sync(&a, &b);
        }
        if let Some(failure) = lab.cancel(unwanted, how) {
            assert_eq!(failure.outcome(), Outcome::Withdrawn);
        }
        lab.sync(&a, &b);
        for (n, send) in [(0, before), (2, after)] {
            assert_same(&lab.ok(b.tag_recv(1)), bytes(n));
            lab.ok(send);
        }
        lab.ok(a.flush());
    }
}

/// A1, C1.
fn a_send_that_waits_for_the_connection_is_withdrawn<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    for (n, how) in (0..).zip(How::ALL) {
        let unwanted = a.tag_send(99, b"unwanted");
        a.tag_send(n, b"").detach();
        assert!(lab.cancel(unwanted, how).is_none_or(|it| it.outcome() == Outcome::Withdrawn));
    }
    let b = lab.answer(pending);
    for n in 0..5 {
        assert_eq!(lab.ok(b.tag_recv(TagPattern::ANY)).tag(), n);
    }
    lab.assert_no_message(&a, &b);
}

/// A1, P8.1.
fn a_send_that_is_out_of_credit_is_withdrawn<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0).max_announced(0));
    let sends: Vec<_> = (0..1000).map(|n| a.tag_send(n, pattern(n as usize, 1000))).collect();
    lab.sync(&a, &b);
    let mut kept = Vec::new();
    for (n, send) in (0..).zip(sends) {
        if n >= 500 && n % 2 == 0 {
            let failure = lab.cancel(send, How::ALL[n as usize % 5]);
            assert!(failure.is_none_or(|it| it.outcome() == Outcome::Withdrawn));
        } else {
            send.detach();
            kept.push(n);
        }
    }
    for n in kept {
        let message = lab.ok(b.tag_recv(TagPattern::ANY));
        assert_eq!(message.tag(), n);
        assert_same(&message, pattern(n as usize, 1000));
    }
    lab.assert_no_message(&a, &b);
}

/// A1, P2.3: a receiver that wakes up must not deliver what the sender wrote after its abort.
fn aborting_a_send_in_flight_fails_its_frozen_receive<M: Mode>(lab: &Lab<M>) {
    let (first, second) = lab.staged();
    for (store, how) in STORES.into_iter().flat_map(|it| How::ALL.map(|how| (it, how))) {
        // A socket's buffers grow with use, and must not come to hold the whole message.
        let (a, b) = lab.link(&first.worker, &second.worker);
        let window = b.expose(b.blank(Store::Library, 2 * lab.large()));
        let receive = b.tag_recv_into(1, window.range(0, window.len()).unwrap());
        let send = a.tag_send(1, a.copy(store, pattern(0, window.len())));
        lab.until(|| is_written(&window, 0));
        let _source = lab.cancel(send, how).map(reuse);
        let failure = lab.fails(receive, ErrorKind::AbortedByPeer);
        assert_eq!(failure.error().peer_addr(), b.peer_addr());
        lab.assert_no_message(&a, &b);
    }
}

/// A1: withdrawing returns the announcement's credit.
fn withdrawn_sends_use_nothing_up<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0).max_announced(0));
    let bytes = pattern(0, a.eager() + 1);
    for _ in 0..100 {
        let sends: Vec<_> = (0..50).map(|_| a.tag_send(1, bytes)).collect();
        lab.sync(&a, &b);
        drop(sends);
    }
    lab.assert_no_message(&a, &b);
    lab.assert_works(&a, &b);
}

/// A2, P2.3.
fn an_unmatched_receive_leaves_the_queue<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for how in How::ALL {
        let [before, unwanted, after] = [(); 3].map(|()| b.tag_recv_into(1, vec![BLANK]));
        let failure = lab.cancel(unwanted, how);
        for (byte, receive) in [(b"x", before), (b"y", after)] {
            lab.ok(a.tag_send(1, byte));
            assert_eq!(lab.ok(receive).buffer, byte);
        }
        assert!(failure.is_none_or(|it| it.into_buffer().unwrap() == [BLANK]));
    }
}

/// A2, T2.
fn messages_that_are_given_back_keep_their_places<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [0, 64, 65, a.eager(), a.eager() + 1, 100 * KIB] {
        let [first, second, third] = [(); 3].map(|()| b.tag_recv_into(1, vec![0; len]));
        (0..4).for_each(|n| a.tag_send(1, pattern(n, len)).detach());
        lab.ok(a.flush());
        drop((second, first, third));
        for n in 0..4 {
            assert_same(&lab.ok(b.tag_recv(1)), pattern(n, len));
        }
    }
}

/// A2.
fn a_message_that_is_given_back_goes_to_a_posted_receive<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [1, a.eager() + 1, lab.large()] {
        let (dropped, next) = (b.tag_recv_into(1, vec![0; len]), b.worker.tag_recv(1));
        let send = a.tag_send(1, pattern(0, len));
        lab.sync(&a, &b);
        drop(dropped);
        assert_same(&lab.ok(next), pattern(0, len));
        lab.ok(send);
    }
}

/// A2: a `select!` loop that drops its receive at every tick.
fn a_receive_that_is_dropped_after_every_turn_still_gets_a_large_message<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, lab.large());
    // A pool's range is a destination that costs nothing to make afresh.
    let pool = b.expose(b.blank(Store::Library, bytes.len()));
    for store in STORES {
        let sends = [1, 2, 3].map(|tag| a.tag_send(tag, a.copy(store, bytes)));
        lab.until(|| b.tag_recv(1).test().map(|it| assert_same(&it.unwrap(), bytes)).is_some());
        lab.until(|| {
            let result = b.tag_recv_into(2, vec![0; bytes.len()]).test();
            result.map(|it| assert_same(it.unwrap().bytes(), bytes)).is_some()
        });
        pool.write(0, pattern(1, bytes.len())).unwrap();
        lab.until(|| b.tag_recv_into(3, pool.range(0, bytes.len()).unwrap()).test().is_some());
        assert_same(&contents(&pool), bytes);
        for send in sends {
            lab.ok(send);
        }
    }
}

/// A1, A2.
fn both_sides_can_abort_the_same_message<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let receive = b.tag_recv_into(1, b.blank(case.store, case.len));
        let send = a.tag_send(1, a.copy(case.store, bytes));
        let ended = case.advance(&send, [&b, &a]);
        let taken = lab.interrupt(receive, case.how).and_then(Result::ok).map(|it| it.buffer);
        let sent = lab.interrupt(send, How::Abort).unwrap().map(overwrite);
        let outcome = sent.as_ref().err().map(|failure| failure.outcome());
        let _source = sent.map_err(reuse);
        lab.ok(a.flush());
        let left = lab.interrupt(b.tag_recv(1), How::Abort).unwrap().ok();
        let copies: Vec<_> = taken.as_deref().into_iter().chain(left.as_deref()).collect();
        copies.iter().for_each(|copy| assert_same(copy, bytes));
        match outcome {
            None => assert_eq!(copies.len(), 1),
            Some(Outcome::Withdrawn) => assert_eq!(copies.len(), 0),
            _ => assert!(copies.len() <= 1),
        }
        ended
    });
    lab.assert_works(&a, &b);
}

/// A1, T3.
fn a_message_can_be_withdrawn_from_a_truncation_that_has_not_been_seen<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for how in [How::Abort, How::Drop] {
        let short = b.tag_recv_into(1, vec![BLANK]);
        let send = a.tag_send(1, pattern(0, MIB));
        lab.until(|| short.is_finished());
        lab.cancel(send, How::Abort);
        lab.ok(a.flush());
        if let Some(result) = lab.interrupt(short, how) {
            assert_eq!(result.unwrap_err().into_buffer().unwrap(), [BLANK]);
        }
        lab.assert_no_message(&a, &b);
    }
}

/// P5.2.
fn a_detached_receive_consumes_one_message<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [8, a.eager() + 1] {
        b.tag_recv(1).detach();
        b.tag_recv_into(1, vec![0; len]).detach();
        b.tag_recv_into(1, vec![0; 1]).detach();
        let sends = [0, 1, 2, 3].map(|n| a.tag_send(1, pattern(n, len)));
        assert_same(&lab.ok(b.tag_recv(1)), pattern(3, len));
        for send in sends {
            lab.ok(send);
        }
    }
    lab.ok(b.flush());
}

conformance!(
    a_send_that_is_interrupted_at_any_stage_arrives_whole_or_not_at_all,
    a_receive_that_is_interrupted_at_any_stage_gives_its_message_back,
    a_library_sized_receive_gives_its_message_back_too,
    an_unmatched_send_is_withdrawn_from_between_its_neighbours,
    a_send_that_waits_for_the_connection_is_withdrawn,
    a_send_that_is_out_of_credit_is_withdrawn,
    aborting_a_send_in_flight_fails_its_frozen_receive,
    withdrawn_sends_use_nothing_up,
    an_unmatched_receive_leaves_the_queue,
    messages_that_are_given_back_keep_their_places,
    a_message_that_is_given_back_goes_to_a_posted_receive,
    a_receive_that_is_dropped_after_every_turn_still_gets_a_large_message,
    both_sides_can_abort_the_same_message,
    a_message_can_be_withdrawn_from_a_truncation_that_has_not_been_seen,
    a_detached_receive_consumes_one_message,
);
