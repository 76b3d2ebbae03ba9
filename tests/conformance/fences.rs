//! Fences, and the flush of a whole worker.

use ucp::{Atomic, Batch, Piece};

use crate::batches::several_turns;
use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Put,
    PutBatch,
    Apply,
    Get,
    GetBatch,
    Fetch,
    /// A put to another window, which may be reached in another way.
    Flag,
    Tagged,
    Active,
    Stream,
}

/// R9: a short operation on a window's last word does not overtake a long one on all of it.
fn nothing_overtakes_a_fence<M: Mode>(lab: &Lab<M>) {
    use Kind::*;
    const MARK: u64 = u64::from_ne_bytes([REUSED; 8]);
    let (a, b) = lab.pair();
    let len = several_turns(lab);
    let (old, new, last) = (pattern(1, len), pattern(2, len), len - 8);
    let tail = |bytes: &[u8]| u64::from_ne_bytes(*bytes.last_chunk().unwrap());
    for [store, other] in [STORES, [Store::Heap, Store::Library]] {
        let (window, flag) = (b.expose(b.blank(store, len)), b.expose(b.blank(other, 1)));
        let key = window.key();
        let batch = Batch::from_iter([Piece::new(&key, 0, len)]);
        let earlier = [Put, PutBatch, Apply, Get, GetBatch, Fetch];
        let later = [Put, Get, GetBatch, Fetch, Flag, Tagged, Active, Stream];
        for case @ (earlier, later) in earlier.into_iter().flat_map(|it| later.map(|to| (it, to))) {
            window.write(0, old).unwrap();
            flag.write(0, &[BLANK]).unwrap();
            let (mut get, mut fetch) = (None, None);
            match earlier {
                Put => a.put(&key, 0, new).detach(),
                PutBatch => a.put_batch(&batch, new).detach(),
                Apply => a.atomic(&key, last, Atomic::Swap(tail(new))).detach(),
                Get => get = Some(a.get(&key, 0, vec![0; len])),
                GetBatch => get = Some(a.get_batch(&batch, vec![0; len])),
                _ => fetch = Some(a.fetch_atomic(&key, last, Atomic::Or(0_u64))),
            }
            a.fence();
            let expected = tail(if get.is_none() && fetch.is_none() { new } else { old });
            let found = match later {
                Put => {
                    lab.ok(a.put(&key, last, &[REUSED; 8]));
                    expected
                }
                Get => tail(&lab.ok(a.get(&key, last, vec![0; 8]))),
                GetBatch => {
                    let word = Batch::from_iter([Piece::new(&key, last, 8)]);
                    tail(&lab.ok(a.get_batch(&word, vec![0; 8])))
                }
                Fetch => lab.ok(a.fetch_atomic(&key, last, Atomic::Swap(MARK))),
                _ => {
                    signal(lab, later, [&a, &b], &flag);
                    window.atomic(last, Atomic::Swap(MARK)).unwrap()
                }
            };
            lab.ok(a.flush());
            let left = window.atomic(last, Atomic::Or(0)).unwrap();
            let marks = !matches!(later, Get | GetBatch);
            assert_eq!([found, left], [expected, if marks { MARK } else { expected }], "{case:?}");
            assert!(get.is_none_or(|get| lab.ok(get) == old), "{case:?}");
            assert!(fetch.is_none_or(|fetch| lab.ok(fetch) == tail(old)), "{case:?}");
        }
    }
}

/// Returns as soon as the second side has heard from the first.
fn signal<M: Mode>(lab: &Lab<M>, kind: Kind, [a, b]: [&Side<M>; 2], flag: &ucp::Window<M>) {
    match kind {
        Kind::Tagged => a.tag_send(1, b"x").detach(),
        Kind::Active => a.am_send(1, b"", b"x").detach(),
        Kind::Stream => a.stream_send(b"x").detach(),
        _ => a.put(&flag.key(), 0, b"x").detach(),
    }
    match kind {
        Kind::Tagged => drop(lab.ok(b.tag_recv(1))),
        Kind::Active => lab.ok(b.am_recv(1)).reject(),
        Kind::Stream => lab.assert_reads(b, b"x"),
        _ => lab.until(|| is_written(flag, 0)),
    }
}

/// R9, C1: many rounds of a put, a fence and a flag, the first of them before there is a connection.
fn a_flag_behind_a_fence_vouches_for_its_put<M: Mode>(lab: &Lab<M>) {
    const LEN: usize = 9000;
    let rounds = lab.many(120);
    let bytes = pattern(0, rounds * LEN);
    for stores in [[0, 0], [0, 1], [1, 0]] {
        let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
        let [data, flag] = [(stores[0], bytes.len()), (stores[1], 8)].map(|(store, len)| {
            let buffer = [pending.server.alloc(len).unwrap(), vec![0; len].into()];
            pending.server.expose(buffer.into_iter().nth(store).unwrap(), Access::Write).unwrap()
        });
        let post = |round: usize| {
            a.put(&data.key(), round * LEN, &bytes[round * LEN..][..LEN]).detach();
            a.fence();
            a.atomic(&flag.key(), 0, Atomic::Add(1_u64)).detach();
        };
        (0..rounds / 2).for_each(post);
        let _b = lab.answer(pending);
        (rounds / 2..rounds).for_each(post);
        // It waits for all that the fences are holding.
        let close = a.close();
        let (mut checked, mut block) = (0, [0; LEN]);
        lab.until(|| {
            let flagged = flag.atomic(0, Atomic::Or(0_u64)).unwrap() as usize;
            for round in (checked..flagged).rev() {
                data.read(round * LEN, &mut block).unwrap();
                assert_same(&block, &bytes[round * LEN..][..LEN]);
            }
            checked = flagged;
            checked == rounds
        });
        lab.ok(close);
    }
}

/// R9, A1, A5, A6, A13, P3.2.
fn a_fence_holds_until_what_is_before_it_has_ended_in_any_way<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Library, 8));
    let key = window.key();
    lab.resolve(&a, &key);
    // It does not wait for messages.
    let unmatched = a.tag_send(9, pattern(0, a.eager() + 1));
    a.fence();
    lab.ok(a.get(&key, 0, vec![0]));
    lab.cancel(unmatched, How::Abort);

    for how in How::ALL.map(Some).into_iter().chain([None]) {
        lab.sync(&a, &b);
        let frozen = lab.freeze(&b.worker);
        let stuck = a.get(&unknown_key(), 0, vec![0]);
        a.fence();
        let tries = [a.try_tag_send(1, b"x"), a.try_stream_send(b"x"), a.try_put(&key, 0, b"x")];
        assert_eq!(tries.map(Result::unwrap), [false; 3]);
        let batch = Batch::from_iter([Piece::new(&key, 0, 1)]);
        let held = [
            a.tag_send(1, b"x"),
            a.am_send(1, b"", b"x"),
            a.stream_send(b"x"),
            a.put(&key, 0, b"x"),
            a.put_batch_notify(&batch, b"x", 1, ""),
        ];
        let atomic = a.atomic(&key, 0, Atomic::Swap(0_u64));
        a.fence();
        let kept = a.tag_send(2, b"kept");
        assert_eq!(
            lab.fails(atomic.timeout(SOON), How::Timeout.kind()).outcome(),
            Outcome::Withdrawn
        );
        for request in held {
            assert_eq!(lab.cancel(request, How::Abort).unwrap().outcome(), Outcome::Withdrawn);
        }
        assert!(!kept.is_finished());
        if let Some(how) = how {
            lab.cancel(stuck, how);
            lab.ok(kept);
            drop(frozen);
        } else {
            drop(frozen);
            lab.ok(kept);
            lab.fails(stuck, ErrorKind::InvalidKey);
        }
        assert_same(&lab.ok(b.tag_recv(TagPattern::ANY)), b"kept");
    }
    lab.ok(a.flush());
    assert_all(&contents(&window), BLANK);

    let _frozen = lab.freeze(&b.worker);
    let stuck = a.get(&unknown_key(), 0, vec![0]);
    a.fence();
    let held = [stuck, a.put(&key, 0, vec![0]), a.tag_send(1, vec![0])];
    a.force_close();
    for request in held {
        assert_eq!(lab.fails(request, ErrorKind::Aborted).outcome(), Outcome::Withdrawn);
    }
}

/// R10, P5.3, P3.5, A7.
fn a_workers_flush_covers_every_endpoint_and_loses_no_failure<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    lab.ok(worker.flush());
    let links = [(); 3].map(|()| lab.link(&worker, &lab.manual()));
    let bytes = pattern(0, several_turns(lab));
    let windows = links.each_ref().map(|(_, b)| b.expose(b.blank(Store::Heap, bytes.len())));
    for ((a, _), window) in links.iter().zip(&windows) {
        a.put(&window.key(), 0, bytes).detach();
    }
    lab.ok(worker.flush());
    windows.iter().for_each(|window| assert_same(&contents(window), bytes));

    let [(first, _), (second, _), (third, slow)] = &links;
    for how in How::ALL {
        first.put(&unknown_key(), 0, b"x").detach();
        second.put(&windows[1].key(), usize::MAX, b"x").detach();
        let frozen = lab.freeze(&slow.worker);
        third.tag_send(1, b"").detach();
        let flush = worker.flush();
        lab.assert_pending(&flush, first);
        lab.cancel(flush, how);
        drop(frozen);
        let mut kinds = [(); 2].map(|()| lab.finish(worker.flush()).unwrap_err().kind());
        kinds.sort_by_key(|kind| *kind != ErrorKind::InvalidKey);
        assert_eq!(kinds, [ErrorKind::InvalidKey, ErrorKind::OutOfBounds]);
        lab.ok(worker.flush());
    }

    // One that has failed and is dropped leaves its failure to the endpoint's own.
    first.put(&unknown_key(), 0, b"x").detach();
    let unseen = worker.flush();
    lab.until(|| unseen.is_finished());
    drop(unseen);
    lab.fails(first.flush(), ErrorKind::InvalidKey);

    // Only an endpoint that has lost something fails it, and only once.
    second.force_close();
    lab.ok(worker.flush());
    let _frozen = lab.freeze(&slow.worker);
    lab.ok(third.tag_send(1, b""));
    let flush = worker.flush();
    third.force_close();
    assert_eq!(lab.fails(flush, ErrorKind::Aborted).peer_addr(), third.peer_addr());
    lab.ok(worker.flush());
    first.tag_send(1, bytes).detach();
    first.force_close();
    let unseen = worker.flush();
    lab.until(|| unseen.is_finished());
    drop(unseen);
    assert_eq!(lab.fails(worker.flush(), ErrorKind::Aborted).outcome(), Outcome::Unknown);
    lab.ok(worker.flush());
    assert_eq!(worker.usage().requests, 0);
}

conformance!(
    nothing_overtakes_a_fence,
    a_flag_behind_a_fence_vouches_for_its_put,
    a_fence_holds_until_what_is_before_it_has_ended_in_any_way,
    a_workers_flush_covers_every_endpoint_and_loses_no_failure,
);
