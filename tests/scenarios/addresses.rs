//! Worker addresses between processes, and between hosts that are network namespaces.

use std::net::{IpAddr, SocketAddr, TcpListener};

use ucp::{Builder, ErrorKind, GenericWorker, Mode, Shared, WorkerAddress};

use crate::harness::case::{ANY_PORT, Build, Case, private_loopback};
use crate::harness::census::Census;
use crate::harness::child::{self, Child};
use crate::harness::exercise::exercise;
use crate::harness::network::{ip, join, leave_the_host};
use crate::harness::{Test, eventually, fails_as, mentions};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(the_port_is_open_from_the_first_address_until_the_drop).once(),
        each_worker!(peers_that_die_leave_nothing_behind)
            .only(|it| !it.is_rdma() && !it.has_provider("shm")),
        each_worker!(a_dropped_worker_closes_the_endpoints_that_it_kept),
        case!(an_address_does_not_lead_to_a_successor_at_its_port).once(),
        case!(hosts_with_the_same_dead_ends_find_each_other).once(),
    ]
}

/// C7, P9.1, P4.2.
fn the_port_is_open_from_the_first_address_until_the_drop<M: Build>(case: &Case) {
    let before = Census::take();
    let socket = TcpListener::bind(private_loopback()).unwrap().local_addr().unwrap();
    let worker = M::build(case.builder().bind(socket)).unwrap();
    let squatter = TcpListener::bind(socket).unwrap();
    fails_as(worker.address(), ErrorKind::Io);
    drop(squatter);
    let address = worker.address().unwrap();
    assert_eq!(address.socket_addrs(), [socket]);
    drop((worker.connect(&address).wait().unwrap(), worker));
    before.assert_restored();
    let error = fails_as(case.worker::<M>().connect(&address).wait(), ErrorKind::Unreachable);
    mentions(error, &["refused", &address.worker_id().to_string()]);
}

/// C9, P3.3.
fn peers_that_die_leave_nothing_behind<M: Build>(case: &Case) {
    let worker = M::build(case.builder().bind(ANY_PORT)).unwrap();
    let visit = || {
        let mut child = Child::spawn(case, |case| {
            let worker = case.worker::<Shared>();
            let endpoint = worker.connect(child::hear::<WorkerAddress>()).wait().unwrap();
            endpoint.stream_send("never read").detach();
            endpoint.tag_send(0, "").detach();
            child::await_parent();
        });
        child.tell(worker.address().unwrap());
        let id = worker.tag_recv(0).wait().unwrap().sender();
        assert!(worker.endpoint(id).is_some());
        child.kill();
        eventually("the endpoint is forgotten", || {
            worker.progress();
            worker.endpoint(id).is_none().then_some(())
        });
    };
    visit();
    let before = Census::take();
    visit();
    before.assert_restored();
}

/// C9, P5.5.
fn a_dropped_worker_closes_the_endpoints_that_it_kept<M: Build>(case: &Case) {
    let child = Child::spawn(case, |case| {
        let worker = M::build(case.builder().bind(ANY_PORT)).unwrap();
        child::tell(worker.address().unwrap());
        sender(&worker).tag_send(1, vec![7; 100_000]).detach();
    });
    let worker = case.worker::<Shared>();
    let endpoint = worker.connect(child.hear::<WorkerAddress>()).wait().unwrap();
    endpoint.tag_send(0, "").detach();
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::Closed);
    assert!(endpoint.tag_recv(1).wait().unwrap()[..] == [7; 100_000]);
    child.finish();
}

/// C8.
fn an_address_does_not_lead_to_a_successor_at_its_port(case: &Case) {
    let start = |socket: SocketAddr| {
        let child = Child::spawn(case, |case| {
            let worker = case.builder().bind(child::hear::<SocketAddr>()).build().unwrap();
            child::tell(worker.address().unwrap());
            child::await_parent();
        });
        child.tell(socket);
        (child.hear::<WorkerAddress>(), child)
    };
    let (old, mut first) = start(private_loopback());
    first.kill();
    let (new, second) = start(old.socket_addrs()[0]);
    let worker = case.worker::<Shared>();
    mentions(fails_as(worker.connect(&old).wait(), ErrorKind::Unreachable), &["another worker"]);
    assert_eq!(worker.connect(&new).wait().unwrap().peer_id(), Some(new.worker_id()));
    second.finish();
}

/// C7, C8. On the way to the one link that works, each host finds its own worker on loopback and at
/// the address that both have, and then a network that swallows packets.
fn hosts_with_the_same_dead_ends_find_each_other(case: &Case) {
    fn become_host(number: u8) {
        leave_the_host();
        ["dead", "end"].iter().for_each(|link| ip(&format!("link set {link} up")));
        ip("address add 198.51.100.1/24 dev dead");
        ip(&format!("address add 203.0.113.{number}/24 dev dead"));
    }
    fn meet(case: &Case, number: u8, swap: impl Fn(WorkerAddress) -> WorkerAddress) {
        ip(&format!("address add 192.0.2.{number}/24 dev wire"));
        ip("link set wire up");
        eventually("the link is up", || {
            let address = ucp::Worker::new().unwrap().address().unwrap();
            let own = IpAddr::from([192, 0, 2, number]);
            address.socket_addrs().iter().any(|it| it.ip() == own).then_some(())
        });
        for builder in [Builder::new(), Builder::new().bind("0.0.0.0:7000")] {
            let worker = builder.transports(["shm", "tcp"]).build().unwrap();
            let theirs = swap(worker.address().unwrap());
            assert_eq!(theirs.socket_addrs().len(), 4, "{theirs:?}");
            let outgoing = worker.connect(&theirs).wait().unwrap();
            outgoing.tag_send(0, "").detach();
            let incoming = sender(&worker);
            for endpoint in if number == 1 { [outgoing, incoming] } else { [incoming, outgoing] } {
                let peer = endpoint.peer_addr().unwrap().ip().to_string();
                assert_eq!(peer, format!("192.0.2.{}", 3 - number));
                assert_eq!(endpoint.peer_id(), Some(theirs.worker_id()));
                exercise(case, &worker, &endpoint);
                endpoint.close().wait().unwrap();
            }
        }
    }
    become_host(1);
    let child = Child::spawn(case, |case| {
        become_host(2);
        child::tell("apart");
        child::await_parent();
        meet(case, 2, |own| {
            child::tell(own);
            child::hear()
        });
    });
    join(&child);
    meet(case, 1, |own| {
        child.tell(own);
        child.hear()
    });
    child.finish();
}

/// The endpoint on which the next empty greeting comes.
fn sender<M: Mode>(worker: &GenericWorker<M>) -> ucp::Endpoint<M> {
    worker.endpoint(worker.tag_recv(0).wait().unwrap().sender()).unwrap()
}
