//! The sizes of messages, frames, rings and allocations.

use ucp::{Access, ErrorKind, Shared, WorkerAddress};

use super::pair::Pair;
use crate::harness::case::{ANY_PORT, Case, MIB, Transport};
use crate::harness::{Test, census, fails_as, heap};
use crate::victim::Victim;
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    vec![
        case!(a_message_is_eager_up_to_its_transports_size),
        case!(a_frame_carries_so_much).only(Transport::is_tcp),
        case!(a_handshake_frame_carries_so_much).only(Transport::is_tcp),
        case!(a_ring_holds_so_many_frames_and_bytes).only(Transport::is_shm),
        case!(one_direct_copy_moves_so_much).only(Transport::is_shm),
        case!(a_worker_address_has_so_many_sockets).once(),
        case!(one_allocation_can_be_as_large_as_the_machine).once(),
        case!(freed_memory_keeps_so_many_pages).once(),
    ]
}

/// N8.
fn a_message_is_eager_up_to_its_transports_size(case: &Case) {
    let pair = Pair::new(case);
    let max = match case.transport().name {
        "shm" => 9 << 10,
        "tcp" => 64 << 10,
        _ => 32 << 10,
    };
    fails_as(pair.near.try_tag_send(1, &vec![0; max + 1]), ErrorKind::TooLarge);
    let [over, under] = [max + 1, max].map(|len| pair.near.tag_send(1, vec![0; len]));
    pair.finish(under).unwrap();
    assert!(!over.is_finished());
    assert_eq!(pair.finish(pair.far.tag_recv(1)).unwrap().len(), max + 1);
}

/// N9.
fn a_frame_carries_so_much(case: &Case) {
    let victim = Victim::new(case.builder());
    let (mut peer, [low, high]) = (victim.admit(), name(&victim.window.key()));
    let words = [low, high, 0, MIB as u64, 0];
    let longest = [PUT.carrying(&words, &vec![7; MIB]), FLUSH.with(&[])].concat();
    heap::within(MIB / 2, || {
        peer.lane.send(&longest);
        assert_eq!(peer.lane.expect(FLUSHED).words[..2], [1, 0]);
        peer.lane.send(&PUT.claiming(&words, MIB as u32 + 1));
        assert_eq!(peer.endpoint.closed().wait().kind(), ErrorKind::Protocol);
    });
}

/// N27.
fn a_handshake_frame_carries_so_much(case: &Case) {
    let worker = case.worker::<Shared>();
    let listener = worker.listen(ANY_PORT).unwrap();
    for (len, is_welcome) in [(1024, true), (1025, false)] {
        let (mut client, mut payload) = (Wire::connect(listener.local_addr()), b"tcp\0".to_vec());
        payload.resize(len, b'x');
        client.send(&HELLO.carrying(&[MAGIC, VERSION, 7, 7], &payload));
        assert_eq!(client.next_of(WELCOME).is_some(), is_welcome);
    }
    for (len, arrives) in [(1024, 1024), (1025, 1024), (MIB, 1024)] {
        let connect = worker.connect(listener.local_addr());
        listener.incoming().wait().unwrap().reject(&"#".repeat(len));
        let error = fails_as(connect.wait(), ErrorKind::Rejected);
        assert_eq!(error.to_string().matches('#').count(), arrives);
    }
}

/// N10. A reader tells of what it has read an eighth of the ring at a time.
fn a_ring_holds_so_many_frames_and_bytes(case: &Case) {
    for (len, most) in [(8, 512), (8 << 10, 128)] {
        let pair = Pair::new(case);
        let window = pair.workers[1].expose(vec![0; len], Access::Write).unwrap();
        let put = || pair.near.try_put(&window.key(), 0, &vec![1; len]).unwrap();
        let taken = (0..=most).take_while(|_| put()).count();
        assert!((most * 7 / 8..=most).contains(&taken), "{taken} frames of {len} bytes");
        pair.finish(pair.near.flush()).unwrap();
        assert!(put());
    }
}

/// N11.
fn one_direct_copy_moves_so_much(case: &Case) {
    let pair = Pair::new(case);
    let window = pair.workers[1].expose(case.filled(&pair.workers[1], 2 * MIB, 1), Access::Read);
    let key = window.as_ref().unwrap().key();
    pair.finish(pair.near.get(&key, 0, vec![0])).unwrap();
    for (len, is_one) in [(MIB, true), (MIB + 1, false)] {
        let get = pair.near.get(&key, 0, vec![0; len]);
        assert_eq!(get.is_finished(), is_one);
        crate::harness::pattern::check(&get.wait().unwrap(), 1, 0);
    }
}

/// N30.
fn a_worker_address_has_so_many_sockets(_: &Case) {
    let read = |count: u8| {
        let sockets = [4, 127, 0, 0, 1, 1, 1].repeat(count.into());
        WorkerAddress::from_bytes(&[&b"ucpa\x01"[..], &[7; 32], &[count], &sockets].concat())
    };
    assert_eq!(read(32).unwrap().socket_addrs().len(), 32);
    fails_as(read(33), ErrorKind::InvalidInput);
}

/// N39.
fn one_allocation_can_be_as_large_as_the_machine(_: &Case) {
    let (machine, context) = (rustix::system::sysinfo(), ucp::Context::new());
    let all = (machine.totalram + machine.totalswap) as usize * machine.mem_unit as usize;
    fails_as(context.alloc(all + 1), ErrorKind::OutOfResources);
    assert_eq!(context.alloc(all).unwrap()[all - 1], 0);
    assert!(census::memory("RssShmem") < 4 * MIB);
}

/// N40.
fn freed_memory_keeps_so_many_pages(_: &Case) {
    for (len, is_kept) in [(256 * MIB, true), (256 * MIB + 1, false)] {
        let context = ucp::Context::new();
        context.alloc(len).unwrap()[..16 * MIB].fill(1);
        assert_eq!(census::memory("RssShmem") > 8 * MIB, is_kept);
    }
}
