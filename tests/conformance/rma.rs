//! Puts, gets and keys.

use std::sync::atomic::Ordering::SeqCst;

use ucp::Key;

use crate::harness::*;

/// R1, C6.
fn puts_and_gets_of_every_size_touch_exactly_their_range<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (len, store) in lab.sizes().into_iter().flat_map(|len| STORES.map(|it| (len, it))) {
        let window = b.expose(b.blank(store, len + 8));
        // The first use of a key and the later ones take different paths.
        for bytes in [pattern(1, len), pattern(2, len)] {
            overwrite(lab.ok(a.put(&window.key(), 3, a.copy(store, bytes))));
            lab.ok(a.flush());
            assert_same(&lab.ok(a.get(&window.key(), 3, a.blank(store, len))), bytes);
        }
        let buffer = lab.ok(window.revoke());
        assert_all(&buffer[..3], BLANK);
        assert_holds(&buffer[3..], pattern(2, len));
    }
}

/// R1, R2.
fn a_message_after_a_flush_never_overtakes_the_put<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (len, store) in [8, a.eager() + 1, lab.large()].into_iter().zip(STORES.iter().cycle()) {
        let window = b.expose(b.blank(*store, len));
        for round in 0..3 {
            a.put(&window.key(), 0, pattern(round, len)).detach();
            lab.ok(a.flush());
            a.tag_send(1, b"").detach();
            lab.ok(b.tag_recv(1));
            assert_same(&contents(&window), pattern(round, len));
        }
    }
}

/// R1.
fn a_window_shares_its_bytes_with_its_owner<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let window = b.expose(b.blank(Store::Library, 64));
    let key = Key::from_bytes(&window.key().to_bytes()).unwrap();
    assert_eq!((key, key.len(), key.access()), (window.key(), 64, Access::ReadWrite));
    window.write(61, b"end").unwrap();
    window.atomic_u64(8).unwrap().store(77, SeqCst);
    assert_eq!(lab.ok(a.get(&key, 61, vec![0; 3])), b"end");
    assert_eq!(lab.ok(a.get(&key, 8, vec![0; 8])), 77_u64.to_ne_bytes());
    lab.until(|| a.try_put(&key, 16, &99_u64.to_ne_bytes()).unwrap());
    lab.until(|| window.atomic_u64(16).unwrap().load(SeqCst) == 99);

    failed(window.write(62, b"end"), ErrorKind::OutOfBounds);
    failed(window.read(usize::MAX, &mut [0; 2]), ErrorKind::OutOfBounds);
    failed(window.range(1, 64), ErrorKind::OutOfBounds);
    failed(window.atomic_u64(64), ErrorKind::OutOfBounds);
    failed(window.atomic_u64(4), ErrorKind::InvalidInput);
}

/// P1.3.
fn a_window_gives_a_slice_only_while_nothing_can_write<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    for access in [Access::Write, Access::ReadWrite] {
        assert_eq!(worker.expose(vec![1, 2], access).unwrap().as_slice(), None);
    }
    let mut window = worker.expose(vec![1, 2], Access::Read).unwrap();
    let receive = worker.tag_recv_into(1, window.range(0, 1).unwrap());
    assert_eq!(window.as_slice(), None);
    drop(receive);
    assert_eq!(window.as_slice(), Some(&[1, 2][..]));
}

/// R3.
fn a_key_works_through_any_worker_of_its_context<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for store in STORES {
        let window = b.expose(b.blank(store, 100));
        let key = window.key();
        let sibling = lab.worker_with(|it| it.context(b.worker.context()));
        let (later, _accepted) = lab.link(&lab.worker(), &sibling);
        lab.ok(later.put(&key, 0, pattern(0, 100)));
        lab.ok(later.flush());
        assert_same(&lab.ok(a.get(&key, 0, vec![0; 100])), pattern(0, 100));
        lab.ok(window.revoke());
        lab.fails(later.get(&key, 0, vec![0; 100]), ErrorKind::InvalidKey);
    }
}

/// R5.
fn the_target_needs_no_progress_once_a_key_is_used<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let window = b.expose(b.blank(Store::Library, lab.large()));
    lab.resolve(&a, &window.key());
    // Other transports run the same steps with a target that moves.
    let _frozen = lab.fabric().is_one_sided().then(|| lab.freeze(&b.worker));
    for bytes in [pattern(1, 8), pattern(2, lab.large())] {
        lab.ok(a.put(&window.key(), 0, bytes));
        lab.ok(a.flush());
        assert_holds(&contents(&window), bytes);
        assert_same(&lab.ok(a.get(&window.key(), 0, vec![0; bytes.len()])), bytes);
    }
    for bytes in [pattern(3, 8), pattern(4, a.eager())] {
        lab.until(|| a.try_put(&window.key(), 0, bytes).unwrap());
        lab.ok(a.flush());
        assert_same(&contents(&window)[..bytes.len()], bytes);
    }
}

/// P6.3.
fn an_access_out_of_bounds_or_without_the_right_fails_at_once<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let window = b.expose(b.blank(Store::Library, 100));
    let key = window.key();
    for (offset, len) in [(0, 101), (100, 1), (99, 2), (101, 0), (usize::MAX, 2)] {
        lab.fails(a.put(&key, offset, pattern(0, len)), ErrorKind::OutOfBounds);
        lab.fails(a.get(&key, offset, vec![0; len]), ErrorKind::OutOfBounds);
        failed(a.try_put(&key, offset, pattern(0, len)), ErrorKind::OutOfBounds);
    }
    lab.ok(a.put(&key, 100, b""));
    lab.ok(a.get(&key, 100, vec![0; 0]));

    let [readable, writable] =
        [Access::Read, Access::Write].map(|it| b.worker.expose(vec![BLANK], it).unwrap());
    lab.fails(a.put(&readable.key(), 0, b"x"), ErrorKind::AccessDenied);
    failed(a.try_put(&readable.key(), 0, b"x"), ErrorKind::AccessDenied);
    lab.fails(a.get(&writable.key(), 0, vec![0]), ErrorKind::AccessDenied);
    lab.ok(a.flush());
    assert_all(&[contents(&window), contents(&readable)].concat(), BLANK);
}

/// P6.3, R4.
fn the_target_checks_a_key_that_has_been_edited<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (store, len) in STORES.into_iter().flat_map(|it| [(it, 64), (it, 600 * KIB)]) {
        let mut buffer = b.copy(store, pattern(0, 4 * len));
        let parts = [Access::ReadWrite, Access::Read, Access::Write]
            .map(|access| b.worker.expose(buffer.split_to(len).unwrap(), access).unwrap());
        let renamed = edit(&parts[0].key(), |bytes| bytes[NAME] ^= 1);
        let longer = edit(&parts[0].key(), |bytes| bytes[LENGTH + 4] = 1);
        let [readable, writable] = [1, 2].map(|n| edit(&parts[n].key(), |it| it[ACCESS] = 3));
        let refusals = [
            (renamed, renamed, 0, ErrorKind::InvalidKey),
            (longer, longer, 1, ErrorKind::OutOfBounds),
            (readable, writable, 0, ErrorKind::AccessDenied),
        ];
        // The second time, the endpoint may remember the key.
        for (to, from, offset, kind) in refusals.into_iter().flat_map(|it| [it; 2]) {
            let put = lab.finish(a.put(&to, offset, vec![REUSED; len]));
            failed(put.map_err(ucp::Error::from).and_then(|_| lab.finish(a.flush())), kind);
            let failure = lab.fails(a.get(&from, offset, vec![BLANK; len]), kind);
            assert_all(&failure.into_buffer().unwrap(), BLANK);
        }
        lab.ok(a.flush());
        let all = [parts.each_ref().map(contents).concat(), buffer.to_vec()].concat();
        assert_same(&all, pattern(0, 4 * len));
    }
}

/// P6.3.
fn a_key_of_another_context_is_invalid<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (to_owner, owner) = lab.link(&a.worker, &lab.worker());
    let window = owner.expose(owner.blank(Store::Library, 8));
    lab.resolve(&to_owner, &window.key());
    lab.fails(a.get(&window.key(), 0, vec![0; 8]), ErrorKind::InvalidKey);
    a.put(&window.key(), 0, pattern(0, 8)).detach();
    lab.fails(a.flush(), ErrorKind::InvalidKey);
    assert_all(&contents(&window), BLANK);
    lab.assert_works(&a, &b);
}

/// P6.3.
#[test]
fn bytes_that_are_not_a_key_are_refused() {
    let good = unknown_key().to_bytes();
    assert_eq!(good.len(), Key::ENCODED_LEN);
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let malformed = [with(0, b'x'), with(ACCESS, 0), with(ACCESS, 4), [&good[..], &[0]].concat()];
    for bytes in (0..good.len()).map(|len| good[..len].to_vec()).chain(malformed) {
        failed(Key::from_bytes(&bytes), ErrorKind::InvalidKey);
    }
    failed(Key::from_bytes(&with(VERSION, 2)), ErrorKind::Incompatible);
}

/// R1, with more gets than an endpoint has slots.
fn thousands_of_gets_and_puts_can_be_outstanding<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let bytes = pattern(0, 3000 * 50);
    for store in STORES {
        let (from, to) = (b.expose(b.copy(store, bytes)), b.expose(b.blank(store, bytes.len())));
        let post = |(n, piece): (usize, &'static [u8])| {
            a.put(&to.key(), n * 50, piece).detach();
            (a.get(&from.key(), n * 50, vec![0; 50]), piece)
        };
        for (get, piece) in bytes.chunks(50).enumerate().map(post).collect::<Vec<_>>() {
            assert_same(&lab.ok(get), piece);
        }
        lab.ok(a.flush());
        assert_same(&contents(&to), bytes);
    }
}

/// R3, with more keys than an endpoint remembers, and than shm has grants.
fn thousands_of_keys_work_on_one_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let count = lab.many(4500);
    let mut pool = b.blank(Store::Library, count * 16);
    let windows: Vec<_> = (0..count).map(|_| b.expose(pool.split_to(16).unwrap())).collect();
    for round in [0, 10_000] {
        for (n, window) in windows.iter().enumerate() {
            a.put(&window.key(), 0, pattern(round + n, 16)).detach();
        }
        lab.ok(a.flush());
        let gets: Vec<_> = windows.iter().map(|it| a.get(&it.key(), 0, vec![0; 16])).collect();
        for (n, get) in gets.into_iter().enumerate() {
            assert_same(&lab.ok(get), pattern(round + n, 16));
        }
    }
    lab.assert_works(&a, &b);
    let keys: Vec<_> = windows.iter().map(|window| window.key()).collect();
    drop(windows);
    // On RDMA each of them replaces a queue pair.
    let stale = if lab.fabric().is_rdma() { 20 } else { count };
    for get in keys[..stale].iter().map(|key| a.get(key, 0, vec![0; 16])).collect::<Vec<_>>() {
        lab.fails(get, ErrorKind::InvalidKey);
    }
}

fn edit(key: &Key, change: impl FnOnce(&mut [u8])) -> Key {
    let mut bytes = key.to_bytes();
    change(&mut bytes);
    Key::from_bytes(&bytes).unwrap()
}

// Where a key's fields start.
const VERSION: usize = 4;
const ACCESS: usize = 5;
const NAME: usize = 6;
const LENGTH: usize = 22;

conformance!(
    puts_and_gets_of_every_size_touch_exactly_their_range,
    a_message_after_a_flush_never_overtakes_the_put,
    a_window_shares_its_bytes_with_its_owner,
    a_window_gives_a_slice_only_while_nothing_can_write,
    a_key_works_through_any_worker_of_its_context,
    the_target_needs_no_progress_once_a_key_is_used,
    an_access_out_of_bounds_or_without_the_right_fails_at_once,
    the_target_checks_a_key_that_has_been_edited,
    a_key_of_another_context_is_invalid,
    thousands_of_gets_and_puts_can_be_outstanding,
    thousands_of_keys_work_on_one_endpoint,
);
