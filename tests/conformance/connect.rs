//! Listening, connecting, accepting and rejecting.

use std::collections::BTreeSet;

use crate::harness::setup::Fabric;
use crate::harness::*;

/// C1, C2.
fn each_side_knows_the_other<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let address = pending.listener.local_addr();
    let incoming = lab.ok(pending.listener.incoming());
    assert_eq!(incoming.peer_id(), Some(a.worker.id()));
    assert_eq!(incoming.peer_addr(), a.local_addr());
    assert_eq!(incoming.transport(), Some(lab.fabric().transport()));
    let b = lab.side(&pending.server, incoming.accept());
    assert_eq!(lab.ok(pending.request).id(), a.id());
    assert_eq!((a.peer_addr(), b.local_addr()), (Some(address), Some(address)));
    assert_eq!(a.peer_id(), Some(b.worker.id()));
    assert_ne!(a.worker.id(), b.worker.id());
    assert_eq!((a.transport(), a.max_eager()), (b.transport(), b.max_eager()));
    let eager = match lab.fabric() {
        Fabric::Sim | Fabric::SimDirect | Fabric::SimRails => ucp_sim::TRAITS.eager,
        Fabric::Shm => 9 * KIB,
        Fabric::Verbs | Fabric::Striped | Fabric::Libfabric => 32 * KIB,
        Fabric::Epoll | Fabric::IoUring => 64 * KIB,
    };
    assert_eq!(a.eager(), eager);
}

/// C1.
fn operations_that_are_posted_early_go_out_in_order_once_accepted<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let server = pending.server.clone();
    let window = server.expose(pattern(0, 16).to_vec(), Access::ReadWrite).unwrap();
    let lens = [5, 100 * KIB, 0, 9];
    let sends =
        lens.map(|len| [a.tag_send(1, pattern(len, len)), a.stream_send(pattern(len, len))]);
    let (put, get) = (a.put(&window.key(), 0, b"put"), a.get(&window.key(), 8, vec![0; 8]));
    let (flush, reply) = (a.flush(), a.tag_recv(2));
    assert!(!a.try_tag_send(1, b"").unwrap() && !a.try_stream_send(b"").unwrap());
    assert!(!a.try_put(&window.key(), 0, b"x").unwrap());

    let incoming = lab.ok(pending.listener.incoming());
    lab.fails(server.tag_recv(TagPattern::ANY).timeout(4 * SOON), ErrorKind::TimedOut);
    assert!(!pending.request.is_finished() && !sends[0][0].is_finished());
    assert_same(&contents(&window), pattern(0, 16));

    let b = lab.side(&server, incoming.accept());
    b.tag_send(2, b"reply").detach();
    lab.ok(flush);
    assert!(sends.iter().flatten().all(|send| send.is_finished()) && put.is_finished());
    assert_same(&contents(&window)[..3], b"put");
    assert_same(&lab.ok(get), &pattern(0, 16)[8..]);
    assert_same(&lab.ok(reply), b"reply");
    for len in lens {
        assert_same(&lab.ok(b.tag_recv(1)), pattern(len, len));
        lab.assert_reads(&b, pattern(len, len));
    }
}

/// C3, P3.2, P8.4.
fn a_rejection_fails_the_connect_and_all_that_waits_for_it<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let listener = server.listen(LOOPBACK).unwrap();
    let long = format!("too long {}", "é".repeat(4 * KIB));
    for reason in [Some("no room today"), Some(&long), Some(""), None] {
        let connect = client.connect(listener.local_addr());
        let endpoint = connect.endpoint().unwrap();
        let (send, receive) = (endpoint.tag_send(1, vec![7]), endpoint.stream_recv(vec![0]));
        let incoming = lab.ok(listener.incoming());
        match reason {
            Some(reason) => incoming.reject(reason),
            None => drop(incoming),
        }
        let text = lab.fails(connect, ErrorKind::Rejected).to_string();
        let start = reason.unwrap_or_default().split('é').next().unwrap();
        assert!(text.contains(start) && text.len() < 2 * KIB, "{text}");
        let failure = lab.fails(send, ErrorKind::Rejected);
        assert_eq!(failure.outcome(), Outcome::Withdrawn);
        assert_eq!(failure.into_buffer().unwrap(), [7]);
        lab.fails(receive, ErrorKind::Rejected);
        lab.assert_refuses(&endpoint, &unknown_key(), ErrorKind::Rejected);
    }
    assert!(!server.tag_recv(TagPattern::ANY).is_finished());
}

/// C3.
fn an_address_where_nobody_listens_is_unreachable<M: Mode>(lab: &Lab<M>) {
    // A port that is bound but not listening cannot be taken by another test meanwhile.
    let (family, kind) = (rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM);
    let socket = rustix::net::socket(family, kind, None).unwrap();
    rustix::net::bind(&socket, &LOOPBACK.parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = std::net::TcpStream::from(socket.try_clone().unwrap()).local_addr().unwrap();
    let worker = lab.worker();
    let error = lab.fails(worker.connect(address), ErrorKind::Unreachable);
    assert_eq!((error.operation(), error.peer_addr()), (Some("connect"), Some(address)));
    failed(worker.listen("no port"), ErrorKind::InvalidInput);
}

/// P2.2.
fn a_connect_that_nobody_accepts_times_out<M: Mode>(lab: &Lab<M>) {
    let client = lab.worker_with(|it| it.connect_timeout(4 * SOON));
    let listener = lab.worker().listen(LOOPBACK).unwrap();
    let start = lab.now();
    let connect = client.connect(listener.local_addr());
    let send = connect.endpoint().map(|it| it.tag_send(1, b"")).unwrap();
    lab.fails(connect, ErrorKind::TimedOut);
    assert!(lab.now() - start >= 4 * SOON);
    lab.fails(send, ErrorKind::TimedOut);
}

/// C2, C3.
fn the_connecting_sides_order_picks_among_the_common_transports<M: Mode>(lab: &Lab<M>) {
    if lab.sim().is_some() {
        // It is its network's only transport.
        let (a, _b) = lab.pair();
        return assert_eq!((a.transport(), a.passed_over()), (Some("sim"), vec![]));
    }
    let worker = |list: &str| lab.worker_with(|it| it.transports(list.split(',')));
    let cases = [
        ("shm,tcp", "tcp,shm", "shm"),
        ("tcp,shm", "shm,tcp", "tcp"),
        ("shm,tcp", "tcp", "tcp"),
        ("tcp,shm", "shm", "shm"),
        ("tcp", "shm,tcp", "tcp"),
    ];
    for (ours, theirs, chosen) in cases {
        let (a, b) = lab.link(&worker(ours), &worker(theirs));
        for side in [&a, &b] {
            assert_eq!(side.transport(), Some(chosen));
            let others = side.passed_over();
            assert_eq!(others.len(), 3, "{others:?}");
            assert!(others.iter().all(|it| it.transport != chosen && !it.reason.is_empty()));
        }
        lab.assert_works(&a, &b);
    }
    for (ours, theirs) in [("shm", "tcp"), ("tcp", "shm")] {
        let (_, pending) = lab.dial(&worker(ours), &worker(theirs));
        let text = lab.fails(pending.request, ErrorKind::Incompatible).to_string();
        assert!(text.contains("shm") && text.contains("tcp"), "{text}");
    }
}

/// P4.4.
fn dropping_a_listener_rejects_those_waiting_and_keeps_its_endpoints<M: Mode>(lab: &Lab<M>) {
    let (a, Pending { request, listener, server }) = lab.dial(&lab.worker(), &lab.worker());
    let b = lab.side(&server, lab.ok(listener.accept()));
    lab.ok(request);
    let held = a.worker.connect(listener.local_addr());
    let incoming = lab.ok(listener.incoming());
    let waiting = a.worker.connect(listener.local_addr());
    let given_back = listener.accept();
    lab.until(|| given_back.is_finished());
    drop(given_back);
    let idle = server.listen(LOOPBACK).unwrap();
    let accept = idle.accept();
    let send = a.tag_send(1, pattern(0, MIB));

    drop((listener, idle));
    lab.fails(waiting, ErrorKind::Rejected);
    lab.fails(accept, ErrorKind::Closed);
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, MIB));
    lab.ok(send);
    let late = lab.side(&server, incoming.accept());
    lab.assert_works(&lab.side(&a.worker, lab.ok(held)), &late);
}

/// P4.4, A10.
fn a_connection_that_is_given_back_to_a_dropped_listener_is_rejected<M: Mode>(lab: &Lab<M>) {
    let (_, Pending { request, listener, .. }) = lab.dial(&lab.worker(), &lab.worker());
    let accept = listener.accept();
    lab.until(|| accept.is_finished());
    drop((listener, accept));
    lab.fails(request, ErrorKind::Rejected);
}

/// P8.4.
fn connections_past_the_backlog_are_rejected<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker_with(|it| it.backlog(2)));
    let listener = server.listen(LOOPBACK).unwrap();
    for _ in 0..2 {
        let mut connects: Vec<_> = (0..5).map(|_| client.connect(listener.local_addr())).collect();
        lab.until(|| connects.iter().filter(|it| it.is_finished()).count() == 3);
        for connect in connects.extract_if(.., |it| it.is_finished()) {
            lab.fails(connect, ErrorKind::Rejected);
        }
        let _accepted = [(); 2].map(|()| lab.side(&server, lab.ok(listener.accept())));
        for connect in connects {
            lab.side(&client, lab.ok(connect));
        }
    }
}

/// C1, P3.2.
fn accepting_a_peer_that_has_left_gives_an_endpoint_that_says_so<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let incoming = lab.ok(pending.listener.incoming());
    a.force_close();
    lab.fails(pending.request, ErrorKind::Aborted);
    lab.fails(incoming.accept().tag_recv(1), ErrorKind::PeerLost);
}

/// C1, S1: each client writes before it is accepted, in both directions between two workers.
fn many_connections_at_once_each_carry_only_their_own_data<M: Mode>(lab: &Lab<M>) {
    const EACH: usize = 30;
    let workers = [lab.worker(), lab.worker()];
    let listeners = workers.each_ref().map(|it| it.listen(LOOPBACK).unwrap());
    let dial = |n: usize| {
        let connect = workers[n % 2].connect(listeners[1 - n % 2].local_addr());
        let side = lab.side(&workers[n % 2], connect.endpoint().unwrap());
        side.tag_send(n as u64, b"").detach();
        side.stream_send(pattern(n, 3000)).detach();
        side
    };
    let _clients: Vec<_> = (0..2 * EACH).map(dial).collect();
    let mut seen = BTreeSet::new();
    for at in (0..2 * EACH).map(|n| n % 2) {
        let accepted = lab.side(&workers[at], lab.ok(listeners[at].accept()));
        let n = lab.ok(accepted.tag_recv(TagPattern::ANY)).tag() as usize;
        lab.assert_reads(&accepted, pattern(n, 3000));
        assert!(n % 2 != at && seen.insert(n));
    }
}

/// C6.
fn a_worker_can_run_every_operation_with_itself<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    let (a, b) = lab.link(&worker, &worker);
    assert_eq!((a.peer_id(), a.transport()), (Some(worker.id()), Some(lab.fabric().transport())));
    for (len, store) in [0, 9, lab.large()].into_iter().flat_map(|len| STORES.map(|it| (len, it))) {
        let bytes = pattern(len, len);
        a.tag_send(1, a.copy(store, bytes)).detach();
        let message = lab.ok(worker.tag_recv(1));
        assert_eq!(message.sender(), b.id());
        b.stream_send(message.into_buffer()).detach();
        let (buffer, _) = lab.ok(a.stream_recv_exact(a.blank(store, len)));
        let window = a.expose(a.blank(store, len));
        let buffer = overwrite(lab.ok(a.put(&window.key(), 0, buffer)));
        lab.ok(a.flush());
        assert_same(&lab.ok(b.get(&window.key(), 0, buffer)), bytes);
    }
    lab.ok(a.close());
    lab.assert_eof(&b);
}

conformance!(
    each_side_knows_the_other,
    operations_that_are_posted_early_go_out_in_order_once_accepted,
    a_rejection_fails_the_connect_and_all_that_waits_for_it,
    an_address_where_nobody_listens_is_unreachable,
    a_connect_that_nobody_accepts_times_out,
    the_connecting_sides_order_picks_among_the_common_transports,
    dropping_a_listener_rejects_those_waiting_and_keeps_its_endpoints,
    a_connection_that_is_given_back_to_a_dropped_listener_is_rejected,
    connections_past_the_backlog_are_rejected,
    accepting_a_peer_that_has_left_gives_an_endpoint_that_says_so,
    many_connections_at_once_each_carry_only_their_own_data,
    a_worker_can_run_every_operation_with_itself,
);
