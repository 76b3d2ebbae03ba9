//! Peers that send without end and never read.

use std::net::TcpListener;
use std::time::Duration;

use ucp::ErrorKind;

use crate::harness::case::{ANY_PORT, Case, MIB, Transport};
use crate::harness::{Test, census, heap};
use crate::victim::Victim;
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_flood_of_requests_for_replies_takes_bounded_memory),
        case!(a_flood_of_messages_takes_bounded_memory),
        case!(a_flood_of_active_messages_takes_bounded_memory),
        case!(a_flood_of_recalled_messages_takes_bounded_memory),
        case!(a_flood_of_stream_bytes_takes_bounded_memory),
        case!(a_flood_of_withdrawn_announcements_takes_bounded_memory),
        case!(peers_that_leave_messages_behind_take_bounded_memory),
        case!(a_declining_server_takes_bounded_memory),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.1.
fn a_flood_of_requests_for_replies_takes_bounded_memory(case: &Case) {
    let refused = PUT.carrying(&[0, 0, 0, 1, 0], b"x");
    let frames = [FLUSH.with(&[]), GET_CANCEL.with(&[0]), refused, CREDIT.with(&[0, 1, 0])];
    flood(case, |_| frames.concat().repeat(100));
    // Each is refused in an epoch of its own.
    flood(case, |batch| UPDATE.with(&[0, 0, 0, 0, 0, 0, 2 * batch]));
}

/// P8.1, P8.3.
fn a_flood_of_messages_takes_bounded_memory(case: &Case) {
    for len in [0, 65, 60_000] {
        flood(case, |batch| EAGER.carrying(&[batch + 2], &vec![0; len]));
    }
    flood(case, |batch| [announce(batch, batch + 2, 1000), HASTEN.with(&[u64::MAX])].concat());
}

/// P8.1, P8.3.
fn a_flood_of_active_messages_takes_bounded_memory(case: &Case) {
    let parts = [1; 4096];
    flood(case, |batch| active(batch, &[], 0));
    flood(case, |batch| active(batch, &parts, parts.len()));
    flood(case, |_| head(&parts));
    flood(case, |batch| {
        [head(&parts), announce_active(batch, batch, 4096), HASTEN.with(&[u64::MAX])].concat()
    });
}

/// P8.1. Each recall is answered, and the answer cannot be sent.
fn a_flood_of_recalled_messages_takes_bounded_memory(case: &Case) {
    flood(case, |seq| [SYNC.with(&[seq, 2]), RECALL.with(&[seq])].concat());
    flood(case, |seq| [announce(seq, 2, 1), RECALL.with(&[seq])].concat());
    flood(case, |seq| [head(&[1]), announce_active(seq, 2, 1), RECALL.with(&[seq])].concat());
}

/// P8.1, P8.3.
fn a_flood_of_stream_bytes_takes_bounded_memory(case: &Case) {
    for len in [0, 1, 60_000] {
        flood(case, |_| STREAM.carrying(&[], &vec![0; len]).repeat(10));
    }
}

/// P8.1. Each announcement is fetched, and the fetch cannot be sent.
fn a_flood_of_withdrawn_announcements_takes_bounded_memory(case: &Case) {
    flood(case, |batch| {
        let seqs = 30 * batch..30 * (batch + 1);
        let mut frames: Vec<_> = seqs.clone().map(|seq| announce(seq, 2, 1)).collect();
        // The flushes make the worker take a turn before it reads the withdrawals.
        frames.extend([HASTEN.with(&[u64::MAX]), FLUSH.with(&[]).repeat(256)]);
        frames.extend(seqs.map(|seq| WITHDRAW.with(&[seq])));
        frames.concat()
    });
}

/// P8.1. An endpoint's floor ends with it, and what it leaves behind counts against the budget.
fn peers_that_leave_messages_behind_take_bounded_memory(case: &Case) {
    let victim = Victim::new(case.builder().memory_budget(MIB));
    let before = used();
    for _ in 0..100 {
        let mut peer = victim.admit();
        peer.lane.send(&EAGER.carrying(&[2], &[0; 30_000]).repeat(4));
        peer.lane.hang_up();
        peer.endpoint.closed().wait();
    }
    assert_bounded(before);
    victim.assert_unharmed();
}

/// P8.4.
fn a_declining_server_takes_bounded_memory(case: &Case) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let connect = case.worker::<ucp::Shared>().connect(listener.local_addr().unwrap());
    let mut first = Wire::accept(&listener);
    first.send(&welcome());
    let (before, decline) = (used(), DECLINE.carrying(&[], &[&b"tcp\0"[..], &[1; 1000]].concat()));
    _ = (0..FLOOD / decline.len()).all(|_| first.send(&decline));
    first.send(&REJECT.with(&[1]));
    let error = connect.wait().unwrap_err();
    assert!([ErrorKind::Incompatible, ErrorKind::Protocol].contains(&error.kind()), "{error}");
    assert_bounded(before);
}

/// Sends numbered batches to a worker whose replies are stuck. It may read them all, stop reading,
/// or end the endpoint.
fn flood(case: &Case, batch: impl Fn(u64) -> Vec<u8>) {
    let victim = Victim::new(case.builder().memory_budget(MIB).max_announced(1000));
    let mut peer = victim.admit();
    let [low, high] = name(&victim.window.key());
    for slot in 0..1024 {
        peer.lane.send(&GET.with(&[slot, low, high, 0, Victim::WINDOW_LEN as u64]));
    }
    peer.lane.0.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
    let (before, mut sent) = (used(), 0);
    let mut batches = (0..).map(batch);
    while sent < FLOOD {
        let bytes: Vec<u8> = batches.by_ref().take(20).collect::<Vec<_>>().concat();
        if !peer.lane.send(&bytes) {
            break;
        }
        sent += bytes.len();
    }
    peer.lane.send(&EAGER.with(&[1]));
    if let Err(error) = peer.endpoint.tag_recv(1).timeout(Duration::from_secs(10)).wait() {
        assert!([ErrorKind::Protocol, ErrorKind::TimedOut].contains(&error.kind()), "{error}");
    }
    assert_bounded(before);
    peer.endpoint.force_close();
    victim.assert_unharmed();
}

fn used() -> usize {
    heap::live_bytes() + census::memory("RssShmem")
}

/// The budget, the limit on announcements, and the lane's own buffers come to less.
#[track_caller]
fn assert_bounded(before: usize) {
    let grown = used().saturating_sub(before);
    assert!(grown < 3 * MIB, "memory grew by {grown} bytes");
}

const FLOOD: usize = 12 * MIB;
