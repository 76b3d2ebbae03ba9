//! Atomics from several processes at once.

use std::collections::BTreeSet;
use std::thread;

use ucp::{Access, Atomic, Key};

use crate::harness::case::{ANY_PORT, Case, Transport};
use crate::harness::child::{self, Child};
use crate::harness::{Test, eventually};

pub fn tests() -> Vec<Test> {
    vec![
        case!(contended_atomics_add_up_exactly).each_memory().only(Transport::is_shm),
        case!(contended_atomics_add_up_exactly).only(Transport::is_verbs),
    ]
}

/// R8. Everyone goes on until the slowest has had its share, so that they do contend.
fn contended_atomics_add_up_exactly(case: &Case) {
    let names = transports(case);
    let worker = case.builder().transports(BTreeSet::from_iter(names)).build().unwrap();
    let window = worker.expose(case.buffer(&worker, 32), Access::ReadWrite).unwrap();
    let listener = worker.listen(ANY_PORT).unwrap();
    let start = |name: &&str| {
        let peer = Child::spawn(case, contend);
        peer.tell(name);
        peer.tell(listener.local_addr());
        let endpoint = listener.accept().wait().unwrap();
        assert_eq!(endpoint.transport(), Some(*name));
        (peer, endpoint)
    };
    let peers: Vec<_> = names.iter().map(start).collect();
    for (_, endpoint) in &peers {
        endpoint.tag_send(1, window.key().to_bytes()).wait().unwrap();
    }
    let read = |offset| window.atomic(offset, Atomic::Or(0_u64)).unwrap();
    let mut rounds = 0;
    eventually("every peer has had its share", || {
        for _ in 0..1000 {
            window.atomic(WIDE, Atomic::Add(1_u64)).unwrap();
            window.atomic(NARROW, Atomic::Add(1_u32)).unwrap();
            rounds += 1;
        }
        (read(SATED) == peers.len() as u64).then_some(())
    });
    let own = rounds;
    rounds += peers.iter().map(|(peer, _)| peer.hear::<u64>()).sum::<u64>();
    assert_eq!([read(WIDE), read(SWAPPED)], [rounds, rounds - own]);
    assert_eq!(window.atomic(NARROW, Atomic::Or(0_u32)).unwrap(), rounds as u32);
    peers.into_iter().for_each(|(peer, _endpoint)| peer.finish());
}

/// Adds one to each of three words in each round, and tells how many rounds it made.
fn contend(case: &Case) {
    let (name, address) = (child::hear::<String>(), child::hear::<String>());
    let worker = case.builder().transports([name]).build().unwrap();
    let endpoint = worker.connect(&address).wait().unwrap();
    let key = Key::from_bytes(&endpoint.tag_recv(1).wait().unwrap()).unwrap();
    let fetch =
        |offset, atomic: Atomic<u64>| endpoint.fetch_atomic(&key, offset, atomic).wait().unwrap();
    let (mut rounds, mut last) = (0_u64, None);
    while fetch(SATED, Atomic::Or(0)) < transports(case).len() as u64 {
        let found = Some(fetch(WIDE, Atomic::Add(1)));
        assert!(found > last);
        last = found;
        endpoint.atomic(&key, NARROW, Atomic::Add(1_u32)).detach();
        // Against faster peers it may never win, so it then adds instead.
        let expected = fetch(SWAPPED, Atomic::Or(0));
        if fetch(SWAPPED, Atomic::CompareSwap { expected, new: expected + 1 }) != expected {
            fetch(SWAPPED, Atomic::Add(1));
        }
        rounds += 1;
        if rounds == case.scaled(200, 15) {
            fetch(SATED, Atomic::Add(1));
        }
        if rounds % 256 == 0 {
            // There may be fewer cores than processes.
            thread::yield_now();
        }
    }
    endpoint.flush().wait().unwrap();
    child::tell(rounds);
}

/// One for each peer.
fn transports(case: &Case) -> &'static [&'static str] {
    case.scaled(&["shm", "shm", "tcp", "tcp"][..], &["verbs", "shm", "tcp"])
}

// Where the words are.
const WIDE: usize = 0;
const NARROW: usize = 12;
const SWAPPED: usize = 16;
/// How many peers have had their share.
const SATED: usize = 24;
