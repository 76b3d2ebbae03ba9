//! Probes, claims, synchronous sends, and aborting only what is unmatched.

use crate::harness::*;

/// T8, P3.2.
fn a_probe_describes_the_oldest_message_that_nothing_has_taken<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let odd = TagPattern::masked(1, 1);
    for (len, how) in [0, a.eager(), a.eager() + 1, 300 * KIB, 9].into_iter().zip(How::ALL) {
        assert_eq!(b.try_tag_probe(TagPattern::ANY), None);
        lab.cancel(b.tag_probe(odd), how);
        let probes = [b.tag_probe(odd), b.worker.tag_probe(5)];
        let (receive, claim) = (b.tag_recv(1), b.tag_claim(3));
        let sends = [1, 2, 3, 5, 7].map(|tag| a.tag_send(tag, pattern(tag as usize, len)));
        let [seen, again] = probes.map(|probe| lab.ok(probe));
        assert_eq!((seen.tag, seen.len, seen.sender, again), (5, len, b.id(), seen));
        lab.until(|| b.worker.try_tag_probe(7).is_some());
        assert_eq!((b.try_tag_probe(odd), lab.ok(b.tag_probe(odd))), (Some(seen), seen));
        assert!(len <= a.eager() || !sends[3].is_finished(), "a probe moves no bytes");

        // What is given back can be seen again.
        let probes = [1, 3].map(|tag| b.tag_probe(tag));
        assert!(!probes.iter().any(|probe| probe.is_finished()));
        drop((receive, claim));
        assert_eq!(probes.map(|probe| lab.ok(probe).tag), [1, 3]);
        for (tag, send) in [1, 2, 3, 5, 7].into_iter().zip(sends) {
            assert_same(&lab.ok(b.tag_recv(TagPattern::ANY)), pattern(tag, len));
            lab.ok(send);
        }
    }
    lab.ok(a.tag_send(1, b"left"));
    let (bound, any) = (b.tag_probe(2), b.worker.tag_probe(2));
    lab.ok(a.close());
    lab.fails(bound, ErrorKind::Closed);
    assert_eq!(lab.ok(b.tag_probe(1)).len, 4);
    assert!(!any.is_finished());
}

/// T9, T2, T3, A2, P5.2, C6.
fn a_claim_keeps_its_message_from_receives_until_it_is_dropped<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    let (a, b) = lab.link(&worker, &worker);
    for (len, how) in [1, a.eager(), a.eager() + 1, 300 * KIB, 65].into_iter().zip(How::ALL) {
        assert!(b.try_tag_claim(1).is_none());
        lab.cancel(b.tag_claim(1), how);
        let (first, receive) = (worker.tag_claim(1), b.tag_recv(1));
        let sends = [0, 1, 2, 3, 4, 5].map(|n| a.tag_send(1, pattern(n, len)));
        assert_same(&lab.ok(receive), pattern(1, len));
        lab.until(|| worker.usage().unexpected_messages == 4);
        let [first, third, fourth] =
            [lab.ok(first), lab.ok(b.tag_claim(1)), worker.try_tag_claim(1).unwrap()];
        let envelope = first.envelope();
        assert_eq!((envelope.tag, envelope.len, envelope.sender), (1, len, b.id()));

        b.tag_claim(1).detach();
        drop((fourth.recv_into(vec![0; len]), b.tag_claim(1), first, third.recv()));
        let [first, third, fourth, fifth] = [(); 4].map(|()| b.try_tag_claim(1).unwrap());
        assert_same(&lab.ok(fourth.recv()), pattern(3, len));
        assert_holds(&lab.ok(first.recv_into(vec![BLANK; len + 1])).buffer, pattern(0, len));
        lab.fails(third.recv_into(vec![BLANK; len - 1]), ErrorKind::Truncated);
        fifth.recv().detach();

        let (last, posted) = (lab.ok(b.tag_claim(1)), b.tag_recv(1));
        assert!(!posted.is_finished());
        drop(last);
        assert_same(&lab.ok(posted), pattern(5, len));
        for send in sends {
            lab.ok(send);
        }
    }
    lab.assert_closes_clean(&a, &b);
}

/// T9, A1, P3.1, P5.3, P8.1.
fn a_claimed_message_is_lost_with_its_sender_unless_its_bytes_have_come<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.manual(), lab.worker());
    for kind in [ErrorKind::AbortedByPeer, ErrorKind::PeerLost] {
        let (a, b) = lab.link(&client, &server);
        // A list moves only with its sender's help.
        let long = [pattern(0, 100 * KIB); 2];
        a.tag_send(1, long).detach();
        let flushed = lab.ok(b.tag_claim(1));
        lab.ok(a.flush());
        let sends = [2, 3, 4].map(|tag| a.tag_send(tag, long));
        let active = a.am_send(1, b"header", long);
        let [idle, dropped, moving] = [2, 3, 4].map(|tag| lab.ok(b.tag_claim(tag)));
        let taken = lab.ok(b.am_recv(1));

        let frozen = lab.freeze(&client);
        let moving = moving.recv();
        if kind == ErrorKind::PeerLost {
            a.force_close();
        }
        drop((active, sends, frozen));
        assert_eq!(lab.fails(moving, kind).peer_addr(), b.peer_addr());
        assert_eq!(
            lab.fails(idle.recv_into(vec![0; MIB]), kind).error().peer_addr(),
            b.peer_addr()
        );
        assert_eq!(taken.header(), b"header");
        lab.fails(taken.recv(), kind);
        drop(dropped);
        assert_eq!(b.try_tag_probe(TagPattern::ANY), None);
        assert_same(&lab.ok(flushed.recv()), &long.concat());
        b.force_close();
        assert_eq!(server.usage(), ucp::Usage::default());
    }
}

/// T9, A2, P3.1, P4.3, O1.
fn the_receive_of_a_claimed_message_is_a_request_of_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (b, a) = lab.staged();
    let long = [pattern(0, 100 * KIB); 2];
    let sends = [a.tag_send(1, long), a.am_send(1, b"", long)];
    lab.sync(&a, &b);
    let frozen = lab.freeze(&a.worker);
    let before = b.counters().failures;
    for how in How::OBSERVED {
        let tagged = lab.cancel(lab.ok(b.worker.tag_claim(1)).recv(), how).unwrap();
        let active = lab.cancel(lab.ok(b.worker.am_recv(1)).recv(), how).unwrap();
        assert_eq!([tagged.peer_addr(), active.peer_addr()], [b.peer_addr(); 2]);
    }
    assert_eq!(b.counters().failures - before, 8);

    let (tagged, active) = (lab.ok(b.tag_claim(1)).recv(), lab.ok(b.am_recv(1)).recv());
    drop((b, frozen));
    assert_same(&lab.ok(tagged), &long.concat());
    assert_same(&lab.ok(active)[1], long[1]);
    for send in sends {
        lab.ok(send);
    }
    assert_eq!(lab.finish(a.closed()).kind(), ErrorKind::Closed);
}

/// T10, T2, T3, P5.3.
fn a_synchronous_send_ends_only_with_a_receive<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [0, 9, a.eager(), a.eager() + 1, 300 * KIB] {
        let bytes = pattern(len, len);
        let posted = b.tag_recv_into(1, vec![BLANK; len + 1]);
        lab.ok(a.tag_send_sync(1, bytes));
        assert_holds(&lab.ok(posted).buffer, bytes);

        a.tag_send(1, b"before").detach();
        let send = a.tag_send_sync(1, bytes.split_at(len / 2));
        a.tag_send(1, b"after").detach();
        let flush = a.flush();
        assert_same(&lab.ok(b.tag_recv(1)), b"before");
        assert_eq!(lab.ok(b.tag_probe(1)).len, len);
        drop(lab.ok(b.tag_claim(1)));
        let claim = lab.ok(b.tag_claim(1));
        assert_same(&lab.ok(b.tag_recv(1)), b"after");
        lab.assert_pending(&send, &a);
        assert!(!flush.is_finished());
        assert_same(&lab.ok(claim.recv()), bytes);
        lab.ok(send);
        lab.ok(flush);

        let send = a.tag_send_sync(1, (bytes, "x"));
        lab.fails(b.tag_recv_into(1, vec![BLANK; len]), ErrorKind::Truncated);
        lab.ok(send);
    }
    a.tag_send_sync(1, b"last").detach();
    let close = a.close();
    lab.ok(b.tag_probe(1));
    lab.assert_pending(&close, &b);
    assert_same(&lab.ok(b.tag_recv(1)), b"last");
    lab.ok(close);
    lab.assert_closes_clean(&a, &b);
}

/// T10, A1, C4, P3.2, P5.4.
fn a_synchronous_send_can_be_withdrawn_and_fails_with_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (len, how) in [9, a.eager() + 1].into_iter().flat_map(|it| How::ALL.map(|how| (it, how))) {
        let send = a.tag_send_sync(1, a.copy(Store::Library, pattern(0, len)));
        lab.ok(b.tag_probe(1));
        let _source = lab.cancel(send, how).map(reuse);
        lab.ok(a.flush());
        assert_eq!(b.try_tag_probe(1), None);
    }
    let send = a.tag_send_sync(1, b"unwanted");
    lab.ok(b.tag_probe(1));
    b.close().detach();
    lab.fails(send, ErrorKind::Closed);
    lab.assert_closes_clean(&b, &a);

    let (a, b) = lab.pair();
    let send = a.tag_send_sync(1, b"whole");
    lab.ok(b.tag_probe(1));
    b.force_close();
    lab.fails(send, ErrorKind::PeerLost);
    let server = b.worker.clone();
    drop(b);
    assert_same(&lab.ok(server.tag_recv(1)), b"whole");
}

/// T11, P2.4.
fn only_what_is_unmatched_is_aborted_on_request<M: Mode>(lab: &Lab<M>) {
    let withdrawn = |error: &ucp::Error| assert_eq!(error.outcome(), Outcome::Withdrawn);
    let (a, pending) = lab.dial(&lab.worker(), &lab.manual());
    let bytes = pattern(0, 100 * KIB);
    let send = |kind| match kind {
        0 => a.tag_send(1, bytes),
        1 => a.tag_send_sync(1, bytes),
        2 => a.tag_send_sync(1, &bytes[..9]),
        _ => a.am_send(1, b"", bytes),
    };
    for queued in (0..4).map(send) {
        queued.abort_if_unmatched();
        withdrawn(lab.fails(queued, ErrorKind::Aborted).error());
    }
    let b = lab.answer(pending);
    lab.sync(&a, &b);

    let waits = (b.tag_recv(1), b.tag_claim(1), b.tag_probe(1), b.am_recv(1));
    waits.0.abort_if_unmatched();
    waits.1.abort_if_unmatched();
    waits.2.abort_if_unmatched();
    waits.3.abort_if_unmatched();
    withdrawn(&lab.fails(waits.0, ErrorKind::Aborted));
    withdrawn(&lab.fails(waits.1, ErrorKind::Aborted));
    withdrawn(&lab.fails(waits.2, ErrorKind::Aborted));
    withdrawn(&lab.fails(waits.3, ErrorKind::Aborted));

    for kind in 0..4 {
        let frozen = lab.freeze(&b.worker);
        let unmatched = send(kind);
        unmatched.abort_if_unmatched();
        assert!(!unmatched.is_finished(), "only the peer can tell");
        drop(frozen);
        withdrawn(lab.fails(unmatched, ErrorKind::Aborted).error());
        assert_eq!(b.worker.usage().unexpected_messages, 0);

        let (claim, take) = (b.tag_claim(1), b.am_recv(1));
        let matched = send(kind);
        matched.abort_if_unmatched();
        lab.assert_pending(&matched, &a);
        let into = vec![BLANK; bytes.len()];
        let received = if kind == 3 {
            let receive = lab.ok(take).recv_into(into);
            receive.abort_if_unmatched();
            lab.ok(receive)
        } else {
            let receive = lab.ok(claim).recv_into(into);
            receive.abort_if_unmatched();
            lab.ok(receive)
        };
        assert_same(received.bytes(), lab.ok(matched));
    }

    let read = b.stream_recv(vec![0]);
    read.abort_if_unmatched();
    lab.ok(a.stream_send(b"x"));
    lab.ok(read);
    lab.assert_closes_clean(&a, &b);
}

conformance!(
    a_probe_describes_the_oldest_message_that_nothing_has_taken,
    a_claim_keeps_its_message_from_receives_until_it_is_dropped,
    a_claimed_message_is_lost_with_its_sender_unless_its_bytes_have_come,
    the_receive_of_a_claimed_message_is_a_request_of_its_endpoint,
    a_synchronous_send_ends_only_with_a_receive,
    a_synchronous_send_can_be_withdrawn_and_fails_with_its_endpoint,
    only_what_is_unmatched_is_aborted_on_request,
);
