//! Endpoints that end by force.

use crate::harness::setup::{Fabric, Setup};
use crate::harness::*;

/// C5, P3.1, P3.2, P1.1.
fn a_forced_close_ends_every_request_on_both_sides<M: Mode>(lab: &Lab<M>) {
    for kind in [ErrorKind::Aborted, ErrorKind::PeerLost] {
        let (a, b) = lab.link(&lab.worker(), &lab.manual_with(|it| it.memory_budget(0)));
        let window = b.expose(b.worker.alloc(24 * MIB).unwrap());
        let (key, buffer) = (window.key(), || vec![BLANK; MIB]);
        let transfers = [
            ("tagged send", a.tag_send(1, buffer())),
            ("stream send", a.stream_send(buffer())),
            ("put", a.put(&key, 0, vec![0; key.len()])),
            ("get", a.get(&key, 0, buffer())),
        ];
        let waits = [a.stream_shutdown(), a.flush(), a.ready()];
        let (receive, read) = (a.tag_recv_into(1, buffer()), a.stream_recv(buffer()));
        let closed = a.closed();
        if kind == ErrorKind::Aborted {
            a.force_close();
            assert!(a.is_closed() && transfers.iter().all(|(_, it)| it.is_finished()));
            assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::PeerLost);
        } else {
            b.force_close();
        }
        for (operation, request) in transfers {
            let (error, buffer) = lab.fails(request, kind).into_parts();
            assert_eq!((error.operation(), error.peer_addr()), (Some(operation), a.peer_addr()));
            let text = error.to_string();
            let parts = [operation, &a.peer_addr().unwrap().to_string(), a.transport().unwrap()];
            assert!(parts.iter().all(|part| text.contains(part)), "{text}");
            assert!(buffer.unwrap().len() >= MIB);
        }
        for request in waits {
            lab.fails(request, kind);
        }
        assert_all(&lab.fails(receive, kind).into_buffer().unwrap(), BLANK);
        assert_all(&lab.fails(read, kind).into_buffer().unwrap(), BLANK);
        assert_eq!(lab.finish(closed).kind(), kind);
        lab.assert_refuses(&a, &key, kind);
        lab.fails(a.flush(), kind);
        lab.fails(a.close(), kind);
    }
}

/// P5.4.
fn what_had_arrived_is_read_before_the_failure_is_reported<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let await_arrival = lab.prepare_arrival(&a, &b);
    let frozen = lab.freeze(&b.worker);
    // They leave together. One by one, TCP would keep most back until the first had been acknowledged.
    let obstacle = a.get(&unknown_key(), 0, vec![0]);
    a.fence();
    let sends: Vec<_> = (0..300).map(|n| a.tag_send(1, pattern(n, 50))).collect();
    let last = a.stream_send(b"last words");
    drop(obstacle);
    sends.into_iter().for_each(|send| _ = lab.ok(send));
    lab.ok(last);
    await_arrival();
    a.force_close();
    // A reply to an endpoint that is gone must not cost what is still to be read.
    b.tag_send(1, b"reply").detach();
    let receives: Vec<_> = (0..300).map(|_| b.tag_recv(1)).collect();
    drop(frozen);
    for (n, receive) in receives.into_iter().enumerate() {
        assert_same(&lab.ok(receive), pattern(n, 50));
    }
    lab.assert_reads(&b, b"last words");
    lab.fails(b.tag_recv(1), ErrorKind::PeerLost);
}

/// P3.4, P5.1, P2.3.
fn a_receive_from_any_peer_outlives_a_sender_that_is_lost_at_any_stage<M: Mode>(lab: &Lab<M>) {
    let (other, from_other) = lab.staged();
    let mut moved_on = 0;
    lab.sweep(other.eager(), &mut |case| {
        if case.how != How::Drop {
            return true;
        }
        let (a, b) = lab.link(&other.worker, &from_other.worker);
        let bytes = pattern(case.seed, case.len);
        let receive = b.worker.tag_recv_into(1, b.blank(case.store, case.len));
        let send = a.tag_send(1, a.copy(case.store, bytes));
        let ended = case.advance(&receive, [&a, &b]);
        a.force_close();
        let _source = lab.finish(send).map_or_else(reuse, overwrite);
        lab.finish(b.closed());
        if receive.is_finished() {
            assert_same(lab.ok(receive).bytes(), bytes);
        } else {
            moved_on += 1;
            lab.ok(other.tag_send(1, b"another"));
            let received = lab.ok(receive);
            assert_eq!((received.sender, received.bytes()), (from_other.id(), &b"another"[..]));
        }
        ended
    });
    assert!(moved_on > 0);
}

/// P3.4, T2.
fn a_receive_that_loses_its_message_keeps_its_place<M: Mode>(lab: &Lab<M>) {
    let (lost, from_lost) = lab.staged();
    let hub = &from_lost.worker;
    let (a, _b) = lab.link(&lab.worker(), hub);
    let window = from_lost.expose(from_lost.blank(Store::Library, 2 * lab.large()));
    let older = hub.tag_recv_into(1, window.range(0, window.len()).unwrap());
    let (bound, newer) = (from_lost.tag_recv(2), hub.tag_recv(TagPattern::ANY));
    let _sends = [1, 2].map(|tag| lost.tag_send(tag, pattern(0, window.len())));
    lab.until(|| is_written(&window, 0));
    lost.force_close();
    lab.fails(bound, ErrorKind::PeerLost);
    lab.ok(a.tag_send(1, b"first"));
    lab.ok(a.tag_send(1, b"next"));
    assert_eq!(lab.ok(older).len, 5);
    assert_same(&lab.ok(newer), b"next");
}

/// P5.3, P5.1.
fn a_lost_peers_whole_messages_stay_and_its_announced_ones_go<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    a.tag_send(1, pattern(1, MIB)).detach();
    lab.ok(a.flush());
    let _announced = a.tag_send(2, pattern(2, MIB));
    lab.ok(a.tag_send(3, b"eager"));
    lab.sync(&a, &b);
    a.force_close();
    assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::PeerLost);
    assert_same(&lab.ok(b.tag_recv(TagPattern::ANY)), pattern(1, MIB));
    assert_same(&lab.ok(b.worker.tag_recv(TagPattern::ANY)), b"eager");
    lab.fails(b.tag_recv(TagPattern::ANY), ErrorKind::PeerLost);
    assert!(!b.worker.tag_recv(TagPattern::ANY).is_finished());
}

/// P3.3, P3.2: direct access needs nothing of the peer, and must end with it all the same.
fn a_key_that_has_been_used_stops_working_with_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let window = b.expose(b.blank(Store::Library, 8));
    lab.resolve(&a, &window.key());
    b.force_close();
    lab.fails(a.get(&window.key(), 0, vec![0; 8]), ErrorKind::PeerLost);
    a.put(&window.key(), 0, b"late").detach();
    lab.fails(a.flush(), ErrorKind::PeerLost);
    assert_all(&lab.ok(window.revoke()), BLANK);
}

/// T2, P3.2: on the simulator, a long message is sure to need its sender.
#[test]
fn a_receive_whose_message_is_lost_takes_none_out_of_order() {
    Setup { fabric: Fabric::Sim, build: ucp::Builder::build_local, thread: false }.run(|lab| {
        let (a, b) = lab.pair();
        let (first, second) = (b.tag_recv(1), b.tag_recv(1));
        let _long = a.tag_send(1, pattern(0, a.eager() + 1));
        assert!(a.try_tag_send(1, b"second").unwrap() && a.try_tag_send(1, b"third").unwrap());
        a.force_close();
        lab.fails(first, ErrorKind::PeerLost);
        assert_same(&lab.ok(second), b"second");
        assert_same(&lab.ok(b.tag_recv(1)), b"third");
    });
}

/// P3.3, P3.2, P5.1: only the simulator can stall and kill a host within one process.
#[test]
fn a_stalled_host_is_not_dead_and_a_killed_one_is() {
    Setup { fabric: Fabric::Sim, build: ucp::Builder::build_local, thread: false }.run(|lab| {
        let ((a, b), sim) = (lab.pair(), lab.sim().unwrap());
        let (host, bytes) = (b.local_addr().unwrap().ip(), pattern(0, lab.large()));
        let window = a.expose(a.blank(Store::Library, bytes.len()));
        let start = || {
            window.write(0, &[BLANK]).unwrap();
            let receive = a.tag_recv_into(1, window.range(0, bytes.len()).unwrap());
            b.tag_send(1, bytes).detach();
            lab.until(|| is_written(&window, 0));
            receive
        };
        let receive = start();
        sim.stall(host, true);
        sim.advance(NEVER);
        lab.fails(a.tag_recv(2).timeout(SOON), ErrorKind::TimedOut);
        assert!(!receive.is_finished());
        sim.stall(host, false);
        lab.ok(receive);
        assert_same(&contents(&window), bytes);

        let receive = start();
        sim.kill(host);
        lab.fails(receive, ErrorKind::PeerLost);
    });
}

/// P3.2.
fn one_endpoints_failure_leaves_the_others_alone<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (doomed, peer) = lab.link(&a.worker, &b.worker);
    let window = b.expose(b.copy(Store::Library, pattern(0, 8)));
    let sends = [&a, &doomed].map(|side| {
        lab.resolve(side, &window.key());
        side.tag_send(1, pattern(0, MIB))
    });
    let id = peer.id();
    peer.force_close();
    drop(peer);
    lab.finish(doomed.closed());
    assert_same(&lab.ok(b.worker.tag_recv(1)), pattern(0, MIB));
    assert_eq!(sends.map(|send| lab.finish(send).is_ok()), [true, false]);
    assert_same(&lab.ok(a.get(&window.key(), 0, vec![0; 8])), pattern(0, 8));
    let (_c, successor) = lab.link(&a.worker, &b.worker);
    assert!(successor.id() != id && b.worker.endpoint(id).is_none());
}

conformance!(
    a_forced_close_ends_every_request_on_both_sides,
    what_had_arrived_is_read_before_the_failure_is_reported,
    a_receive_from_any_peer_outlives_a_sender_that_is_lost_at_any_stage,
    a_receive_that_loses_its_message_keeps_its_place,
    a_lost_peers_whole_messages_stay_and_its_announced_ones_go,
    a_key_that_has_been_used_stops_working_with_its_endpoint,
    one_endpoints_failure_leaves_the_others_alone,
);
