//! Connecting by worker address and with a pre-shared key, and the listener as a stream.

use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll, Waker};

use futures_lite::StreamExt;
use ucp::{Endpoint, GenericWorker, Listener, WorkerAddress};

use crate::harness::*;

/// C7, C9.
fn a_worker_is_reached_by_its_address_with_no_accept<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), reachable(lab));
    let address = server.address().unwrap();
    assert_eq!((address.worker_id(), &address), (server.id(), &server.address().unwrap()));
    let (a, b) = link(lab, &client, &server, &address);
    assert_eq!((a.peer_id(), b.peer_id()), (Some(server.id()), Some(client.id())));
    assert_eq!((a.peer_addr(), a.local_addr()), (b.local_addr(), b.peer_addr()));
    assert_eq!(a.transport(), Some(lab.fabric().transport()));
    lab.assert_works(&a, &b);

    let id = b.id();
    drop(b);
    lab.round_trip(&a);
    let b = lab.side(&server, server.endpoint(id).unwrap());
    lab.assert_works(&a, &b);
    lab.ok(b.close());
    assert_eq!(lab.finish(a.closed()).kind(), ErrorKind::Closed);
}

/// C9, P5.3.
fn an_endpoint_with_no_handle_is_forgotten_when_its_peer_goes<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), reachable(lab));
    for graceful in [true, false] {
        let (a, b) = link(lab, &client, &server, &server.address().unwrap());
        let (id, closed) = (b.id(), b.closed());
        drop(b);
        a.tag_send(1, b"last words").detach();
        lab.ok(if graceful { a.close() } else { a.flush() });
        a.force_close();
        let kind = if graceful { ErrorKind::Closed } else { ErrorKind::PeerLost };
        assert_eq!(lab.finish(closed).kind(), kind);
        assert!(server.endpoint(id).is_none());
        assert_same(&lab.ok(server.tag_recv(1)), b"last words");
    }
}

/// C6, C7.
fn a_worker_can_run_every_operation_with_its_own_address<M: Mode>(lab: &Lab<M>) {
    let worker = reachable(lab);
    let (a, b) = link(lab, &worker, &worker, &worker.address().unwrap());
    for (len, store) in [0, 9, a.eager() + 1].into_iter().flat_map(|len| STORES.map(|it| (len, it)))
    {
        let bytes = pattern(len, len);
        a.tag_send(1, a.copy(store, bytes)).detach();
        b.stream_send(lab.ok(worker.tag_recv(1)).into_buffer()).detach();
        let (buffer, _) = lab.ok(a.stream_recv_exact(a.blank(store, len)));
        let window = a.expose(a.blank(store, len));
        let buffer = overwrite(lab.ok(a.put(&window.key(), 0, buffer)));
        lab.ok(a.flush());
        assert_same(&lab.ok(b.get(&window.key(), 0, buffer)), bytes);
    }
    lab.ok(a.close());
    lab.assert_eof(&b);
}

/// C8.
fn what_is_not_the_worker_is_passed_over<M: Mode>(lab: &Lab<M>) {
    let (client, server, other) = (lab.worker(), reachable(lab), reachable(lab));
    let (address, sleeper) = (server.address().unwrap(), lab.manual());
    let listeners =
        [other.listen(LOOPBACK), other.listen_with_key(LOOPBACK, KEY), sleeper.listen(LOOPBACK)];
    let [open, keyed, silent] = listeners.each_ref().map(|it| it.as_ref().unwrap().local_addr());
    let (right, wrong) = (address.socket_addrs()[0], other.address().unwrap().socket_addrs()[0]);
    let _frozen = lab.freeze(&sleeper);

    let detour = leading_to(&address, &[wrong, silent, open, keyed, right, right]);
    let (a, b) = link(lab, &client, &server, &detour);
    assert_eq!((a.peer_id(), a.peer_addr()), (Some(server.id()), Some(right)));
    lab.assert_no_message(&a, &b);

    let astray = leading_to(&address, &[wrong, open, keyed]);
    let text = lab.fails(client.connect(astray), ErrorKind::Unreachable).to_string();
    assert_eq!(text.matches("another worker").count(), 3, "{text}");
    assert!(text.contains(&server.id().to_string()) && text.contains(&open.to_string()), "{text}");
    let connect = client.connect(leading_to(&address, &[silent, silent]));
    lab.fails(connect.timeout(SOON), ErrorKind::TimedOut);
}

/// C7, C10.
fn a_workers_port_lets_nobody_in_without_the_secret<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), reachable(lab));
    let address = server.address().unwrap();
    let mut forged = address.to_bytes();
    forged[SOCKETS_AT - 1] ^= 1;
    lab.fails(client.connect(WorkerAddress::from_bytes(&forged).unwrap()), ErrorKind::Rejected);
    lab.fails(client.connect(address.socket_addrs()[0]), ErrorKind::Rejected);
    link(lab, &client, &server, &address);
}

/// C10.
fn both_sides_need_the_same_key<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let (keyed, open) = (server.listen_with_key(LOOPBACK, KEY), server.listen(LOOPBACK));
    let (keyed, open) = (keyed.unwrap(), open.unwrap());
    let (accept, never) = (keyed.accept(), open.accept());
    for (connect, cause) in [
        (client.connect(keyed.local_addr()), "requires a pre-shared key"),
        (client.connect_with_key(keyed.local_addr(), "a guess"), "the pre-shared key is wrong"),
        (
            client.connect_with_key(keyed.local_addr(), format!("{KEY}\0")),
            "the pre-shared key is wrong",
        ),
        (client.connect_with_key(open.local_addr(), KEY), "the listener has none"),
    ] {
        let text = lab.fails(connect, ErrorKind::Rejected).to_string();
        assert!(text.contains(cause), "{text}");
    }
    assert!(!accept.is_finished() && !never.is_finished());
    let connect = client.connect_with_key(keyed.local_addr(), KEY);
    let b = lab.side(&server, lab.ok(accept));
    lab.assert_works(&lab.side(&client, lab.ok(connect)), &b);
}

/// C11, A10.
fn a_listener_is_a_stream_that_loses_no_connection<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let mut listener = server.listen(LOOPBACK).unwrap();
    let poll = |listener: &mut Listener<M>| -> Option<Endpoint<M>> {
        match listener.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(item) => Some(item.unwrap().unwrap()),
            Poll::Pending => None,
        }
    };
    for by_stream in [true, false, true] {
        assert!(poll(&mut listener).is_none());
        let connect = client.connect(listener.local_addr());
        let mut accepted = (!by_stream).then(|| lab.ok(listener.accept()));
        lab.until(|| {
            accepted = accepted.take().or_else(|| poll(&mut listener));
            accepted.is_some()
        });
        let (a, b) = (lab.side(&client, lab.ok(connect)), lab.side(&server, accepted.unwrap()));
        assert_eq!(a.local_addr(), b.peer_addr());
    }
    let earlier = listener.accept();
    assert!(poll(&mut listener).is_none());
    let connect = client.connect(listener.local_addr());
    lab.until(|| earlier.is_finished());
    // The connection passes to the stream, which is not polled again.
    drop((earlier, listener));
    lab.fails(connect, ErrorKind::Rejected);
}

fn reachable<M: Mode>(lab: &Lab<M>) -> GenericWorker<M> {
    lab.worker_with(|it| it.bind(LOOPBACK))
}

/// Connects, and gets the far end from a message that was posted meanwhile.
fn link<M: Mode>(
    lab: &Lab<M>,
    client: &GenericWorker<M>,
    server: &GenericWorker<M>,
    address: &WorkerAddress,
) -> Pair<M> {
    let connect = client.connect(WorkerAddress::from_bytes(&address.to_bytes()).unwrap());
    connect.endpoint().unwrap().tag_send(0, b"").detach();
    let a = lab.side(client, lab.ok(connect));
    (a, lab.side(server, server.endpoint(lab.ok(server.tag_recv(0)).sender()).unwrap()))
}

/// The address that the worker would have if these were its host's interfaces.
fn leading_to(address: &WorkerAddress, sockets: &[SocketAddr]) -> WorkerAddress {
    let mut bytes = [&address.to_bytes()[..SOCKETS_AT], &[sockets.len() as u8]].concat();
    for socket in sockets {
        let IpAddr::V4(ip) = socket.ip() else { panic!("the tests use IPv4") };
        bytes.extend([&[4][..], &ip.octets(), &socket.port().to_le_bytes()].concat());
    }
    WorkerAddress::from_bytes(&bytes).unwrap()
}

const SOCKETS_AT: usize = 37;
const KEY: &str = "what both sides know";

conformance!(
    a_worker_is_reached_by_its_address_with_no_accept,
    an_endpoint_with_no_handle_is_forgotten_when_its_peer_goes,
    a_worker_can_run_every_operation_with_its_own_address,
    what_is_not_the_worker_is_passed_over,
    a_workers_port_lets_nobody_in_without_the_secret,
    both_sides_need_the_same_key,
    a_listener_is_a_stream_that_loses_no_connection,
);
