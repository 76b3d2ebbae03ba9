//! Budgets and back-pressure.

use ucp::{Builder, Request, op};

use crate::harness::*;

type Send<M> = Request<op::Transfer<&'static [u8]>, M>;

/// P8.1, T4, T5.
fn senders_wait_once_the_budget_is_full_and_nothing_is_lost<M: Mode>(lab: &Lab<M>) {
    for budget in [0, 300 * KIB, 2 * MIB] {
        let (a, b) = lab.pair_with(|it| it.memory_budget(budget).max_announced(100));
        for len in [1000, a.eager()] {
            let sends = flood(&a, 1, 200 + 2 * (budget + FLOOR) / len, len);
            let kept = len * settled(lab, &a, &b, &sends);
            assert!((1..=budget / 2 + FLOOR).contains(&kept), "{kept} of {budget} bytes");
            drain(lab, &b, 1, len, sends);
        }
    }
}

/// P8.1: empty messages cost something too.
fn empty_messages_fill_the_budget<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(tiny);
    let sends = flood(&a, 1, 5000, 0);
    assert!(settled(lab, &a, &b, &sends) <= FLOOR / 256);
    drain(lab, &b, 1, 0, sends);
}

/// P8.1.
fn many_peers_share_one_budget<M: Mode>(lab: &Lab<M>) {
    let hub = lab.worker_with(|it| it.memory_budget(MIB));
    let client = lab.worker();
    let pairs = [(); 6].map(|()| lab.link(&client, &hub));
    let floods = pairs.each_ref().map(|(a, _)| flood(a, 1, lab.many(600).max(300), 2 * KIB));
    let ended = pairs.iter().zip(&floods).map(|((a, b), sends)| settled(lab, a, b, sends));
    let kept = 2 * KIB * ended.sum::<usize>();
    assert!(kept <= MIB + pairs.len() * FLOOR, "{kept} bytes");

    let (newcomer, accepted) = lab.link(&client, &hub);
    lab.assert_works(&newcomer, &accepted);
    lab.ok(newcomer.stream_send(b"floor"));
    lab.assert_reads(&accepted, b"floor");
    for ((_, b), sends) in pairs.iter().zip(floods) {
        drain(lab, b, 1, 2 * KIB, sends);
    }
}

/// P8.1, T5: out of credit, a message is announced, so the receiver can still pick it out.
fn a_message_behind_a_full_budget_can_be_received<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let sends = flood(&a, 1, lab.many(3000), 1000);
    for bytes in [pattern(0, 0), pattern(1, 10), pattern(2, MIB)] {
        let send = a.tag_send(2, bytes);
        assert_same(&lab.ok(b.tag_recv(2)), bytes);
        lab.ok(send);
    }
    drain(lab, &b, 1, 1000, sends);
}

/// P8.1.
fn sends_past_the_announcement_limit_wait_at_the_sender<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_announced(10));
    let len = a.eager() + 1;
    let sends = flood(&a, 1, 10 + 64, len);
    let (last, receive) = (a.tag_send(2, pattern(0, len)), b.tag_recv(2));
    settled(lab, &a, &b, &sends);
    assert!(!receive.is_finished());
    drain(lab, &b, 1, len, sends);
    lab.ok(receive);
    lab.ok(last);
}

/// P8.2.
fn tagged_sends_that_wait_hold_back_no_active_message<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_announced(0));
    let sends = flood(&a, 1, 65, a.eager() + 1);
    lab.ok(a.am_send(1, b"header", ""));
    assert_eq!(lab.ok(b.am_recv(1)).header(), b"header");
    assert!(a.worker.usage().requests >= sends.len());
    drain(lab, &b, 1, a.eager() + 1, sends);
}

/// P8.1, A2.
fn a_message_that_is_given_back_is_charged_once<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let (len, used) = (a.eager() + 1, || b.worker.usage().budget_used);
    let (before, receive) = (used(), b.tag_recv_into(1, vec![0; len]));
    lab.ok(a.tag_send(1, pattern(0, len)));
    drop(receive);
    for _ in 0..2 {
        assert_eq!(used() - before, len + 256);
        drop(b.tag_recv(1));
    }
    lab.ok(b.tag_recv(1));
    assert_eq!(used(), before);
}

/// P8.1: what is received, truncated or given back and received gives its room back.
fn the_budget_does_not_shrink_with_use<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(MIB).max_announced(0));
    let large = pattern(0, 400 * KIB);
    for _ in 0..20 {
        for bytes in [pattern(0, a.eager()), large] {
            let landed = b.tag_recv_into(1, vec![0; bytes.len()]);
            for _ in 0..2 {
                a.tag_send(1, bytes).detach();
            }
            a.stream_send(&bytes[..2000]).detach();
            lab.ok(a.flush());
            drop((landed, b.stream_recv(vec![0; 1000])));
            lab.fails(b.tag_recv_into(1, vec![0]), ErrorKind::Truncated);
            assert_same(&lab.ok(b.tag_recv(1)), bytes);
            lab.assert_reads(&b, &bytes[..2000]);
        }
    }
}

/// P8.1, P5.3.
fn the_leftovers_of_closed_endpoints_count_until_they_are_received<M: Mode>(lab: &Lab<M>) {
    let (client, hub) = (lab.worker(), lab.worker_with(|it| it.memory_budget(4 * MIB)));
    let bytes = pattern(0, 3 * MIB);
    let [first, second] = [(); 2].map(|()| lab.link(&client, &hub));
    first.0.tag_send(1, bytes).detach();
    lab.ok(first.0.close());
    drop(first);
    let send = second.0.tag_send(2, bytes);
    let flush = second.0.flush();
    lab.round_trip(&second.1);
    lab.fails(second.0.flush().timeout(4 * SOON), ErrorKind::TimedOut);
    assert!(!send.is_finished());
    assert_same(&lab.ok(hub.tag_recv(1)), bytes);
    lab.ok(flush);
    lab.ok(send);
}

/// P8.1: the stream of an endpoint that has no handle can never be read.
fn unread_streams_of_forgotten_endpoints_give_their_room_back<M: Mode>(lab: &Lab<M>) {
    let (client, hub) = (lab.worker(), lab.worker_with(|it| it.memory_budget(2 * MIB)));
    for _ in 0..8 {
        let (a, _b) = lab.link(&client, &hub);
        a.stream_send(pattern(0, MIB)).detach();
        lab.ok(a.close());
    }
}

/// P4.3, P8.1: nor can bytes that arrive for it, and they must not keep it from closing.
fn a_writer_is_not_left_waiting_by_a_reader_that_dropped_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(tiny);
    let (stream, message) = (a.stream_send(pattern(0, MIB)), a.tag_send(1, pattern(0, MIB)));
    lab.sync(&a, &b);
    drop(b);
    lab.fails(stream, ErrorKind::Closed);
    lab.fails(message, ErrorKind::Closed);
}

/// P8.1.
fn a_stream_pushes_back_at_its_backlog_or_the_budget<M: Mode>(lab: &Lab<M>) {
    for (budget, limit) in [(0, FLOOR), (MIB, MIB + FLOOR), (256 * MIB, 8 * MIB)] {
        let (a, b) = lab.pair_with(|it| it.memory_budget(budget));
        let (bytes, piece) = (pattern(0, limit + MIB), 32 * KIB);
        let sends: Vec<_> = bytes.chunks(piece).map(|it| a.stream_send(it)).collect();
        lab.until(|| sends[limit / 4 / piece].is_finished());
        let kept = piece * settled(lab, &a, &b, &sends);
        assert!(kept <= limit, "{kept} bytes");
        lab.assert_reads(&b, bytes);
        lab.ok(a.flush());
    }
}

/// P8.2.
fn unread_messages_block_neither_the_stream_nor_rma<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(tiny);
    let sends = flood(&a, 1, 2000, 1000);
    settled(lab, &a, &b, &sends);
    a.stream_send(pattern(0, MIB)).detach();
    lab.assert_reads(&b, pattern(0, MIB));
    assert_rma_works(lab, &a, &b);
    drain(lab, &b, 1, 1000, sends);
}

/// P8.2.
fn an_unread_stream_blocks_neither_messages_nor_rma<M: Mode>(lab: &Lab<M>) {
    for budget in [0, MIB] {
        let (a, b) = lab.pair_with(|it| tiny(it).memory_budget(budget));
        let stuck = [a.stream_send(pattern(0, 3 * MIB))];
        assert_eq!(settled(lab, &a, &b, &stuck), 0);
        for len in [10, a.eager(), a.eager() + 1] {
            drain(lab, &b, 1, len, flood(&a, 1, 200, len));
        }
        assert_rma_works(lab, &a, &b);
        lab.assert_reads(&b, pattern(0, 3 * MIB));
    }
}

/// P8.1, P8.2, M1, A1.
fn active_messages_that_are_not_taken_hold_back_only_their_own_kind<M: Mode>(lab: &Lab<M>) {
    let (client, header) = (lab.worker(), pattern(0, 8 * KIB));
    for budget in [0, lab.many(MIB)] {
        let (a, b) = lab.link(&client, &lab.worker_with(|it| it.memory_budget(budget)));
        // A long message costs its head, and a short one its parts too.
        for (header, len) in [(&header[..1000], 1000), (header, a.eager())] {
            let (most, cost) = (budget / 2 + FLOOR / 2, header.len() + len % a.eager());
            let send = |n| a.am_send(n as u64 % 2, header, pattern(n, len));
            let mut sends: Vec<_> = (0..most / cost + 10).map(send).collect();
            let mut kept = usize::MAX;
            lab.until(|| {
                lab.sync(&a, &b);
                let now = b.worker.usage().unexpected_messages;
                std::mem::replace(&mut kept, now) == now
            });
            assert!((most / 4..=most).contains(&(kept * cost)), "{kept} in {budget} bytes");
            assert!(b.worker.usage().budget_used <= budget + FLOOR * 3 / 2);

            lab.assert_works(&a, &b);
            a.stream_send(pattern(0, FLOOR)).detach();
            lab.assert_reads(&b, pattern(0, FLOOR));
            for how in How::ALL {
                let failure = lab.cancel(sends.pop().unwrap(), how);
                assert!(failure.is_none_or(|it| it.outcome() == Outcome::Withdrawn));
            }
            for (n, send) in sends.into_iter().enumerate() {
                let parts = lab.ok(lab.ok(b.am_recv(n as u64 % 2)).recv());
                assert_same(&parts[0], lab.ok(send));
            }
        }
        // The dearest message that one frame holds gets through, behind unread tagged ones.
        let tagged = flood(&a, 1, 20, a.eager());
        let dearest = vec![pattern(0, 7); 4096];
        for _ in 0..2 {
            let send = a.am_send(0, b"x", dearest.clone());
            assert_eq!(lab.ok(lab.ok(b.am_recv(0)).recv()).len(), lab.ok(send).len());
        }
        drain(lab, &b, 1, a.eager(), tagged);
        lab.assert_closes_clean(&a, &b);
    }
}

/// P8.2.
fn a_small_message_passes_a_large_transfer<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let bytes = pattern(0, 2 * lab.large());
    let window = b.expose(b.blank(Store::Library, bytes.len()));
    let large = b.tag_recv_into(1, window.range(0, bytes.len()).unwrap());
    let _send = a.tag_send(1, bytes);
    lab.until(|| is_written(&window, 0));
    a.tag_send(2, b"small").detach();
    lab.ok(b.tag_recv(2));
    assert!(!large.is_finished());
    lab.ok(large);
}

/// The limit on what is in flight for `ready`.
fn ready_waits_for_the_connection_and_for_room<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let connected = a.ready();
    assert!(!connected.is_finished());
    let b = lab.answer(pending);
    lab.ok(connected);

    a.tag_send(1, pattern(0, 7 * MIB)).detach();
    lab.ok(a.ready());
    for relieve in [|b: &Side<M>| b.tag_recv(2).detach(), |b: &Side<M>| b.force_close()] {
        a.tag_send(2, pattern(0, MIB)).detach();
        let ready = a.ready();
        lab.sync(&a, &b);
        assert!(!ready.is_finished());
        relieve(&b);
        assert_eq!(lab.finish(ready).is_err(), b.is_closed());
    }
}

fn tiny(builder: Builder) -> Builder {
    builder.memory_budget(0).max_announced(0)
}

fn flood<M: Mode>(from: &Side<M>, tag: u64, count: usize, len: usize) -> Vec<Send<M>> {
    (0..count).map(|n| from.tag_send(tag, pattern(n, len))).collect()
}

/// Receives a [`flood`].
fn drain<M: Mode>(lab: &Lab<M>, at: &Side<M>, tag: u64, len: usize, sends: Vec<Send<M>>) {
    for (n, send) in sends.into_iter().enumerate() {
        assert_same(&lab.ok(at.tag_recv(tag)), pattern(n, len));
        lab.ok(send);
    }
}

/// How many of the sends have ended, once no more do.
fn settled<M: Mode>(lab: &Lab<M>, a: &Side<M>, b: &Side<M>, sends: &[Send<M>]) -> usize {
    let mut ended = usize::MAX;
    lab.until(|| {
        lab.sync(a, b);
        let now = sends.iter().filter(|send| send.is_finished()).count();
        std::mem::replace(&mut ended, now) == now
    });
    ended
}

fn assert_rma_works<M: Mode>(lab: &Lab<M>, a: &Side<M>, b: &Side<M>) {
    let bytes = pattern(1, MIB);
    let window = b.expose(b.blank(Store::Heap, MIB));
    lab.ok(a.put(&window.key(), 0, bytes));
    // A flush would wait for what is blocked.
    lab.until(|| contents(&window) == bytes);
    assert_same(&lab.ok(a.get(&window.key(), 0, vec![0; MIB])), bytes);
}

/// What each open endpoint adds to the budget for two kinds of traffic, out of three.
const FLOOR: usize = 256 * KIB;

/// P8.2.
fn a_stream_that_keeps_the_lane_full_holds_up_no_flush_or_get<M: Mode>(lab: &Lab<M>) {
    const PIECE: usize = 8 << 10;
    const PIECES: usize = 8 << 10;
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let window = a.expose(a.copy(Store::Heap, pattern(1, 8)));
    let sends = (0..PIECES).map(|_| a.stream_send(pattern(0, PIECE))).collect::<Vec<_>>();
    let mut receive = b.stream_recv_exact(vec![0; PIECE * PIECES]);
    lab.until(|| sends[PIECES / 4].is_finished());
    b.tag_send(1, b"x").detach();
    let (flush, get) = (b.flush(), b.get(&window.key(), 0, vec![0; 8]));
    lab.ok(flush);
    assert_same(&lab.ok(get), pattern(1, 8));
    assert!(!sends[PIECES - 1].is_finished() && receive.test().is_none());
}

conformance!(
    senders_wait_once_the_budget_is_full_and_nothing_is_lost,
    empty_messages_fill_the_budget,
    many_peers_share_one_budget,
    a_message_behind_a_full_budget_can_be_received,
    sends_past_the_announcement_limit_wait_at_the_sender,
    tagged_sends_that_wait_hold_back_no_active_message,
    a_message_that_is_given_back_is_charged_once,
    the_budget_does_not_shrink_with_use,
    the_leftovers_of_closed_endpoints_count_until_they_are_received,
    unread_streams_of_forgotten_endpoints_give_their_room_back,
    a_writer_is_not_left_waiting_by_a_reader_that_dropped_its_endpoint,
    a_stream_pushes_back_at_its_backlog_or_the_budget,
    unread_messages_block_neither_the_stream_nor_rma,
    an_unread_stream_blocks_neither_messages_nor_rma,
    active_messages_that_are_not_taken_hold_back_only_their_own_kind,
    a_small_message_passes_a_large_transfer,
    ready_waits_for_the_connection_and_for_room,
    a_stream_that_keeps_the_lane_full_holds_up_no_flush_or_get,
);
