//! Lists of buffers.

use bytes::Bytes;
use ucp::Buffer;

use crate::harness::*;

/// L1, C6, R1, S2.
fn the_two_sides_of_a_transfer_may_be_cut_differently<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let shapes = shapes(a.eager()).into_iter().filter(|lens| lens.len() <= lab.many(2000));
    for (seed, lens) in shapes.enumerate() {
        let bytes = pattern(seed, lens.iter().sum());
        let (len, stores) = (bytes.len(), lab.stores(seed));
        for &store in stores {
            let reversed: Vec<_> = lens.iter().rev().copied().chain([3]).collect();
            let receive = b.tag_recv_into(1, b.blanks(store, &reversed));
            let source = lab.ok(a.tag_send(1, a.copies(store, bytes, &lens)));
            let received = lab.ok(receive);
            assert_eq!(received.len, len);
            assert_holds(&joined(&received.buffer), bytes);

            // This time the message comes first, and only one side has a list.
            let sends = (a.tag_send(2, source), a.tag_send(3, a.copy(store, bytes)));
            let list = lab.ok(b.tag_recv_into(3, b.blanks(store, &lens))).buffer;
            assert_same(&joined(&list), bytes);
            assert_same(&lab.ok(b.tag_recv(2)), bytes);
            let (source, _) = (lab.ok(sends.0), lab.ok(sends.1));

            let send = a.stream_send(source);
            let (list, count) = lab.ok(b.stream_recv_exact(b.blanks(store, &cuts(seed, len))));
            assert_same(&joined(&list)[..count], bytes);

            let window = b.expose(b.blank(store, len + 5));
            lab.ok(a.put(&window.key(), 2, lab.ok(send)));
            lab.ok(a.flush());
            assert_holds(&contents(&window)[2..], bytes);
            assert_holds(
                &joined(&lab.ok(a.get(&window.key(), 2, a.blanks(store, &reversed)))),
                bytes,
            );
        }
    }
}

/// L1, T3, P1.1.
fn tuples_arrays_and_ranges_nest<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for unit in [10, 100 * KIB] {
        let bytes = pattern(unit, 5 * unit);
        let [one, two, three, four, five] = [0, 1, 2, 3, 4].map(|n| &bytes[n * unit..][..unit]);
        let pool = a.expose(a.copy(Store::Library, &[four, three].concat()));
        let ranges = [unit, 0].map(|at| pool.range(at, unit).unwrap());
        let source = ((one, "", Bytes::from_static(two)), ranges, vec![five.to_vec(), vec![]]);
        let landing = b.expose(b.blank(Store::Heap, 3 * unit));
        let range = |at, len| landing.range(at, len).unwrap();
        let into = ([range(2 * unit, unit), range(0, unit)], vec![BLANK; 3 * unit + 1]);

        let send = a.tag_send(1, source);
        let (_, rest) = lab.ok(b.tag_recv_into(1, into)).buffer;
        assert_same(&contents(&landing), &[two, &vec![BLANK; unit], one].concat());
        assert_holds(&rest, &bytes[2 * unit..]);

        let send = a.tag_send(1, lab.ok(send));
        let short = b.tag_recv_into(1, [vec![BLANK; unit], vec![BLANK; 4 * unit - 1]]);
        assert_all(&lab.fails(short, ErrorKind::Truncated).into_buffer().unwrap().concat(), BLANK);
        assert_same(&lab.ok(send).2[0], five);
    }
}

/// L2, P6.4.
fn revoking_the_window_of_one_range_ends_the_request<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let kept = a.expose(a.blank(Store::Heap, MIB));
    for (len, store) in [(8, Store::Heap), (200 * KIB, Store::Library)] {
        let (bytes, target) = (pattern(len, 3 * len), b.expose(b.blank(store, 3 * len)));
        let window = a.expose(a.blank(store, len));
        let range = window.range(0, len).unwrap();
        let list = || (kept.range(0, len).unwrap(), range.clone(), vec![BLANK; len]);

        // These have their bytes, and must give them back.
        let (landed, read) = (a.tag_recv_into(1, list()), a.stream_recv_exact(list()));
        b.tag_send(1, bytes).detach();
        b.stream_send(bytes).detach();
        b.am_send(1, b"", bytes).detach();
        let parts = lab.ok(a.am_recv(1)).recv_into(list());
        lab.until(|| landed.is_finished() && read.is_finished() && parts.is_finished());

        let frozen = lab.freeze(&b.worker);
        let posted = a.tag_recv_into(2, list());
        let transfers = [a.tag_send_sync(3, list()), a.get(&target.key(), 0, list())];
        overwrite(lab.ok(window.revoke()));
        for receive in [landed, posted] {
            lab.fails(receive, ErrorKind::Revoked);
        }
        lab.fails(parts, ErrorKind::Revoked);
        lab.fails(read, ErrorKind::Revoked);
        for transfer in transfers {
            lab.fails(transfer, ErrorKind::Revoked);
        }
        drop(frozen);

        lab.fails(a.am_send(1, b"", list()), ErrorKind::Revoked);
        lab.fails(a.stream_send(list()), ErrorKind::Revoked);
        lab.fails(a.put(&target.key(), 0, list()), ErrorKind::Revoked);
        lab.fails(lab.ok(a.tag_claim(1)).recv_into(list()), ErrorKind::Revoked);
        lab.fails(lab.ok(a.am_recv(1)).recv_into(list()), ErrorKind::Revoked);
        assert_same(&lab.ok(a.tag_recv(1)), bytes);
        assert_same(&lab.ok(lab.ok(a.am_recv(1)).recv())[0], bytes);
        lab.assert_reads(&a, bytes);
        lab.assert_no_message(&a, &b);
    }
    lab.ok(kept.revoke());
}

/// L1, P2.1, A2: an abort has to wait for the turn that is under way.
fn a_turn_fills_only_so_many_buffers_however_short_they_are<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let bytes = pattern(0, 100 * KIB);
    let window = b.expose(b.blank(Store::Heap, bytes.len()));
    let list: Vec<_> = (0..bytes.len()).map(|at| window.range(at, 1).unwrap()).collect();
    let (receive, send) = (b.tag_recv_into(1, list), a.tag_send(1, bytes));
    lab.until(|| is_written(&window, 0));
    lab.cancel(receive, How::Abort);
    assert_same(&lab.ok(b.tag_recv(1)), bytes);
    lab.ok(send);
}

/// L1, S2, A4, P5.2.
fn a_stream_receive_counts_or_gives_back_what_its_buffers_have<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (seed, how) in How::ALL.into_iter().enumerate() {
        let bytes = pattern(seed, [100, 70 * KIB][seed % 2]);
        let lens = [1, 0, 9, bytes.len() - 20, 30];
        let receive = b.stream_recv_exact(b.blanks(Store::Heap, &lens));
        a.stream_send(bytes).detach();
        lab.ok(a.flush());
        if let Some(failure) = lab.cancel(receive, how) {
            assert_eq!(failure.outcome(), Outcome::Partial(bytes.len()));
            assert_holds(&joined(&failure.into_buffer().unwrap()), bytes);
        } else {
            let (list, count) = lab.ok(b.stream_recv(b.blanks(Store::Heap, &lens)));
            assert_same(&joined(&list)[..count], bytes);
        }
    }
    // One that does not wait for a full list ends inside a buffer, or between two.
    for len in [3, 4, 5] {
        let receive = b.stream_recv([2, 0, 2, 4].map(|len| vec![BLANK; len]));
        lab.ok(a.stream_send((pattern(len, 1), &pattern(len, len)[1..])));
        let (list, count) = lab.ok(receive);
        assert_eq!(count, len);
        assert_holds(&list.concat(), pattern(len, len));
    }
}

/// L1, A3, P1.1, P2.3.
fn a_stream_send_that_has_begun_finishes_if_dropped_and_is_cut_if_aborted<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let bytes = pattern(0, MIB);
    let (last, owner) = watched(&bytes[9..]);
    let send = a.stream_send((bytes[..9].to_vec(), last));
    lab.assert_reads(&b, &bytes[..10]);
    drop(send);
    assert!(is_alive(&owner));
    lab.assert_reads(&b, &bytes[10..]);
    lab.until(|| !is_alive(&owner));

    let send = a.stream_send(a.copies(Store::Library, bytes, &[9, 50 * KIB, MIB - 50 * KIB - 9]));
    lab.assert_reads(&b, &bytes[..10]);
    let failure = lab.cancel(send, How::Abort).unwrap();
    let sent = stream_count(failure.outcome());
    let _source = overwrite_all(failure.into_buffer().unwrap());
    lab.assert_reads(&b, &bytes[10..sent]);
    lab.fails(b.stream_recv(vec![0]), ErrorKind::AbortedByPeer);
}

/// The lengths of buffers either side of each point at which a list is sent in another way.
pub fn shapes(eager: usize) -> Vec<Vec<usize>> {
    vec![
        vec![],
        vec![0],
        vec![0, 0, 0],
        vec![0, 1, 0, 63, 65, 0],
        vec![eager - 1, 1],
        vec![eager, 0, 1],
        vec![32 * KIB, 32 * KIB + 1, 5, 32 * KIB - 1, 32 * KIB + 1, 0],
        vec![64 * KIB + 1, 64 * KIB - 1, 2],
        vec![256 * KIB, 256 * KIB - 1, 256 * KIB + 1],
        vec![3, MIB + 1, 3],
        // More than one system call takes, in one frame and in several.
        vec![1; 2000],
        vec![50; 1500],
        vec![300; 200],
    ]
}

/// A few lengths, empty, short and long ones among them, that add up to `len`.
pub fn cuts(seed: usize, len: usize) -> Vec<usize> {
    let (mut random, mut left) = (fastrand::Rng::with_seed(seed as u64), len);
    let mut lens = Vec::new();
    while left > 0 || random.u8(..4) == 0 {
        let cut = left.min([0, 1, 100, len / 5, len / 2][random.usize(..5)]);
        left -= cut;
        lens.push(cut);
    }
    lens
}

pub fn joined(list: &[Buffer]) -> Vec<u8> {
    list.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

pub fn overwrite_all(list: Vec<Buffer>) -> Vec<Buffer> {
    list.into_iter().map(overwrite).collect()
}

impl<M: Mode> Lab<M> {
    /// Both, or where time is short, one of them for each `seed`.
    pub fn stores(&self, seed: usize) -> &'static [Store] {
        if self.fabric().is_rdma() { &STORES[seed % 2..][..1] } else { &STORES }
    }
}

impl<M: Mode> Side<M> {
    /// A copy of `bytes`, in buffers with these lengths.
    pub fn copies(&self, store: Store, mut bytes: &[u8], lens: &[usize]) -> Vec<Buffer> {
        let mut list = self.blanks(store, lens);
        for buffer in &mut list {
            let part = bytes.split_off(..buffer.len()).unwrap();
            buffer.copy_from_slice(part);
        }
        list
    }

    /// Buffers of [`BLANK`], of which no two are neighbours.
    pub fn blanks(&self, store: Store, lens: &[usize]) -> Vec<Buffer> {
        if store == Store::Heap {
            return lens.iter().map(|len| self.blank(store, *len)).collect();
        }
        let mut block = self.blank(store, lens.iter().sum::<usize>() + lens.len());
        lens.iter().map(|len| block.split_to(len + 1).unwrap().split_off(1).unwrap()).collect()
    }
}

conformance!(
    the_two_sides_of_a_transfer_may_be_cut_differently,
    tuples_arrays_and_ranges_nest,
    revoking_the_window_of_one_range_ends_the_request,
    a_turn_fills_only_so_many_buffers_however_short_they_are,
    a_stream_receive_counts_or_gives_back_what_its_buffers_have,
    a_stream_send_that_has_begun_finishes_if_dropped_and_is_cut_if_aborted,
);
