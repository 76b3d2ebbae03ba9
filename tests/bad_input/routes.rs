//! Bad answers to a resolve: the gates and extents of a lease.

use ucp::{Atomic, Batch, ErrorKind, Piece};

use crate::direct;
use crate::harness::case::{Case, MIB, Transport};
use crate::harness::{Test, fails_as, heap};
use crate::victim::{Faulty, Victim};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_bad_map_costs_its_endpoint),
        case!(a_map_is_used_only_if_it_is_whole),
        case!(an_endless_map_takes_bounded_memory),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.3.
fn a_bad_map_costs_its_endpoint(case: &Case) {
    let victim = Victim::new(direct::builder(case));
    let (key, gated) = (victim.window.key(), |bytes| [gate(1), bytes].concat());
    for (what, bytes) in [
        ("extents before a gate", extents(&[[0, 0, 8]])),
        ("an extent of the window after the last", gated(extents(&[[0, 0, 8], [1, 0, 8]]))),
        ("an extent of a window far away", gated(extents(&[[u64::MAX, 0, 8]]))),
        ("an extent that ends beyond any address", gated(extents(&[[0, u64::MAX, 1]]))),
        ("extents whose lengths overflow", gated(extents(&[[0, 0, 1 << 63]; 2]))),
        ("a part of an extent", gated(EXTENTS.carrying(&[0], &[0; 40]))),
        ("too many extents in a frame", gated(extents(&[[0, 0, 1]; 2731]))),
        ("a gate for another slot", GATE.with(&[1, 1, 1, 8, 1])),
        ("a gate that is neither writable nor not", GATE.with(&[0, 2, 1, 8, 1])),
        ("a gate with a rail's key", GATE.carrying(&[0, 1, 1, 8, 1], &[0; 17])),
        ("extents for a slot far away", gated(EXTENTS.with(&[u64::MAX]))),
        ("a route with no rights", RESOLVED.with(&[0, 8, 0, 0, 0, 0, 0])),
        ("a route with unknown rights", RESOLVED.with(&[0, 8, 4, 0, 0, 0, 0])),
        ("bytes in answer to a resolve", gated(GET_DATA.carrying(&[0, 0], &[0; 8]))),
        ("a word in answer to a resolve", gated(FETCHED.with(&[0, 0]))),
    ] {
        eprintln!("{what}");
        let mut peer = victim.admit();
        let get = peer.endpoint.get(&key, 0, vec![0; 8]);
        let batch = peer.endpoint.put_batch(&Batch::from_iter([Piece::new(&key, 0, 1)]), "x");
        let atomic = peer.endpoint.fetch_atomic(&key, 0, Atomic::Add(1_u64));
        peer.lane.expect(RESOLVE);
        peer.lane.send(&bytes);
        fails_as(get.wait(), ErrorKind::Protocol);
        fails_as(batch.wait(), ErrorKind::Protocol);
        fails_as(atomic.wait(), ErrorKind::Protocol);
    }
    victim.assert_unharmed();
}

/// P8.3, P6.3, E1.
fn a_map_is_used_only_if_it_is_whole(case: &Case) {
    let victim = Victim::new(direct::builder(case));
    let resolve = |map: &[Vec<u8>], len| {
        let mut peer = victim.admit();
        let get = peer.endpoint.get(&victim.window.key(), 0, vec![0; 4]);
        peer.lane.expect(RESOLVE);
        peer.lane.send(&[map.concat(), resolved(len)].concat());
        (peer, get)
    };
    let whole = [gate(1), gate(2), extents(&[[1, 9, 1], [0, 0, 0], [0, u64::MAX - 3, 3]])];
    let (_peer, get) = resolve(&whole, 4);
    assert_eq!(get.wait().unwrap(), [2, 1, 1, 1]);
    let (_peer, get) = resolve(&[gate(1), extents(&[[0, 0, 3]])], 3);
    fails_as(get.wait(), ErrorKind::OutOfBounds);

    for map in [
        vec![gate(1)],
        vec![gate(1), extents(&[[0, 0, 3]])],
        vec![gate(1), extents(&[[0, 0, 5]])],
        vec![gate(1), GATE.with(&[0, 1, 0, 0, 0]), extents(&[[0, 0, 2], [1, 0, 2]])],
    ] {
        let (mut peer, get) = resolve(&map, 4);
        serve_in_frames(&mut peer);
        assert_eq!(get.wait().unwrap(), FRAMED);
    }
}

/// P8.1, section 6.
fn an_endless_map_takes_bounded_memory(case: &Case) {
    let victim = Victim::new(direct::builder(case));
    // Either would take 60 MiB or more, if it were kept.
    for (piece, count) in [(gate(1).repeat(1000), 1000), (extents(&[[0, 0, 1]; 2000]), 1000)] {
        let mut peer = victim.admit();
        let get = peer.endpoint.get(&victim.window.key(), 0, vec![0; 4]);
        peer.lane.expect(RESOLVE);
        let before = heap::live_bytes();
        assert!(peer.lane.send(&gate(1)) && (0..count).all(|_| peer.lane.send(&piece)));
        peer.lane.send(&FLUSH.with(&[]));
        peer.lane.expect(FLUSHED);
        let grown = heap::live_bytes().saturating_sub(before);
        assert!(grown < 20 * MIB, "memory grew by {grown} bytes");
        peer.lane.send(&resolved(2_000_000));
        serve_in_frames(&mut peer);
        assert_eq!(get.wait().unwrap(), FRAMED);
    }
}

fn gate(stamp: u64) -> Vec<u8> {
    GATE.with(&[0, 1, 1, 8, stamp])
}

fn extents(extents: &[[u64; 3]]) -> Vec<u8> {
    EXTENTS.carrying(&[0], &bytes_of(extents.as_flattened()))
}

fn resolved(len: u64) -> Vec<u8> {
    RESOLVED.with(&[0, len, 3, 0, 0, 0, 0])
}

fn serve_in_frames(peer: &mut Faulty) {
    let slot = peer.lane.expect(GET).words[0];
    peer.lane.send(&GET_DATA.carrying(&[slot, 0], &FRAMED));
}

const FRAMED: [u8; 4] = *b"wire";
