//! All of a worker's peers share one libfabric endpoint, and must not notice each other.

use std::fs;
use std::time::{Duration, Instant};

use ucp::{ErrorKind, Request};

use crate::harness::case::{ANY_PORT, Build, Case, MIB};
use crate::harness::host::{Host, ping};
use crate::harness::{Test, fails_as, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(stopped_aborted_and_killed_peers_do_not_disturb_another),
        case!(a_stopped_peer_is_sent_one_window),
        case!(peers_come_and_go_beside_one_that_stays),
    ]
}

/// P2.4, P3.2, C14.
fn stopped_aborted_and_killed_peers_do_not_disturb_another<M: Build>(case: &Case) {
    let len = case.scaled(16 * MIB, 2 * MIB);
    let (worker, survivor) = (case.worker::<M>(), Host::start(case, len));
    let endpoint = survivor.connect(&worker);
    let mut seed = Host::SEED;
    let mut assert_undisturbed = || {
        let buffer = endpoint.get(&survivor.key, 0, vec![0; len]).wait().unwrap();
        pattern::check(&buffer, seed, 0);
        seed += 1;
        endpoint.put(&survivor.key, 0, pattern::fill(buffer, seed)).wait().unwrap();
        endpoint.flush().wait().unwrap();
        ping(&endpoint);
    };
    let mut hosts: Vec<_> = (0..case.scaled(3, 2)).map(|_| Host::start(case, len)).collect();
    let others: Vec<_> = hosts.iter().map(|host| host.connect(&worker)).collect();
    let mut puts = Vec::new();
    for (host, other) in hosts.iter().zip(&others) {
        other.get(&host.key, 0, vec![0; len]).wait().unwrap();
        ping(other);
        host.stop();
        puts.extend((0..8).map(|_| other.put(&host.key, 0, vec![0; len])));
    }
    assert_undisturbed();
    assert!(!puts.last().is_some_and(Request::is_finished));
    let aborted = puts.pop().unwrap();
    aborted.abort();
    fails_as(aborted.wait(), ErrorKind::Aborted);
    assert_undisturbed();
    hosts.iter_mut().for_each(|host| host.kill());
    assert_undisturbed();
    for other in others {
        assert_eq!(other.closed().wait().kind(), ErrorKind::PeerLost);
    }
    assert_undisturbed();
}

/// N15, C14. They are more than the addresses that are kept for peers that may come back, and on the
/// host, more of them are lost than one libfabric endpoint is kept for.
fn peers_come_and_go_beside_one_that_stays(case: &Case) {
    let (worker, host) = (case.builder().build().unwrap(), Host::start(case, 0));
    let (endpoint, listener) = (host.connect(&worker), worker.listen(ANY_PORT).unwrap());
    let epolls = || {
        let links = fs::read_dir("/proc/self/fd").unwrap().map(|it| fs::read_link(it?.path()));
        links.flatten().filter(|link| link.ends_with("anon_inode:[eventpoll]")).count()
    };
    let with_one = epolls();
    for round in 0..case.scaled(90, 20) {
        let visitor = case.peer().builder().build().unwrap();
        let connect = visitor.connect(listener.local_addr());
        let (near, far) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
        far.tag_send(round, pattern::bytes(1000, round)).wait().unwrap();
        pattern::check(&near.tag_recv(round).wait().unwrap(), round, 0);
        if round % 8 == 0 {
            far.close().wait().unwrap()
        } else {
            far.force_close()
        }
        drop((far, visitor));
        near.tag_send(0, "it may be gone").detach();
        near.closed().wait();
        ping(&endpoint);
    }
    // The one that was replaced goes with its last lane.
    endpoint.close().wait().unwrap();
    let start = Instant::now();
    while epolls() > with_one {
        assert!(start.elapsed() < Duration::from_secs(20), "a libfabric endpoint stays open");
        worker.progress();
    }
}

/// N13. Each `try_` call leaves in a message of its own, until there is no room.
fn a_stopped_peer_is_sent_one_window(case: &Case) {
    // Other providers have shorter messages, or stop taking them sooner.
    let is_tcp = case.transport().has_provider("tcp");
    let window = if is_tcp { 2 * MIB } else { MIB };
    for (len, filled, limit) in [(8, "work_requests", 128), (16_000, "copied_bytes", window)] {
        let (worker, host) = (case.worker::<ucp::Local>(), Host::start(case, len));
        let endpoint = host.connect(&worker);
        let count = || {
            let counters = worker.transport_counters();
            counters.iter().find(|it| it.name == filled).unwrap().value as usize
        };
        host.stop();
        let (before, bytes) = (count(), vec![7; len]);
        for _ in 0..1000 {
            endpoint.try_put(&host.key, 0, &bytes).unwrap();
            worker.progress();
        }
        // What finds no room is packed meanwhile, up to 64 KiB, and a few messages only ask for room.
        let sent = count() - before;
        let least = if is_tcp { limit * 3 / 4 } else { 1 };
        assert!((least..limit * 9 / 8 + 8).contains(&sent), "{sent} {filled}");
        host.resume();
        endpoint.flush().wait().unwrap();
    }
}
