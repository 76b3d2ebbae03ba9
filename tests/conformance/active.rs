//! Active messages.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_core::{FusedStream, Stream};
use ucp::{ActiveMessage, ActiveQueue};

use crate::harness::*;
use crate::lists::{cuts, joined, overwrite_all, shapes};

const MAX_HEADER: usize = ActiveMessage::MAX_HEADER;
const MAX_PARTS: usize = ActiveMessage::MAX_PARTS;

/// M1, M3, M4, C6, P8.1.
fn a_message_arrives_with_its_header_and_its_parts<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let eager = a.eager();
    let mut cases: Vec<_> = shapes(eager).into_iter().map(|lens| (5, lens)).collect();
    // The head and the parts just fit one frame, and just do not.
    cases.extend([(4, vec![eager - 21, 1]), (5, vec![eager - 21, 1])]);
    cases.extend([(0, vec![]), (MAX_HEADER, vec![]), (MAX_HEADER, vec![0]), (0, vec![eager + 1])]);
    cases.extend([0, 8].map(|len| (0, vec![len; MAX_PARTS])));
    cases.push((MAX_HEADER, (0..MAX_PARTS).map(|n| n % 70).collect()));
    for (seed, (header, lens)) in cases.into_iter().enumerate() {
        let (header, bytes) = (pattern(seed + 100, header), pattern(seed, lens.iter().sum()));
        let id = u64::MAX - seed as u64;
        for &store in lab.stores(seed) {
            let take = || {
                let message = lab.ok(b.worker.am_recv(id));
                assert_eq!((message.id(), message.sender()), (id, b.id()));
                assert!(message.part_lens().eq(lens.iter().copied()));
                assert_eq!(message.total_len(), bytes.len());
                assert_same(message.header(), header);
                message
            };
            let send = a.am_send(id, header, a.copies(store, bytes, &lens));
            let message = take();
            if header.len() + 8 * lens.len() + bytes.len() <= eager {
                lab.until(|| send.is_finished());
            } else if lens.len() < 3 {
                lab.assert_pending(&send, &a);
            }
            let parts = lab.ok(message.recv());
            assert!(parts.iter().map(|part| part.len()).eq(lens.iter().copied()));
            assert_same(&joined(&parts), bytes);
            for part in parts {
                let start = part.as_ptr();
                assert!(start.addr().is_multiple_of(64) && Bytes::from(part).as_ptr() == start);
            }

            let send = a.am_send(id, header, lab.ok(send));
            let received = lab.ok(take().recv_into(b.blanks(store, &cuts(seed, bytes.len() + 1))));
            assert_eq!((received.tag, received.len), (id, bytes.len()));
            assert_holds(&joined(&received.buffer), bytes);
            lab.ok(send);
        }
    }
    lab.assert_closes_clean(&a, &b);
}

/// M3, L1, C6. A device reads each long part where it lies.
fn long_parts_are_not_copied<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    for (store, server) in [(Store::Heap, lab.worker()), (Store::Library, worker.clone())] {
        let (a, b) = lab.link(&worker, &server);
        let uncopied = || {
            let counters = b.worker.transport_counters();
            counters.iter().find(|it| it.name == "zero_copy_bytes").map(|it| it.value as usize)
        };
        let lens = [10, 256 * KIB, 0, 300 * KIB, 1000];
        let (bytes, before) = (pattern(0, lens.iter().sum()), uncopied());
        let send = a.am_send(1, b"", a.copies(store, bytes, &lens));
        assert_same(&joined(&lab.ok(lab.ok(b.am_recv(1)).recv())), bytes);
        lab.ok(send);
        if lab.fabric().is_rdma() && lab.sim().is_none() {
            assert_eq!(uncopied().unwrap() - before.unwrap(), lens[1] + lens[3]);
        }
    }
}

/// M4, M5, T3, P3.5, and the limits.
fn a_message_that_is_too_large_or_unwanted_fails_only_itself<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.max_message(100 * KIB));
    for (header, parts) in [(MAX_HEADER + 1, 1), (0, MAX_PARTS + 1)] {
        let send = a.am_send(1, pattern(0, header), vec!["x"; parts]);
        assert_eq!(lab.fails(send, ErrorKind::TooLarge).into_buffer().unwrap().len(), parts);
    }
    let send = |len| a.am_send(1, b"", (pattern(0, len), "x"));
    let take = || lab.ok(b.am_recv(1));

    let (most, over) = (send(100 * KIB - 1), send(100 * KIB));
    assert_same(&lab.ok(take().recv())[0], pattern(0, 100 * KIB - 1));
    lab.ok(most);
    // A refusal that nobody has seen consumes nothing.
    drop(take().recv());
    let error = lab.fails(take().recv(), ErrorKind::TooLarge);
    assert!(matches!(error.outcome(), Outcome::Consumed(it) if it.len == 100 * KIB + 1));
    lab.fails(over, ErrorKind::TooLarge);

    for (len, came) in [(10, true), (200 * KIB, false)] {
        let [truncated, rejected, dropped] = [len; 3].map(send);
        let failure = lab.fails(take().recv_into(vec![BLANK; len]), ErrorKind::Truncated);
        assert_all(&failure.into_buffer().unwrap(), BLANK);
        lab.ok(truncated);
        take().reject();
        drop(take());
        for send in [rejected, dropped] {
            let kind = lab.finish(send).err().map(|failure| failure.kind());
            assert_eq!(kind, (!came).then_some(ErrorKind::Rejected));
        }
    }
    send(200 * KIB).detach();
    take().reject();
    lab.sync(&a, &b);
    lab.fails(a.flush(), ErrorKind::Rejected);
    lab.assert_closes_clean(&a, &b);
}

/// M2, A2, P5.2, P3.4.
fn each_id_has_a_queue_that_keeps_its_order<M: Mode>(lab: &Lab<M>) {
    let hub = lab.worker();
    let [(a, b), (other, to_other)] = [(); 2].map(|()| lab.link(&lab.worker(), &hub));
    let bytes = |n: u8| pattern(n.into(), [10, a.eager() + 1][usize::from(n / 2 % 2)]);
    let (tagged, probe) = (hub.tag_recv(TagPattern::ANY), hub.tag_probe(TagPattern::ANY));
    for how in How::ALL {
        lab.cancel(hub.am_recv(0), how);
    }
    lab.ok(other.am_send(0, b"other", ""));
    lab.sync(&other, &to_other);
    let early = [(); 2].map(|()| b.am_recv(0));
    (0..12).for_each(|n| a.am_send(u64::from(n % 2), &[n], bytes(n)).detach());
    lab.sync(&a, &b);
    let [first, second, third] = [(); 3].map(|()| lab.ok(b.am_recv(1)).recv());
    drop((early, second, first, third));
    for n in (1..12).step_by(2).chain((0..12).step_by(2)) {
        let message = lab.ok(b.am_recv(u64::from(n % 2)));
        assert_eq!(message.header(), [n]);
        assert_same(&lab.ok(message.recv())[0], bytes(n));
    }
    assert!(!tagged.is_finished() && !probe.is_finished());
    assert_eq!(lab.ok(hub.am_recv(0)).sender(), to_other.id());

    drop(tagged);
    lab.ok(a.tag_send(0, b"tagged"));
    lab.ok(probe);
    let (bound, any) = (to_other.am_recv(0), hub.am_recv(0));
    other.force_close();
    lab.fails(bound, ErrorKind::PeerLost);
    lab.ok(a.am_send(0, b"last", ""));
    assert_eq!(lab.ok(any).header(), b"last");
}

/// M2, P3.2, P5.3.
fn a_queue_is_a_stream_that_ends_with_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let poll = |queue: &mut ActiveQueue<M>| {
        Pin::new(queue).poll_next(&mut Context::from_waker(Waker::noop()))
    };
    let next = |queue: &mut ActiveQueue<M>| {
        let mut next = Poll::Pending;
        lab.until(|| {
            next = poll(queue);
            next.is_ready()
        });
        let Poll::Ready(next) = next else { unreachable!() };
        next.map(|result| result.map(|it| it.header()[0]).map_err(|error| error.kind()))
    };
    let (client, hub) = (lab.worker(), lab.worker());
    let mut all = hub.am_queue(2);
    for graceful in [true, false] {
        let (a, b) = lab.link(&client, &hub);
        let (mut dropped, mut queue) = (b.am_queue(1), b.am_queue(1));
        assert!(poll(&mut dropped).is_pending() && poll(&mut all).is_pending());
        (0..3).for_each(|n| a.am_send(1, &[n], "").detach());
        a.am_send(2, &[9], "").detach();
        lab.ok(a.flush());
        drop(dropped);
        assert_eq!(next(&mut queue), Some(Ok(0)));
        if graceful {
            lab.ok(a.close())
        } else {
            a.force_close()
        }
        lab.finish(b.closed());
        assert_eq!([(); 2].map(|()| next(&mut queue)), [Some(Ok(1)), Some(Ok(2))]);
        assert!(!queue.is_terminated());
        assert_eq!(next(&mut queue), (!graceful).then_some(Err(ErrorKind::PeerLost)));
        assert!(queue.is_terminated() && next(&mut queue).is_none());
        assert_eq!(next(&mut all), Some(Ok(9)));
    }
}

/// M3, M5, P5.3, P8.1.
fn a_flush_or_a_close_brings_the_parts_if_they_fit<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(MIB));
    let send = |seed, len| {
        a.am_send(1, &[seed as u8], a.copies(Store::Library, pattern(seed, len), &cuts(seed, len)))
    };
    let (sent, taken) = (send(0, 300 * KIB), lab.ok(b.am_recv(1)));
    lab.ok(a.flush());
    lab.ok(sent);
    taken.reject();

    let (too_long, flush) = (send(1, 2 * MIB), a.flush());
    lab.assert_pending(&flush, &a);
    lab.ok(b.am_recv(1)).reject();
    lab.fails(too_long, ErrorKind::Rejected);
    lab.fails(flush, ErrorKind::Rejected);

    let lens = [200 * KIB, 0, 100, 100 * KIB];
    lens.into_iter().enumerate().for_each(|(seed, len)| send(seed, len).detach());
    let taken = lab.ok(b.am_recv(1));
    lab.ok(a.close());
    lab.fails(send(0, 1), ErrorKind::Closed);
    lab.finish(b.closed());
    let messages = [taken].into_iter().chain((1..4).map(|_| lab.ok(b.am_recv(1))));
    for (seed, message) in messages.enumerate() {
        assert_same(&joined(&lab.ok(message.recv())), pattern(seed, lens[seed]));
    }
    lab.fails(b.am_recv(1), ErrorKind::Closed);
    assert_eq!(b.worker.usage().budget_used, 0);

    // They outlive the endpoint itself.
    let (a, to_a) = lab.link(&a.worker, &b.worker);
    a.am_send(1, b"", pattern(0, 100 * KIB)).detach();
    lab.ok(a.close());
    lab.finish(to_a.closed());
    drop(to_a);
    let message = lab.ok(b.worker.am_recv(1));
    assert!(b.worker.endpoint(message.sender()).is_none());
    assert_same(&lab.ok(message.recv())[0], pattern(0, 100 * KIB));
}

/// P8.1, A2: its head has paid for itself alone.
fn the_parts_of_a_message_that_is_given_back_count<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let send = a.am_send(1, pattern(0, MAX_HEADER), vec![pattern(0, 10); MAX_PARTS]);
    let receive = lab.ok(b.am_recv(1)).recv();
    lab.ok(send);
    lab.until(|| receive.is_finished());
    let before = b.worker.usage().budget_used;
    drop(receive);
    assert!(b.worker.usage().budget_used >= before + 10 * MAX_PARTS);
    lab.ok(b.am_recv(1)).reject();
    lab.assert_closes_clean(&a, &b);
}

/// A1, M1, L1, P2.1 to P2.4, P5.1.
fn a_send_that_is_interrupted_at_any_stage_arrives_whole_or_not_at_all<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let mut failed_receives = 0;
    sweep(lab, a.eager(), &mut |case| {
        let (bytes, lens) = (pattern(case.seed, case.len), cuts(case.seed, case.len));
        let send = a.am_send(1, b"header", a.copies(case.store, bytes, &lens));
        let receive = lab.ok(b.am_recv(1)).recv();
        let ended = case.advance(&send, [&b, &a]);
        let (arrives, _source) = match lab.interrupt(send, case.how) {
            None => (ended.then_some(true), vec![]),
            Some(Ok(source)) => (Some(true), overwrite_all(source)),
            Some(result) => {
                let failure = failed(result, case.how.kind());
                let known = failure.outcome() == Outcome::Withdrawn;
                assert!(known || failure.outcome() == Outcome::Unknown, "{failure:?}");
                (known.then_some(false), overwrite_all(failure.into_buffer().unwrap()))
            }
        };
        let result = lab.finish(receive);
        assert!(arrives.is_none_or(|arrives| arrives == result.is_ok()), "{result:?}");
        if let Ok(parts) = result {
            assert_same(&joined(&parts), bytes);
        } else {
            failed(result, ErrorKind::AbortedByPeer);
            failed_receives += 1;
        }
        ended
    });
    assert!(failed_receives > 0);
    lab.assert_closes_clean(&a, &b);
}

/// A2, M4, L1, P2.1 to P2.4, P5.2.
fn a_receive_that_is_interrupted_at_any_stage_gives_its_message_back<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let mut cut_in_flight = false;
    sweep(lab, a.eager(), &mut |case| {
        let (bytes, lens) = (pattern(case.seed, case.len), cuts(case.seed, case.len));
        let send = b.am_send(1, b"header", b.copies(case.store, bytes, &lens));
        let into = a.blanks(case.store, &cuts(!case.seed, case.len));
        let receive = lab.ok(a.am_recv(1)).recv_into(into);
        let ended = case.advance(&receive, [&a, &b]);
        match lab.interrupt(receive, case.how) {
            Some(Ok(received)) => assert_same(&joined(&received.buffer), bytes),
            result => {
                let returned = result.map_or(vec![], |result| {
                    let list = failed(result, case.how.kind()).into_buffer().unwrap();
                    cut_in_flight |= is_partly_written(&joined(&list));
                    overwrite_all(list)
                });
                let again = lab.ok(a.am_recv(1));
                assert_eq!(again.header(), b"header");
                assert_same(&joined(&lab.ok(again.recv())), bytes);
                returned.iter().for_each(|buffer| assert_all(buffer, REUSED));
            }
        }
        lab.ok(send);
        ended
    });
    assert!(cut_in_flight || lab.has_threads(), "no abort came in the middle of a transfer");
    lab.assert_closes_clean(&a, &b);
}

/// The usual one with shorter transfers, and on soft-RoCE with fewer.
fn sweep<M: Mode>(lab: &Lab<M>, eager: usize, trial: &mut dyn FnMut(&Case) -> bool) {
    lab.sweep(eager, &mut |case| {
        let skipped = lab.fabric().is_rdma() && case.len != eager + 300 * KIB;
        skipped || trial(&Case { len: case.len.min(2 * MIB + 13), ..*case })
    });
}

impl<M: Mode> Lab<M> {
    /// Closes the only endpoint of two workers, and checks that they then hold nothing.
    #[track_caller]
    pub fn assert_closes_clean(&self, a: &Side<M>, b: &Side<M>) {
        self.ok(a.close());
        self.finish(b.closed());
        for side in [a, b] {
            assert_eq!(side.worker.usage(), ucp::Usage::default());
        }
    }
}

conformance!(
    a_message_arrives_with_its_header_and_its_parts,
    long_parts_are_not_copied,
    a_message_that_is_too_large_or_unwanted_fails_only_itself,
    each_id_has_a_queue_that_keeps_its_order,
    a_queue_is_a_stream_that_ends_with_its_endpoint,
    a_flush_or_a_close_brings_the_parts_if_they_fit,
    the_parts_of_a_message_that_is_given_back_count,
    a_send_that_is_interrupted_at_any_stage_arrives_whole_or_not_at_all,
    a_receive_that_is_interrupted_at_any_stage_gives_its_message_back,
);
