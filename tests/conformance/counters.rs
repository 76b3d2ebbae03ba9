//! Counters.

use ucp::{Atomic, Batch, Counters, Piece};

use crate::harness::*;

/// O1.
fn both_sides_count_what_was_done_however_it_went<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (long, window) = (a.eager() + 1, b.expose(b.blank(Store::Library, 64)));
    let (key, failed_before) = (window.key(), a.counters().failures);

    let sends = [a.tag_send(1, pattern(1, long)), a.am_send(1, b"header", pattern(2, 20))];
    a.tag_send_sync(1, pattern(3, 300)).detach();
    lab.until(|| a.try_tag_send(1, b"four").unwrap());
    for _ in 0..3 {
        lab.ok(b.tag_recv(1));
    }
    sends.into_iter().for_each(|send| _ = lab.ok(send));
    lab.ok(a.stream_send(pattern(4, 50)));
    for _ in 0..2 {
        lab.ok(a.put(&key, 0, pattern(5, 3)));
        lab.ok(a.get(&key, 0, vec![0; 7]));
        lab.ok(a.fetch_atomic(&key, 8, Atomic::Add(1_u64)));
    }
    let batch = Batch::from_iter([Piece::new(&key, 0, 2).strided(5, 8, 2)]);
    lab.ok(a.get_batch(&batch, vec![0; 100]));
    lab.fails(a.get(&key, 64, vec![0; 1]), ErrorKind::OutOfBounds);
    lab.ok(a.flush());

    let (sent, got, bytes) = (a.counters(), b.counters(), (long + 20 + 300 + 4) as u64);
    assert_eq!((sent.messages_sent, sent.message_bytes_sent), (4, bytes));
    assert_eq!((got.messages_received, got.message_bytes_received), (4, bytes));
    assert_eq!((sent.stream_bytes_sent, got.stream_bytes_received), (50, 50));
    assert_eq!((sent.puts, sent.put_bytes, sent.gets, sent.get_bytes), (2, 6, 3, 24));
    assert_eq!((sent.atomics, sent.failures - failed_before), (2, 1));
    assert_eq!((sent.messages_received, got.messages_sent, got.puts), (0, 0, 0));
    assert_eq!(b.worker.usage().unexpected_messages, 1);
}

/// O1.
fn a_worker_keeps_the_counts_of_endpoints_that_are_gone<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    assert_eq!(client.counters(), Counters::default());
    for round in 1..=2 {
        let (a, b) = lab.link(&client, &server);
        assert_eq!(server.endpoints().iter().map(|it| it.id()).collect::<Vec<_>>(), [b.id()]);
        assert_eq!(server.usage().open_endpoints, 1);
        a.tag_send(1, b"abc").detach();
        lab.ok(b.tag_recv(1));
        lab.ok(a.close());
        lab.finish(b.closed());
        drop((a, b));
        assert_eq!(client.counters().message_bytes_sent, 3 * round);
        assert_eq!(server.counters().messages_received, round);
        assert_eq!(server.usage(), ucp::Usage::default());
    }
}

conformance!(
    both_sides_count_what_was_done_however_it_went,
    a_worker_keeps_the_counts_of_endpoints_that_are_gone,
);
