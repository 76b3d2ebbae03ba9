//! Batches, and their notices.

use ucp::{Batch, Buffer, Key, Piece, Request, Window, op};

use crate::atomics::inflated;
use crate::harness::setup::Fabric;
use crate::harness::*;

/// B1, L1, E1: random pieces over two windows and a lease, and three kinds of local buffer.
fn a_batch_moves_exactly_its_pieces<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let plans = [(40, lab.many(200)), (3000, lab.many(40)), (several_turns(lab) / 2, 2)];
    for (round, (cell, cells)) in plans.into_iter().enumerate() {
        let (mut random, len) = (lab.random(round as u64), cell * cells);
        let windows = [0, 1, round % 2].map(|store| b.expose(b.blank(STORES[store], len)));
        let cut = len / 3;
        let lease = windows[2].lease([cut..len, 0..cut], Access::ReadWrite).unwrap();
        let keys = [windows[0].key(), windows[1].key(), lease.key()];

        // Each piece has a cell to itself on either side. The model has the three buffers as one.
        let (mut batch, mut rows, mut order) = (Batch::new(), vec![], Vec::from_iter(0..3 * cells));
        random.shuffle(&mut order);
        for (local, remote) in order.into_iter().enumerate() {
            let count = [1, 1, 2, 7][random.usize(..4)];
            let row = [random.usize(..=cell / count), cell / count][random.usize(..2)];
            let [far, near] = [(); 2].map(|()| random.usize(row..=cell / count));
            let piece = Piece::new(&keys[remote / cells], remote % cells * cell, row);
            batch.push(piece.strided(count, far, near).local(local / cells, local % cells * cell));
            rows.extend(
                (0..count).map(|n| (local * cell + n * near, remote * cell + n * far, row)),
            );
        }
        assert_eq!(batch.total_len(), rows.iter().map(|(.., row)| row).sum::<usize>());
        let source = pattern(round, 3 * len);
        let [mut there, mut back] = [(); 2].map(|()| vec![BLANK; 3 * len]);
        for (local, remote, row) in rows {
            there[remote..][..row].copy_from_slice(&source[local..][..row]);
            back[local..][..row].copy_from_slice(&source[local..][..row]);
        }
        there[2 * len..].rotate_right(cut);

        let own = a.expose(a.copy(STORES[round % 2], &source[2 * len..]));
        let range = || own.range(0, len).unwrap();
        let sources = (a.copy(Store::Library, &source[..len]), &source[len..2 * len], range());
        lab.ok(a.put_batch(&batch, sources));
        lab.ok(a.flush());
        assert_same(&windows.each_ref().map(contents).concat(), &there);

        own.write(0, &vec![BLANK; len]).unwrap();
        let get = a.get_batch(&batch, (vec![BLANK; len], a.blank(Store::Library, len), range()));
        // It is posted again, and changed, while it is in flight.
        let again = a.get_batch(&batch, vec![vec![BLANK; len]; 3]);
        batch.push(Piece::new(&unknown_key(), 0, 1).local(0, 0));
        let (first, second, _) = lab.ok(get);
        assert_same(&[&first[..], &second, &contents(&own)].concat(), &back);
        assert_same(&lab.ok(again).concat(), &back);

        // Pieces that have no place of their own run on through the list.
        let mut run = Batch::from_iter([Piece::new(&keys[1], 0, 1).local(1, 0)]);
        run.extend([Piece::new(&keys[1], 1, len - 1), Piece::new(&keys[0], 0, len)]);
        let list = |last| [1, cell + 1, 0, 2 * len - cell - 3, last].map(|len| vec![BLANK; len]);
        lab.fails(a.get_batch(&run, list(1)), ErrorKind::OutOfBounds);
        let got = lab.ok(a.get_batch(&run, list(2)));
        assert_same(&got.concat(), &[&[BLANK], &there[len..2 * len], &there[..len]].concat());
        windows[..2].iter().for_each(|window| window.write(0, &vec![REUSED; len]).unwrap());
        lab.ok(a.put_batch(&run, got));
        lab.ok(a.flush());
        assert_same(&windows.each_ref().map(contents).concat(), &there);
        let bounded = Batch::from_iter([Piece::new(&keys[0], 0, 2).local(0, 0)]);
        lab.fails(a.get_batch(&bounded, list(2)), ErrorKind::OutOfBounds);
    }
}

/// B1.
#[test]
fn neighbours_are_merged() {
    let (key, other) = (unknown_key(), Key::from_bytes(&[b"ucpk\x01\x03", &[1; 24][..]].concat()));
    let (at, other) = (|offset, len| Piece::new(&key, offset, len), other.unwrap());
    let batches: [(&[Piece], _); 6] = [
        (&[at(0, 4), at(4, 4), at(99, 0), at(8, 2).strided(3, 2, 2)], (1, 14)),
        (&[at(0, 4), Piece::new(&other, 0, 4).local(1, 0), at(4, 4).local(0, 4)], (2, 12)),
        (&[at(0, 4), at(5, 4)], (2, 8)),
        (&[at(0, 4), at(4, 4).local(0, 5)], (2, 8)),
        (&[at(0, 4), at(4, 4).local(1, 4)], (2, 8)),
        (&[at(0, 4).strided(2, 8, 4), at(4, 4).local(0, 4), at(0, 4).strided(0, 1, 1)], (2, 12)),
    ];
    for (pieces, expected) in batches {
        let batch = Batch::from_iter(pieces.iter().copied());
        assert_eq!((batch.count(), batch.total_len()), expected, "{pieces:?}");
    }
}

/// B1, B2, A5, A6, P2.1, P2.3, P2.4.
fn a_batch_of_very_many_pieces_arrives_whole_and_can_be_aborted_part_way<M: Mode>(lab: &Lab<M>) {
    const PIECE: usize = 24;
    // Only this thread moves the bytes, so it can stop them half way.
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let count = match lab.fabric() {
        Fabric::Verbs | Fabric::Striped => 1500,
        // Its puts go in frames, of which one turn sends more.
        fabric if fabric.is_rdma() => 20_000,
        _ => 120_000,
    };
    let bytes = pattern(0, count * PIECE);
    let reversed = bytes.rchunks(PIECE).collect::<Vec<_>>().concat();
    let store = STORES[usize::from(lab.has_threads())];
    let (window, own) = (b.expose(b.blank(store, bytes.len())), a.expose(a.copy(store, bytes)));
    let piece = |n| Piece::new(&window.key(), n * PIECE, PIECE);
    let (batch, range) = (Batch::from_iter((0..count).rev().map(piece)), own.range(0, own.len()));
    let (range, reused) = (range.unwrap(), vec![REUSED; bytes.len()]);
    assert_eq!(batch.count(), count);

    let put = a.put_batch(&batch, range.clone());
    lab.until(|| is_written(&window, bytes.len() - 1));
    assert_eq!(lab.cancel(put, How::Abort).unwrap().outcome(), Outcome::Unknown);
    own.write(0, &reused).unwrap();
    lab.ok(a.flush());
    assert!(!is_written(&window, 0) && !contents(&window).contains(&REUSED));

    lab.ok(a.put_batch(&batch, bytes));
    lab.ok(a.flush());
    assert_same(&contents(&window), &reversed);

    own.write(0, &vec![BLANK; bytes.len()]).unwrap();
    let get = a.get_batch(&batch, range);
    lab.until(|| is_written(&own, 0));
    lab.cancel(get, How::Abort);
    assert!(is_partly_written(&contents(&own)));
    own.write(0, &reused).unwrap();
    assert_same(&lab.ok(a.get_batch(&batch, a.blank(store, bytes.len()))), bytes);
    assert_all(&contents(&own), REUSED);
}

/// B3, B4, C6, P6.3, P3.2.
fn a_batch_that_does_not_fit_moves_nothing_and_an_empty_one_succeeds<M: Mode>(lab: &Lab<M>) {
    use ErrorKind::{AccessDenied, InvalidKey, OutOfBounds};
    const MAX: usize = usize::MAX;
    let (a, b) = lab.pair();
    for store in STORES {
        let window = b.expose(b.copy(store, pattern(0, 16)));
        let [readable, writable] =
            [Access::Read, Access::Write].map(|it| b.worker.expose(vec![BLANK], it).unwrap());
        let at = |offset, len| Piece::new(&window.key(), offset, len);
        let refused = |pieces: &[Piece], kind| {
            let batch = Batch::from_iter(pieces.iter().copied());
            let get = a.get_batch_notify(&batch, vec![BLANK; 8], 1, "");
            assert_all(&lab.fails(get, kind).into_buffer().unwrap(), BLANK);
            lab.fails(a.put_batch_notify(&batch, vec![REUSED; 8], 1, ""), kind);
        };
        let misfits = [
            at(15, 2),
            at(17, 0),
            at(0, 8),
            at(0, 1).local(1, 0),
            at(0, 1).strided(3, 8, 1),
            at(0, 1).strided(3, 1, 4),
            at(MAX, 2),
            at(0, 2).local(0, MAX),
            at(0, 1).strided(3, MAX / 2 + 1, 1),
            at(0, 2).strided(MAX, 0, 0),
            at(0, 1).strided(MAX / 2, 0, 0),
        ];
        misfits.into_iter().for_each(|misfit| refused(&[at(0, 1), misfit], OutOfBounds));
        let one_way = [&readable, &writable].map(|it| Piece::new(&it.key(), 0, 1));
        refused(&[at(0, 1), one_way[0], one_way[1]], AccessDenied);
        // Only the target can tell these.
        let longer = [0, 16].map(|offset| Piece::new(&inflated(&window.key()), offset, 1));
        refused(&longer, OutOfBounds);
        refused(&[Piece::new(&unknown_key(), 0, 1)], InvalidKey);
        refused(&[Piece::new(&unknown_key(), 0, 0)], InvalidKey);
        // Each has been reported already.
        lab.ok(a.flush());
        lab.assert_no_message(&a, &b);
        assert_same(&contents(&window), pattern(0, 16));

        for empty in [Batch::new(), Batch::from_iter([at(16, 0)])] {
            assert_eq!(lab.ok(a.get_batch(&empty, vec![BLANK])), [BLANK]);
            lab.ok(a.put_batch(&empty, b""));
            lab.ok(a.get_batch_notify(&empty, vec![0; 0], 1, "got"));
            lab.ok(a.put_batch_notify(&empty, b"", 1, "put"));
            [b"got", b"put"].iter().for_each(|it| assert_same(&lab.ok(b.tag_recv(1)), *it));
        }
    }
    lab.ok(a.close());
    lab.fails(a.put_batch_notify(&Batch::new(), b"", 1, ""), ErrorKind::Closed);
    assert_eq!(a.worker.usage().requests, 0);
}

/// P2.1, P2.2: one turn copies the last byte, and then finds the deadline passed.
fn a_batch_whose_bytes_have_all_arrived_is_not_timed_out<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.worker());
    let window = b.expose(b.copy(Store::Library, pattern(1, 64)));
    lab.resolve(&a, &window.key());
    let batch = Batch::from_iter([Piece::new(&window.key(), 0, 64)]);
    match lab.finish(a.get_batch(&batch, vec![BLANK; 64]).timeout(Duration::ZERO)) {
        Ok(buffer) => assert_same(&buffer, pattern(1, 64)),
        Err(failure) => {
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            // A device may finish the read while the abort waits for it.
            assert!(lab.fabric().is_rdma() || failure.into_buffer().unwrap() == [BLANK; 64]);
        }
    }
}

/// Two windows that are reached in different ways, and one batch over all their bytes.
struct Blocks<M: Mode> {
    windows: [Window<M>; 2],
    batch: Batch,
    bytes: &'static [u8],
    puts: bool,
}

impl<M: Mode> Blocks<M> {
    fn new(owner: &Side<M>, bytes: &'static [u8], puts: bool) -> Self {
        let half = bytes.len() / 2;
        let windows = [0, 1].map(|n| match puts {
            true => owner.expose(owner.blank(STORES[n], half)),
            false => owner.expose(owner.copy(STORES[n], &bytes[n * half..][..half])),
        });
        let batch = windows.iter().map(|window| Piece::new(&window.key(), 0, half)).collect();
        Self { windows, batch, bytes, puts }
    }

    fn post(&self, from: &Side<M>, notice: &'static [u8]) -> Request<op::Transfer<Buffer>, M> {
        if self.puts {
            from.put_batch_notify(&self.batch, from.copy(Store::Library, self.bytes), 1, notice)
        } else {
            let buffer = from.blank(Store::Library, self.bytes.len());
            from.get_batch_notify(&self.batch, buffer, 1, notice)
        }
    }

    /// What an owner does when it has the notice.
    #[track_caller]
    fn recycle(&self) {
        assert_same(&self.windows.each_ref().map(contents).concat(), self.bytes);
        self.windows.iter().for_each(|it| it.write(0, &vec![REUSED; it.len()]).unwrap());
    }
}

/// B4, R9, P3.5, P4.3, P5.3.
fn a_notice_follows_the_last_byte_and_is_covered_by_a_flush_or_close<M: Mode>(lab: &Lab<M>) {
    let bytes = pattern(0, 2 * several_turns(lab));
    for puts in [false, true] {
        let (a, b) = lab.staged();
        let long = pattern(1, a.eager() + 1);
        for notice in [&b""[..], long] {
            let blocks = Blocks::new(&b, bytes, puts);
            let batch = blocks.post(&a, notice);
            a.fence();
            a.tag_send(1, b"behind the fence").detach();
            assert_same(&lab.ok(b.tag_recv(1)), notice);
            blocks.recycle();
            assert_same(&lab.ok(batch), bytes);
            assert_same(&lab.ok(b.tag_recv(1)), b"behind the fence");

            let blocks = Blocks::new(&b, bytes, puts);
            blocks.post(&a, notice).detach();
            lab.ok(a.flush());
            let receive = b.tag_recv(1);
            assert!(receive.is_finished());
            assert_same(&lab.ok(receive), notice);
            blocks.recycle();
        }

        // One key is stale, as the endpoint may not know yet.
        for (gone, detached) in [(0, false), (1, false), (0, true), (1, true)] {
            let mut blocks = Blocks::new(&b, bytes, puts);
            lab.resolve(&a, &blocks.windows[gone].key());
            blocks.windows[gone] = b.expose(vec![].into());
            if detached {
                blocks.post(&a, b"").detach();
                lab.fails(a.flush(), ErrorKind::InvalidKey);
            } else {
                lab.fails(blocks.post(&a, b""), ErrorKind::InvalidKey);
            }
            lab.ok(a.flush());
            lab.assert_no_message(&a, &b);
        }

        // Its endpoint's last handle goes, which closes that.
        let (blocks, _worker) = (Blocks::new(&b, bytes, puts), a.worker.clone());
        blocks.post(&a, long).detach();
        drop(a);
        assert_eq!(lab.finish(b.closed()).kind(), ErrorKind::Closed);
        assert_same(&lab.ok(b.tag_recv(1)), long);
        blocks.recycle();
    }
}

/// A14, B4, P2.1 to P2.4. A long notice keeps the request pending after the last byte.
fn a_batch_that_is_interrupted_at_any_stage_sends_its_notice_only_if_it_succeeds<M: Mode>(
    lab: &Lab<M>,
) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let (len, notice) = (2 * several_turns(lab), pattern(1, a.eager() + 1));
    for (puts, how) in [(false, How::Abort), (true, How::Timeout), (true, How::Drop)] {
        stages(lab, len, how, &mut |case| {
            let blocks = Blocks::new(&b, pattern(case.seed, len), puts);
            let batch = blocks.post(&a, notice);
            case.advance(&batch, [&b, &a]);
            let result = lab.interrupt(batch, how).map(|result| match result {
                Ok(buffer) => {
                    assert_same(&buffer, blocks.bytes);
                    (true, overwrite(buffer))
                }
                result => (false, reuse(failed(result, how.kind()))),
            });
            lab.ok(a.flush());
            let noticed = b.try_tag_probe(1).is_some();
            if noticed {
                assert_same(&lab.ok(b.tag_recv(1)), notice);
                blocks.recycle();
            }
            lab.assert_no_message(&a, &b);
            if let Some((succeeded, buffer)) = result {
                assert_eq!(noticed, succeeded);
                assert_all(&buffer, REUSED);
            }
            noticed
        });
    }
    assert_eq!(a.worker.usage().requests, 0);
}

/// P6.4, L2, P3.2, B4.
fn a_batch_ends_with_its_buffers_window_or_with_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let blocks = Blocks::new(&b, pattern(0, 2 * lab.large()), false);
    let own = a.expose(a.blank(Store::Library, blocks.bytes.len()));
    let get = a.get_batch_notify(&blocks.batch, (own.range(0, own.len()).unwrap(), vec![0]), 1, "");
    lab.until(|| is_written(&own, 0));
    let buffer = overwrite(lab.ok(own.revoke()));
    lab.fails(get, ErrorKind::Revoked);
    lab.assert_no_message(&a, &b);
    assert_all(&buffer, REUSED);

    let notifying = a.put_batch_notify(&Batch::new(), b"", 1, pattern(1, a.eager() + 1));
    let moving = a.get_batch_notify(&blocks.batch, buffer, 1, "");
    lab.turn();
    a.force_close();
    assert!(notifying.is_finished() && moving.is_finished());
    assert_eq!(lab.fails(notifying, ErrorKind::Aborted).outcome(), Outcome::Unknown);
    lab.fails(moving, ErrorKind::Aborted);
    assert_eq!(a.worker.usage().requests, 0);
}

/// A multiple of 8 that is more than one step of a transfer moves.
pub fn several_turns<M: Mode>(lab: &Lab<M>) -> usize {
    match lab.fabric() {
        fabric if fabric == Fabric::Sim || fabric.is_rdma() => 72 * KIB,
        _ => 1100 * KIB,
    }
}

/// A [sweep](Lab::sweep) of one length and one interruption, whose stores take turns.
pub fn stages<M: Mode>(lab: &Lab<M>, len: usize, how: How, trial: &mut dyn FnMut(&Case) -> bool) {
    let step = |turns: usize| 1 + if lab.fabric().is_rdma() { 2 * turns } else { turns / 3 };
    let all = std::iter::successors(Some(0), |turns| Some(turns + step(*turns)));
    let case = |(seed, turns): (usize, _)| Case { len, store: STORES[seed % 2], how, turns, seed };
    let last =
        all.take_while(|turns| *turns < 1 << 24).enumerate().map(case).position(|it| trial(&it));
    assert!(last.expect("the request never ends") > 0, "it was never interrupted");
}

conformance!(
    a_batch_moves_exactly_its_pieces,
    a_batch_of_very_many_pieces_arrives_whole_and_can_be_aborted_part_way,
    a_batch_that_does_not_fit_moves_nothing_and_an_empty_one_succeeds,
    a_notice_follows_the_last_byte_and_is_covered_by_a_flush_or_close,
    a_batch_that_is_interrupted_at_any_stage_sends_its_notice_only_if_it_succeeds,
    a_batch_whose_bytes_have_all_arrived_is_not_timed_out,
    a_batch_ends_with_its_buffers_window_or_with_its_endpoint,
);
