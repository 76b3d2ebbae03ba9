//! Flushes.

use crate::harness::*;

/// P5.3, T5.
fn after_a_flush_the_peer_has_everything_with_no_help_from_the_sender<M: Mode>(lab: &Lab<M>) {
    let (b, a) = lab.staged();
    for (len, store) in [0, 9, a.eager() + 1, 3 * MIB].into_iter().zip(STORES.iter().cycle()) {
        let bytes = pattern(len, len);
        let window = b.expose(b.blank(*store, len));
        let source = || a.copy(*store, bytes);
        let sends =
            [a.tag_send(1, source()), a.stream_send(source()), a.put(&window.key(), 0, source())];
        let get = a.get(&window.key(), 0, vec![0; len]);
        lab.ok(a.flush());
        let _frozen = lab.freeze(&a.worker);
        assert!(get.is_finished() && sends.iter().all(|send| send.is_finished()));
        let _sources = sends.map(|send| overwrite(lab.ok(send)));
        assert_same(&contents(&window), bytes);
        let (receive, read) = (b.tag_recv(1), b.stream_recv_exact(vec![0; len]));
        assert!(receive.is_finished() && read.is_finished());
        assert_same(&lab.ok(receive), bytes);
        assert_same(&lab.ok(read).0, bytes);
    }
}

/// P5.3.
fn a_flush_waits_for_a_frozen_peer_unless_nothing_was_sent<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let sends: [&dyn Fn() -> bool; 3] =
        [&|| a.try_tag_send(1, b"").unwrap(), &|| a.try_stream_send(b"x").unwrap(), &|| {
            lab.finish(a.stream_shutdown()).is_ok()
        }];
    for send in sends {
        let frozen = lab.freeze(&b.worker);
        lab.ok(a.flush());
        lab.until(send);
        let flush = a.flush();
        lab.fails(a.flush().timeout(SOON), ErrorKind::TimedOut);
        assert!(!flush.is_finished());
        drop(frozen);
        lab.ok(flush);
    }
}

/// T5.
fn a_flush_waits_for_a_message_that_does_not_fit_and_not_for_later_ones<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(MIB));
    let bytes = pattern(0, 2 * MIB);
    let flushes = [1, 2, 3].map(|tag| {
        a.tag_send(tag, bytes).detach();
        a.flush()
    });
    let [first, second, third] = flushes;
    assert_same(&lab.ok(b.tag_recv(2)), bytes);
    lab.assert_pending(&first, &a);
    lab.assert_pending(&second, &a);
    assert_same(&lab.ok(b.tag_recv(1)), bytes);
    lab.ok(first);
    lab.ok(second);
    lab.assert_pending(&third, &a);
    assert_same(&lab.ok(b.tag_recv(3)), bytes);
    lab.ok(third);
}

/// T5, P8.1.
fn a_flush_brings_in_more_messages_than_can_be_announced_at_once<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_announced(0));
    let bytes = |n| pattern(n, a.eager() + 1);
    (0..200).for_each(|n| a.tag_send(1, bytes(n)).detach());
    lab.ok(a.flush());
    a.force_close();
    (0..200).for_each(|n| assert_same(&lab.ok(b.tag_recv(1)), bytes(n)));
}

/// T5, A2: whatever a receive does to a message, the flush that waits for it ends.
fn a_flush_outlasts_a_receive_that_is_interrupted<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let receive = b.tag_recv_into(1, b.blank(Store::Library, case.len));
        a.tag_send(1, a.copy(case.store, bytes)).detach();
        let flush = a.flush();
        let ended = case.advance(&receive, [&a, &b]);
        let taken = lab.interrupt(receive, case.how).and_then(Result::ok);
        lab.ok(flush);
        let buffer = taken.map_or_else(|| lab.ok(b.tag_recv(1)).into_buffer(), |it| it.buffer);
        assert_same(&buffer, bytes);
        ended
    });
}

/// T5, T3: nor does a truncation that nobody has looked at hold it up.
fn a_flush_outlasts_a_receive_that_is_too_small<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, MIB);
    for seen in [true, false] {
        let short = b.tag_recv_into(1, vec![0; 8]);
        a.tag_send(1, bytes).detach();
        lab.ok(a.flush());
        if seen {
            lab.fails(short, ErrorKind::Truncated);
        } else {
            drop(short);
            assert_same(&lab.ok(b.tag_recv(1)), bytes);
        }
        lab.assert_no_message(&a, &b);
    }
}

/// T6, P5.3.
fn a_flush_does_not_hide_that_a_message_was_refused<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_message(64 * KIB));
    let receive = b.tag_recv(1);
    let (send, flush) = (a.tag_send(1, pattern(0, 64 * KIB + 1)), a.flush());
    for _ in 0..3 {
        lab.sync(&a, &b);
    }
    lab.fails(receive, ErrorKind::TooLarge);
    lab.fails(send, ErrorKind::TooLarge);
    lab.fails(flush, ErrorKind::TooLarge);
}

/// P3.5.
fn a_detached_failure_is_reported_once_by_the_next_flush_or_close<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_message(64 * KIB));
    let window = b.expose(b.blank(Store::Library, 8));
    let refused_send = || {
        b.tag_recv(1).detach();
        a.tag_send(1, pattern(0, MIB)).detach();
    };
    let faults: [(&dyn Fn(), _, _); 4] = [
        (&|| a.get(&unknown_key(), 0, vec![0]).detach(), ErrorKind::InvalidKey, "get"),
        (&|| a.put(&unknown_key(), 0, pattern(0, MIB)).detach(), ErrorKind::InvalidKey, "put"),
        (&|| a.put(&window.key(), 8, b"x").detach(), ErrorKind::OutOfBounds, "put"),
        (&refused_send, ErrorKind::TooLarge, "tagged send"),
    ];
    for (fault, kind, operation) in faults {
        let earlier = a.flush();
        fault();
        let (next, later) = (a.flush(), a.flush());
        lab.ok(earlier);
        assert_eq!(lab.fails(next, kind).operation(), Some(operation));
        lab.ok(later);
    }
    a.get(&unknown_key(), 0, vec![0]).detach();
    lab.fails(a.close(), ErrorKind::InvalidKey);
    assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::Closed);
}

/// R4: each of several flushes answers for its own puts.
fn a_stale_put_fails_only_the_first_flush_after_it<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Heap, 8));
    let flushes = [false, true, false, true, true, false].map(|stale| {
        a.put(&if stale { unknown_key() } else { window.key() }, 0, b"x").detach();
        (a.flush(), stale)
    });
    for (n, (flush, stale)) in flushes.into_iter().enumerate() {
        let kind = lab.finish(flush).err().map(|error| error.kind());
        assert_eq!(kind, stale.then_some(ErrorKind::InvalidKey), "flush {n}");
    }
}

/// P3.5, P5.3, R4.
fn a_flush_behind_a_close_does_not_take_its_failure<M: Mode>(lab: &Lab<M>) {
    for is_the_workers in [false, true] {
        let (a, _b) = lab.staged();
        a.put(&unknown_key(), 0, b"x").detach();
        let close = a.close();
        let flush = if is_the_workers { a.worker.flush() } else { a.flush() };
        lab.fails(close, ErrorKind::InvalidKey);
        lab.fails(flush, ErrorKind::InvalidKey);
    }
}

/// R4, with more unreported refusals than a target keeps apart.
fn no_stale_put_goes_unreported_however_many_flushes_wait<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Heap, 8));
    let post = |key: &ucp::Key| {
        a.put(key, 0, b"x").detach();
        a.flush()
    };
    let flushes: Vec<_> = (0..600).map(|_| (post(&window.key()), post(&unknown_key()))).collect();
    for (_, stale) in flushes {
        lab.fails(stale, ErrorKind::InvalidKey);
    }
    // Those that were dropped may have had an error to pass on.
    _ = lab.finish(a.flush());
    lab.ok(post(&window.key()));
}

/// P5.3, A1.
fn a_flush_ends_when_the_send_that_it_waits_for_is_aborted<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(MIB));
    for how in How::ALL {
        let too_large = a.tag_send(1, pattern(0, 2 * MIB));
        a.tag_send(2, pattern(1, 100 * KIB)).detach();
        let flush = a.flush();
        lab.assert_pending(&flush, &a);
        lab.cancel(too_large, how);
        lab.ok(flush);
        assert_same(&lab.ok(b.tag_recv(TagPattern::ANY)), pattern(1, 100 * KIB));
    }
}

conformance!(
    after_a_flush_the_peer_has_everything_with_no_help_from_the_sender,
    a_flush_waits_for_a_frozen_peer_unless_nothing_was_sent,
    a_flush_waits_for_a_message_that_does_not_fit_and_not_for_later_ones,
    a_flush_brings_in_more_messages_than_can_be_announced_at_once,
    a_flush_outlasts_a_receive_that_is_interrupted,
    a_flush_outlasts_a_receive_that_is_too_small,
    a_flush_does_not_hide_that_a_message_was_refused,
    a_detached_failure_is_reported_once_by_the_next_flush_or_close,
    a_stale_put_fails_only_the_first_flush_after_it,
    no_stale_put_goes_unreported_however_many_flushes_wait,
    a_flush_behind_a_close_does_not_take_its_failure,
    a_flush_ends_when_the_send_that_it_waits_for_is_aborted,
);
