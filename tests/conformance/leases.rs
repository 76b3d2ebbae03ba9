//! Leases.

use std::ops::Range;

use ucp::{Atomic, Key, Lease, Window};

use crate::atomics::inflated;
use crate::batches::{several_turns, stages};
use crate::harness::*;

/// E1, R3, P6.3, C6.
fn a_lease_reaches_its_ranges_as_one_run_and_nothing_else<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    // The first has more ranges than one frame describes, except over RDMA.
    let plans = [(if lab.fabric().is_rdma() { 200 } else { 3000 }, 5), (3, several_turns(lab))];
    for ((count, len), stores) in plans.into_iter().flat_map(|it| [(it, [0, 0]), (it, [0, 1])]) {
        let size = count * (len + 1);
        let windows = stores.map(|store| b.expose(b.blank(STORES[store], size)));
        // They run backwards, from one window to the other, with a byte between them.
        let places = || (0..count).rev().map(|n| (n % 2, n * (len + 1)));
        let ranges = places().map(|(window, offset)| windows[window].range(offset, len).unwrap());
        let lease = b.worker.lease(ranges, Access::ReadWrite).unwrap();
        let (key, bytes) = (lease.key(), pattern(count, count * len));
        assert_eq!((key.len(), key.access()), (bytes.len(), Access::ReadWrite));

        lab.ok(a.put(&key, 0, bytes));
        lab.fails(a.get(&inflated(&key), 1, vec![0; bytes.len()]), ErrorKind::OutOfBounds);
        a.put(&inflated(&key), 1, vec![REUSED; bytes.len()]).detach();
        lab.fails(a.flush(), ErrorKind::OutOfBounds);
        let mut expected = [(); 2].map(|()| vec![BLANK; size]);
        for ((window, offset), bytes) in places().zip(bytes.chunks(len)) {
            expected[window][offset..][..len].copy_from_slice(bytes);
        }
        assert_same(&windows.each_ref().map(contents).concat(), &expected.concat());
        let end = bytes.len();
        for part in [0..end, 1..3, len - 1..len + 1, len..2 * len, 2..2, end..end] {
            let get = a.get(&key, part.start, a.blank(STORES[part.start % 2], part.len()));
            assert_same(&lab.ok(get), &bytes[part.clone()]);
            lab.ok(a.put(&key, part.start, &bytes[part]));
        }
        lab.ok(a.flush());
        assert_same(&windows.each_ref().map(contents).concat(), &expected.concat());
    }

    for store in STORES {
        let window = b.expose(b.blank(store, 16));
        let readable = lease(&window, 0..8, Access::Read).unwrap();
        let writable = lease(&window, 8..16, Access::Write).unwrap();
        lab.resolve(&a, &readable.key());
        a.put(&inflated(&readable.key()), 0, b"x").detach();
        lab.fails(a.flush(), ErrorKind::AccessDenied);
        lab.fails(a.get(&inflated(&writable.key()), 0, vec![0]), ErrorKind::AccessDenied);
        lab.until(|| a.try_put(&writable.key(), 7, b"x").unwrap());
        lab.ok(a.flush());
        assert_same(&contents(&window), &[&[BLANK; 15][..], b"x"].concat());
        for empty in [window.lease([], Access::ReadWrite), lease(&window, 3..3, Access::ReadWrite)]
        {
            let empty = empty.unwrap();
            lab.ok(a.put(&empty.key(), 0, b""));
            lab.ok(a.get(&empty.key(), 0, vec![0; 0]));
            lab.ok(a.flush());
        }
    }
}

/// E1, E2, E3, against a model.
#[test]
fn a_lease_is_refused_exactly_if_it_may_not_be_made() {
    let worker = ucp::LocalWorker::new().unwrap();
    let window = worker.expose(vec![0; 64], Access::ReadWrite).unwrap();
    let (mut random, mut refused) = (fastrand::Rng::with_seed(0), 0);
    let mut live: Vec<(Lease<_>, Vec<usize>)> = Vec::new();
    for _ in 0..3000 {
        let access = [Access::Read, Access::Read, Access::Write, Access::ReadWrite];
        let access = access[random.usize(..4)];
        let mut range = |_| Some(random.usize(..=64)).map(|at| at..64.min(at + random.usize(..6)));
        let ranges: Vec<_> = (0..3).filter_map(&mut range).collect();
        let bytes: Vec<_> = ranges.iter().cloned().flatten().collect();
        let writes = access != Access::Read;
        let with_itself = writes && (0..bytes.len()).any(|n| bytes[..n].contains(&bytes[n]));
        let rivals = live.iter().filter(|(it, _)| writes || it.key().access() != Access::Read);
        if with_itself || rivals.flat_map(|(_, its)| its).any(|byte| bytes.contains(byte)) {
            failed(window.lease(ranges, access), ErrorKind::Leased);
            refused += 1;
        } else {
            live.push((window.lease(ranges, access).unwrap(), bytes));
        }
        if live.len() > 4 {
            let (old, _) = live.swap_remove(random.usize(..live.len()));
            (0..random.u8(..3)).for_each(|_| old.revoke().wait().unwrap());
        }
    }
    assert!((500..2500).contains(&refused), "{refused} were refused");
    drop(live);

    let readable = worker.expose(vec![0; 8], Access::Read).unwrap();
    let foreign = ucp::LocalWorker::new().unwrap().expose(vec![0; 8], Access::ReadWrite).unwrap();
    let revoked = worker.expose(vec![0; 8], Access::ReadWrite).unwrap().range(0, 8).unwrap();
    let refusals = [
        (readable.range(0, 8).unwrap(), ErrorKind::AccessDenied),
        (foreign.range(0, 8).unwrap(), ErrorKind::InvalidInput),
        (revoked, ErrorKind::Revoked),
    ];
    for (range, kind) in refusals {
        failed(worker.lease([window.range(0, 64).unwrap(), range], Access::Write), kind);
    }
    for range in [0..65, Range { start: 9, end: 8 }] {
        failed(lease(&window, range, Access::Read), ErrorKind::OutOfBounds);
    }
    // None of those has kept a byte.
    _ = lease(&window, 0..64, Access::Write).unwrap();
    _ = lease(&foreign, 0..8, Access::Write).unwrap();
}

/// E3, P6.1, P6.2, R4, R6: a block is recycled while its neighbour is being read and written.
fn a_revoke_at_any_stage_keeps_the_block_safe_and_disturbs_nothing_else<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let len = 2 * several_turns(lab);
    let reused = vec![REUSED; len];
    for (writes, store) in [false, true].into_iter().flat_map(|it| STORES.map(|store| (it, store)))
    {
        let (pool, mut refused) = (b.expose(b.blank(store, 2 * len)), 0);
        let neighbour = lease(&pool, len..2 * len, Access::ReadWrite).unwrap();
        let mut trial = |case: &Case| {
            let bytes = pattern(case.seed, len);
            let access = if writes { Access::Write } else { Access::Read };
            let block = lease(&pool, 0..len, access).unwrap();
            let own = if writes { pool.write(0, &reused) } else { pool.write(0, bytes) };
            own.and(pool.write(len, bytes)).unwrap();
            let transfer = match writes {
                true => a.put(&block.key(), 0, a.copy(case.store, bytes)),
                false => a.get(&block.key(), 0, a.blank(case.store, len)),
            };
            let flush = a.flush();
            let others = [
                a.get(&neighbour.key(), 0, vec![0; len / 2]),
                a.put(&neighbour.key(), len / 2, bytes[..len / 2].to_vec()),
            ];
            let ended = case.advance(&flush, [&b, &a]);
            let frozen = lab.freeze(&a.worker);
            lab.ok(block.revoke());
            let whole = contents(&pool)[..len] == *bytes;
            pool.write(0, &reused).unwrap();
            drop(frozen);
            let result = lab.finish(transfer).map_err(ucp::Error::from);
            match lab.finish(flush).and(result) {
                Ok(buffer) => assert!(whole && *buffer == *bytes),
                result => {
                    failed(result, ErrorKind::InvalidKey);
                    refused += 1;
                }
            }
            others.into_iter().for_each(|it| assert_same(&lab.ok(it), &bytes[..len / 2]));
            lab.ok(a.flush());
            assert_same(
                &contents(&pool),
                &[&reused, &bytes[..len / 2], &bytes[..len / 2]].concat(),
            );
            ended
        };
        stages(lab, len, How::Abort, &mut trial);
        assert!(refused > 0);
    }
}

/// E3, P6.3, A12.
fn dropping_a_lease_its_expiry_and_its_windows_revoke_each_end_it<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (store, way) in STORES.into_iter().flat_map(|it| [0, 1, 2, 3, 4].map(|way| (it, way))) {
        let [kept, other] = [(); 2].map(|()| b.expose(b.blank(store, 16)));
        let ranges = [&kept, &other].map(|window| window.range(0, 8).unwrap());
        let ending = b.worker.lease(ranges, Access::ReadWrite).unwrap();
        let (key, lasting) = (ending.key(), lease(&kept, 8..16, Access::Read).unwrap());
        // Each of these is replaced by a later one.
        ending.expire_after(NEVER);
        lasting.expire_after(NEVER);
        lasting.expire_after(Duration::MAX);
        for key in [&key, &lasting.key()] {
            lab.resolve(&a, key);
        }
        failed(lease(&kept, 0..1, Access::Read), ErrorKind::Leased);
        How::ALL.into_iter().for_each(|how| drop(lab.cancel(ending.ended(), how)));
        let (ended, lasts) = (ending.ended(), lasting.ended());
        assert!(ending.is_live() && !ended.is_finished());
        let mut ending = Some(ending);
        match (way, ending.as_ref().unwrap()) {
            (0, _) => ending = None,
            (1, it) => it.expire_after(SOON),
            (2, it) => it.expire_at(lab.now()),
            (3, it) => drop(it.revoke()),
            _ => assert_all(&lab.ok(other.revoke()), BLANK),
        }
        lab.ok(ended);
        _ = lease(&kept, 0..8, Access::Write).unwrap();
        assert_stale(lab, &a, &key);
        if let Some(ended) = ending {
            assert!(!ended.is_live() && ended.ended().is_finished());
            // It does not free the ranges a second time.
            let _next = lease(&kept, 0..8, Access::Write).unwrap();
            lab.ok(ended.revoke());
            failed(lease(&kept, 0..1, Access::Read), ErrorKind::Leased);
        }
        assert_all(&lab.ok(a.get(&lasting.key(), 0, vec![0; 8])), BLANK);
        assert_all(&contents(&kept), BLANK);
        assert!(!lasts.is_finished());
    }
    assert_eq!(b.worker.usage().requests, 0);
}

/// E3, P6.3, R5: more rounds than a lane has grants or guards, and an endpoint remembers keys.
fn leasing_one_block_again_and_again_uses_nothing_up<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let pool = b.expose(b.blank(Store::Library, 8));
    let direct = lab.fabric().is_direct();
    let mut stale = Vec::new();
    for round in 0..if direct { 4200 } else { 40 } {
        let block = lease(&pool, 0..8, Access::ReadWrite).unwrap();
        block.expire_after(NEVER);
        lab.resolve(&a, &block.key());
        stale.extend((round % 1000 == 0).then(|| block.key()));
    }
    let block = lease(&pool, 0..8, Access::ReadWrite).unwrap();
    lab.resolve(&a, &block.key());
    stale.iter().for_each(|key| assert_stale(lab, &a, key));
    let _frozen = lab.fabric().is_one_sided().then(|| lab.freeze(&b.worker));
    assert_all(&lab.ok(a.get(&block.key(), 0, vec![0; 8])), BLANK);
    assert_eq!(b.worker.usage().requests, 0);
}

#[track_caller]
fn assert_stale<M: Mode>(lab: &Lab<M>, peer: &Side<M>, key: &Key) {
    peer.put(key, 0, b"x").detach();
    lab.fails(peer.flush(), ErrorKind::InvalidKey);
    for len in [8, 0] {
        lab.fails(peer.get(key, 0, vec![0; len]), ErrorKind::InvalidKey);
    }
    lab.fails(peer.fetch_atomic(key, 0, Atomic::Add(1_u64)), ErrorKind::InvalidKey);
}

fn lease<M: Mode>(
    window: &Window<M>,
    range: Range<usize>,
    access: Access,
) -> ucp::Result<Lease<M>> {
    window.lease([range], access)
}

conformance!(
    a_lease_reaches_its_ranges_as_one_run_and_nothing_else,
    a_revoke_at_any_stage_keeps_the_block_safe_and_disturbs_nothing_else,
    dropping_a_lease_its_expiry_and_its_windows_revoke_each_end_it,
    leasing_one_block_again_and_again_uses_nothing_up,
);
