//! Every type of source and destination, and what keeps their memory alive.

use std::mem::ManuallyDrop;

use bytes::Bytes;
use ucp::{Destination, Source};

use crate::harness::*;

/// P1.1.
fn every_source_is_sent_and_given_back<M: Mode>(lab: &Lab<M>) {
    let pair @ (a, _) = &lab.pair();
    let library = |bytes: &[u8]| a.copy(Store::Library, bytes);
    let unaligned = |bytes: &[u8]| library(&[&[0; 3], bytes].concat()).split_off(3).unwrap();
    for make in [&library as Make<_>, &unaligned, &|it| a.copy(Store::Heap, it), &|it| lab.raw(it)]
    {
        check_source(lab, pair, make, &|it| it.to_vec());
    }
    for make in [&Bytes::from_static as Make<_>, &|it| library(it).into()] {
        check_source(lab, pair, make, &|it: &Bytes| it.to_vec());
    }
    check_source(lab, pair, &<[u8]>::to_vec, &Vec::clone);
    check_source(lab, pair, &|it| it, &|it| it.to_vec());
    with_ranges(a, &|make, read| check_source(lab, pair, make, read));
}

/// P1.1, A1.
fn a_string_is_a_source_also_when_detached<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let long = "ü".repeat(100_000);
    assert_eq!(lab.ok(a.tag_send(1, String::from("short"))), "short");
    a.tag_send(1, long.clone()).detach();
    assert_eq!(Vec::from(lab.ok(b.tag_recv(1))), b"short");
    assert!(Bytes::from(lab.ok(b.tag_recv(1))) == long);
}

/// P1.1.
fn every_destination_is_filled_and_given_back<M: Mode>(lab: &Lab<M>) {
    let pair @ (a, _) = &lab.pair();
    let library = |bytes: &[u8]| a.copy(Store::Library, bytes);
    for make in [&library as Make<_>, &|it| a.copy(Store::Heap, it), &|it| lab.raw(it)] {
        check_destination(lab, pair, make, &|it| it.to_vec());
    }
    check_destination(lab, pair, &<[u8]>::to_vec, &Vec::clone);
    with_ranges(a, &|make, read| check_destination(lab, pair, make, read));
}

/// P1.1.
fn the_very_buffer_comes_back<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let len = 300 * KIB;
    let mut roomy = Vec::with_capacity(2 * len);
    roomy.resize(len, 0);
    let identity = |vec: &Vec<u8>| (vec.as_ptr(), vec.len(), vec.capacity());
    let before = identity(&roomy);
    let send = a.tag_send(1, pattern(0, len));
    let roomy = lab.fails(b.tag_recv_into(2, roomy).timeout(SOON), ErrorKind::TimedOut);
    lab.ok(a.flush());
    let roomy = lab.ok(b.tag_recv_into(1, roomy.into_buffer().unwrap())).buffer;
    assert_eq!(identity(&roomy), before);
    lab.ok(send);

    assert_eq!(lab.ok(a.tag_send(1, "text")), "text");
    assert_eq!(lab.ok(a.stream_send(b"array")), b"array");
}

/// T1.
fn a_library_sized_message_converts_to_exactly_its_bytes<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [2000, 1025, 65, 64, 0, a.eager() + 1] {
        let [vec, buffer, bytes] = [0, 1, 2].map(|n| {
            a.tag_send(1, pattern(n, len)).detach();
            lab.ok(b.tag_recv(1))
        });
        assert_same(&vec.into_vec(), pattern(0, len));
        assert_same(&buffer.into_buffer(), pattern(1, len));
        assert_same(&bytes.into_bytes(), pattern(2, len));
    }
}

/// P1.2.
fn library_memory_outlives_its_worker_and_starts_as_zeros<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    for len in [0, 1, 100, 4 * KIB + 1, MIB].into_iter().flat_map(|len| [len; 2]) {
        let buffer = worker.alloc(len).unwrap();
        assert_same(&buffer, &vec![0; len]);
        overwrite(buffer);
    }
    failed(worker.alloc(usize::MAX), ErrorKind::OutOfResources);
    let (a, b) = lab.link(&lab.worker(), &worker);
    a.tag_send(1, pattern(0, MIB)).detach();
    let mut buffer = lab.ok(b.tag_recv(1)).into_buffer();
    lab.ok(b.close());
    lab.release(&worker);
    drop((b, worker));
    let tail = buffer.split_off(10).unwrap();
    drop(buffer);
    assert_same(&tail, &pattern(0, MIB)[10..]);
}

/// P1.1, P1.2: the owner goes with the last holder, whichever that is.
fn a_request_keeps_its_memory_alive<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, MIB);
    let (mut rest, owner) = watched(bytes);
    let send = a.tag_send(1, rest.split_to(MIB / 2).unwrap());
    a.tag_send(2, rest).detach();
    assert_same(&lab.ok(b.tag_recv(1)), &bytes[..MIB / 2]);
    drop(lab.ok(send));
    assert!(is_alive(&owner));
    assert_same(&lab.ok(b.tag_recv(2)), &bytes[MIB / 2..]);
    lab.until(|| !is_alive(&owner));
}

/// P1.2, P4.1: no stage at which a request is dropped strands its memory.
fn dropped_requests_free_their_memory<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let bytes = pattern(0, 600 * KIB);
    let window = b.expose(b.blank(Store::Heap, bytes.len()));
    for turns in [0, 1, 2, 3, 5, 10, 30, 100] {
        let (mut whole, owner) = watched(pattern(1, 6 * bytes.len()));
        let mut part = || whole.split_to(bytes.len()).unwrap();
        let theirs = (b.tag_send(1, bytes), b.stream_send(bytes), b.tag_recv(2));
        let outbound = (a.tag_send(2, part()), a.stream_send(part()));
        let inbound = (a.tag_recv_into(1, part()), a.stream_recv_exact(part()));
        let rma = (a.put(&window.key(), 0, part()), a.get(&window.key(), 0, part()));
        (0..turns).for_each(|_| _ = lab.turn());
        drop((whole, outbound, inbound, rma));
        // A message that was given back may be waiting in the buffer that it came to.
        assert_same(&lab.ok(a.tag_recv_into(1, vec![0; bytes.len()])).buffer, bytes);
        lab.assert_reads(&a, bytes);
        lab.until(|| !is_alive(&owner));
        drop(theirs);
    }
}

/// P1.4, P4.1.
fn a_forgotten_request_still_has_its_memory_and_its_endpoint<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (buffer, owner) = watched(pattern(0, MIB));
    // No drop runs, as with `mem::forget`, but the test can end without a leak.
    let forgotten = ManuallyDrop::new(a.tag_send(1, buffer));
    drop(a);
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, MIB));
    lab.round_trip(&b);
    assert!(is_alive(&owner));
    drop(ManuallyDrop::into_inner(forgotten));
}

type Make<'a, B> = &'a dyn Fn(&'static [u8]) -> B;
type Read<'a, B> = &'a dyn Fn(&B) -> Vec<u8>;

fn lens<M: Mode>(side: &Side<M>) -> [usize; 7] {
    [0, 1, 57, 65, side.eager(), side.eager() + 1, MAX_LEN]
}

fn check_source<M: Mode, S: Source>(lab: &Lab<M>, (a, b): &Pair<M>, make: Make<S>, read: Read<S>) {
    for len in lens(a) {
        let bytes = pattern(len, len);
        let (receive, window) = (b.tag_recv(1), b.expose(b.blank(Store::Library, len)));
        let source = lab.ok(a.tag_send(1, make(bytes)));
        let source = lab.ok(a.stream_send(source));
        let source = lab.ok(a.put(&window.key(), 0, source));
        let failure = lab.fails(a.put(&window.key(), 1, source), ErrorKind::OutOfBounds);
        assert_same(&read(&failure.into_buffer().unwrap()), bytes);
        lab.ok(a.flush());
        assert_same(&lab.ok(receive), bytes);
        lab.assert_reads(b, bytes);
        assert_same(&contents(&window), bytes);
    }
}

fn check_destination<M: Mode, D: Destination>(
    lab: &Lab<M>,
    (a, b): &Pair<M>,
    make: Make<D>,
    read: Read<D>,
) {
    for len in lens(a) {
        let [message, stream, exposed] = [1, 2, 3].map(|seed| pattern(seed, len));
        let window = b.expose(b.copy(Store::Library, exposed));
        // Each of the first receives gives back what it got.
        let dropped = a.tag_recv_into(1, make(pattern(0, len)));
        b.tag_send(1, message).detach();
        lab.ok(b.flush());
        drop(dropped);
        let buffer = lab.ok(a.tag_recv_into(1, make(pattern(0, len)))).buffer;
        assert_same(&read(&buffer), message);

        let dropped = a.stream_recv_exact(buffer);
        b.stream_send(stream).detach();
        lab.ok(b.flush());
        drop(dropped);
        let (buffer, _) = lab.ok(a.stream_recv_exact(make(pattern(0, len))));
        assert_same(&read(&buffer), stream);

        let buffer = lab.ok(a.get(&window.key(), 0, buffer));
        let failure = lab.cancel(a.tag_recv_into(2, buffer), How::Abort).unwrap();
        assert_same(&read(&failure.into_buffer().unwrap()), exposed);
    }
}

/// Runs `check` on ranges of a window in each store.
fn with_ranges<M: Mode>(
    side: &Side<M>,
    check: &dyn Fn(Make<ucp::WindowRange>, Read<ucp::WindowRange>),
) {
    for store in STORES {
        let window = side.expose(side.blank(store, MAX_LEN + 6));
        let make = |bytes: &[u8]| {
            window.write(3, bytes).unwrap();
            window.range(3, bytes.len()).unwrap()
        };
        check(&make, &|range| contents(&window)[range.offset()..][..range.len()].to_vec());
        let all = contents(&window);
        assert_all(&[&all[..3], &all[MAX_LEN + 3..]].concat(), BLANK);
    }
}

const MAX_LEN: usize = MIB + 5;

conformance!(
    every_source_is_sent_and_given_back,
    a_string_is_a_source_also_when_detached,
    every_destination_is_filled_and_given_back,
    the_very_buffer_comes_back,
    a_library_sized_message_converts_to_exactly_its_bytes,
    library_memory_outlives_its_worker_and_starts_as_zeros,
    a_request_keeps_its_memory_alive,
    dropped_requests_free_their_memory,
    a_forgotten_request_still_has_its_memory_and_its_endpoint,
);
