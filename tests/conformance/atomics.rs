//! Atomics.

use ucp::{Atomic, Key, Word};

use crate::harness::*;

/// R8, E1: by a peer that fetches, by one that does not, and by the owner.
fn every_operator_changes_exactly_its_word<M: Mode>(lab: &Lab<M>) {
    fn check<M: Mode, T: Word>(lab: &Lab<M>, (a, b): &Pair<M>, narrow: fn(u64) -> T) {
        // The sum carries out of either width.
        const OLD: u64 = 0xf0f0_1234_ff00_5678;
        const OPERAND: u64 = 0x3c3c_ffff_8181_00ff;
        let (old, operand) = (narrow(OLD), narrow(OPERAND));
        let near_miss = narrow(OLD ^ 1 << (8 * size_of::<T>() - 1));
        let operators = [
            (Atomic::Add(operand), OLD.wrapping_add(OPERAND)),
            (Atomic::And(operand), OLD & OPERAND),
            (Atomic::Or(operand), OLD | OPERAND),
            (Atomic::Xor(operand), OLD ^ OPERAND),
            (Atomic::Swap(operand), OPERAND),
            (Atomic::CompareSwap { expected: old, new: operand }, OPERAND),
            (Atomic::CompareSwap { expected: near_miss, new: operand }, OLD),
        ];
        let at = 16 + size_of::<T>();
        for store in STORES {
            let window = b.expose(b.blank(store, 48));
            let lease = window.lease([45..48, 16..32], Access::ReadWrite).unwrap();
            for (atomic, new) in operators {
                for way in 0..5 {
                    window.atomic(at, Atomic::Swap(old)).unwrap();
                    let (key, offset) = [(window.key(), at), (lease.key(), at - 13)][way % 2];
                    let found = match way {
                        0 | 1 => lab.ok(a.fetch_atomic(&key, offset, atomic)),
                        2 | 3 => {
                            lab.ok(a.atomic(&key, offset, atomic));
                            lab.ok(a.flush());
                            old
                        }
                        _ => window.atomic(at, atomic).unwrap(),
                    };
                    let blank = narrow(u64::from_ne_bytes([BLANK; 8]));
                    let left = window.atomic(at, Atomic::Swap(blank)).unwrap();
                    assert_eq!([found, left].map(T::into), [old, narrow(new)].map(T::into));
                    assert_all(&contents(&window), BLANK);
                }
            }
        }
    }
    let pair = lab.pair();
    check(lab, &pair, |word| word);
    check(lab, &pair, |word| word as u32);
}

/// R8, R4, R6, P3.5, P6.3.
fn an_atomic_that_is_refused_touches_nothing<M: Mode>(lab: &Lab<M>) {
    use ErrorKind::{AccessDenied, InvalidInput, InvalidKey, OutOfBounds};
    let (a, b) = lab.pair();
    let add = Atomic::Add(1_u64);
    for store in STORES {
        let mut buffer = b.blank(store, 4 * 32);
        let [both, readable, writable, gone] =
            [Access::ReadWrite, Access::Read, Access::Write, Access::ReadWrite]
                .map(|access| b.worker.expose(buffer.split_to(32).unwrap(), access).unwrap());
        let (cut, stale) = (both.lease([0..4, 16..20], Access::ReadWrite).unwrap(), gone.key());
        lab.ok(a.fetch_atomic(&stale, 0, Atomic::Add(0_u64)));
        let gone = lab.ok(gone.revoke());
        let refusals = [
            (both.key(), 4, InvalidInput),
            (cut.key(), 0, InvalidInput),
            (both.key(), 32, OutOfBounds),
            (both.key(), usize::MAX - 7, OutOfBounds),
            (inflated(&both.key()), 32, OutOfBounds),
            (readable.key(), 0, AccessDenied),
            (inflated(&readable.key()), 0, AccessDenied),
            (stale, 0, InvalidKey),
            (unknown_key(), 0, InvalidKey),
        ];
        // The second time, the endpoint may remember the key.
        for (key, offset, kind) in refusals.into_iter().flat_map(|it| [it; 2]) {
            let error = lab.fails(a.fetch_atomic(&key, offset, add), kind);
            assert_eq!((error.operation(), error.outcome()), (Some("atomic"), Outcome::Withdrawn));
            a.atomic(&key, offset, add).detach();
            let error = lab.fails(a.flush(), kind);
            assert!(kind != InvalidInput || error.operation() == Some("atomic"), "{error}");
        }
        for key in [writable.key(), inflated(&writable.key())] {
            lab.ok(a.atomic(&key, 0, Atomic::Or(0_u64)));
            lab.fails(a.fetch_atomic(&key, 0, add), AccessDenied);
        }
        lab.fails(a.fetch_atomic(&both.key(), 2, Atomic::Add(1_u32)), InvalidInput);
        failed(both.atomic(4, add), InvalidInput);
        failed(both.atomic(32, add), OutOfBounds);
        lab.ok(a.flush());
        assert_all(&[both, readable, writable].each_ref().map(contents).concat(), BLANK);
        assert_all(&gone, BLANK);
    }
}

/// R8, R5, with more atomics than an endpoint has slots.
fn thousands_of_outstanding_atomics_are_each_applied_once<M: Mode>(lab: &Lab<M>) {
    const COUNT: u64 = 1300;
    let (a, b) = lab.staged();
    for store in STORES {
        let window = b.expose(b.copy(store, &[0; 16]));
        let key = window.key();
        lab.resolve(&a, &key);
        let direct = lab.fabric().is_direct() && store == Store::Library;
        let _frozen = direct.then(|| lab.freeze(&b.worker));
        let post = |_| {
            a.atomic(&key, 8, Atomic::Add(1_u32)).detach();
            a.fetch_atomic(&key, 0, Atomic::Add(1_u64))
        };
        let fetches: Vec<_> = (0..COUNT).map(post).collect();
        lab.ok(a.flush());
        assert_eq!(window.atomic(8, Atomic::Or(0_u32)).unwrap(), COUNT as u32);
        assert!(fetches.iter().all(|fetch| fetch.is_finished()));
        let mut found: Vec<_> = fetches.into_iter().map(|fetch| lab.ok(fetch)).collect();
        found.sort_unstable();
        assert!(found.into_iter().eq(0..COUNT));
    }
}

/// A13, P2.1, P2.4, P3.2, C1.
fn an_interrupted_atomic_is_applied_once_or_as_its_outcome_says<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.manual());
    let window = pending.server.expose(vec![0; 8], Access::ReadWrite).unwrap();
    let (key, add) = (window.key(), Atomic::Add(1_u64));
    let take = || window.atomic(0, Atomic::Swap(0_u64)).unwrap();
    for how in How::ALL {
        let errors = [
            lab.cancel(a.atomic(&key, 0, add), how),
            lab.cancel(a.fetch_atomic(&key, 0, add), how),
        ];
        assert!(errors.iter().flatten().all(|error| error.outcome() == Outcome::Withdrawn));
    }
    let kept = a.fetch_atomic(&key, 0, add);
    let b = lab.answer(pending);
    assert_eq!((lab.ok(kept), take()), (0, 1));
    assert!(a.flush().is_finished(), "its reply has left nothing to confirm");

    for how in How::ALL {
        let frozen = lab.freeze(&b.worker);
        let error = lab.cancel(a.fetch_atomic(&key, 0, add), how);
        assert!(error.is_none_or(|error| error.outcome() == Outcome::Unknown));
        // The reply to the one before must not be taken for this one's.
        let next = a.fetch_atomic(&key, 0, Atomic::Add(10_u64));
        drop(frozen);
        assert_eq!((lab.ok(next), take()), (1, 11));

        // What was sent has been applied when a flush ends.
        let frozen = lab.freeze(&b.worker);
        lab.cancel(a.fetch_atomic(&key, 0, add), how);
        let flush = a.flush();
        assert!(!flush.is_finished());
        drop(frozen);
        lab.ok(flush);
        assert_eq!(take(), 1);
    }

    let _frozen = lab.freeze(&b.worker);
    let asked = a.fetch_atomic(&key, 0, add);
    a.force_close();
    assert_eq!(lab.fails(asked, ErrorKind::Aborted).outcome(), Outcome::Unknown);
    assert_eq!(lab.fails(a.atomic(&key, 0, add), ErrorKind::Aborted).outcome(), Outcome::Withdrawn);
}

/// A copy of `key` that claims every right, and a gibibyte.
pub fn inflated(key: &Key) -> Key {
    let mut bytes = unknown_key().to_bytes();
    bytes[6..22].copy_from_slice(&key.to_bytes()[6..22]);
    Key::from_bytes(&bytes).unwrap()
}

conformance!(
    every_operator_changes_exactly_its_word,
    an_atomic_that_is_refused_touches_nothing,
    thousands_of_outstanding_atomics_are_each_applied_once,
    an_interrupted_atomic_is_applied_once_or_as_its_outcome_says,
);
