//! Tagged messages.

use crate::harness::*;

/// T1, T4, T5, P5.1, C6.
fn expected_messages_of_every_size_arrive_whole<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (len, store) in lab.sizes().into_iter().flat_map(|len| STORES.map(|it| (len, it))) {
        let (given, sized) = (b.tag_recv_into(1, b.blank(store, len + 3)), b.tag_recv(2));
        let sends = [1, 2].map(|tag| a.tag_send(tag, a.copy(store, pattern(len, len))));
        let given = lab.ok(given);
        assert_eq!((given.tag, given.len, given.sender), (1, len, b.id()));
        assert_holds(&given.buffer, pattern(len, len));
        assert_same(&lab.ok(sized), pattern(len, len));
        for send in sends {
            assert_same(&lab.ok(send), pattern(len, len));
        }
    }
}

/// T1, T4, T5, P5.1, C6.
fn unexpected_messages_of_every_size_arrive_whole<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (len, store) in lab.sizes().into_iter().flat_map(|len| STORES.map(|it| (len, it))) {
        let bytes = pattern(len, len);
        let (first, second) = (a.tag_send(1, a.copy(store, bytes)), a.tag_send(2, bytes));
        lab.sync(&a, &b);
        let sized = lab.ok(b.worker.tag_recv(2));
        assert_eq!((sized.tag(), sized.envelope().len, sized.sender()), (2, len, b.id()));
        assert_same(&sized, bytes);
        assert_same(&lab.ok(b.worker.tag_recv_into(1, b.blank(store, len))).buffer, bytes);
        lab.ok(first);
        lab.ok(second);
    }
}

/// T1.
fn a_mask_selects_the_bits_that_must_agree<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let tags = [0, u64::MAX, 1 << 63, 0xab00, 0xabcd];
    for tag in tags {
        lab.ok(a.tag_send(tag, tag.to_le_bytes().to_vec()));
    }
    lab.ok(a.flush());
    assert!(!b.tag_recv(0xab01).is_finished());
    assert!(!b.tag_recv(TagPattern::masked(0x0100, 0xff00)).is_finished());
    let expectations = [
        (TagPattern::masked(0xffff_ffcd, 0xff), 0xabcd),
        (TagPattern::masked(1 << 63, 3 << 62), 1 << 63),
        (TagPattern::masked(0xab77, !0xff), 0xab00),
        (u64::MAX.into(), u64::MAX),
        (TagPattern::masked(12345, 0), 0),
    ];
    for (wanted, tag) in expectations {
        let message = lab.ok(b.tag_recv(wanted));
        assert_eq!((message.tag(), &message[..]), (tag, &tag.to_le_bytes()[..]));
    }
}

/// T1.
fn a_bound_receive_takes_only_its_endpoints_messages<M: Mode>(lab: &Lab<M>) {
    let hub = lab.worker();
    let [(a, from_a), (b, from_b)] = [(); 2].map(|()| lab.link(&lab.worker(), &hub));
    let early = from_b.tag_recv(1);
    lab.ok(a.tag_send(1, "from a"));
    lab.ok(a.flush());
    let late = from_b.tag_recv(TagPattern::ANY);
    assert!(!early.is_finished() && !late.is_finished());
    for receive in [early, late] {
        lab.ok(b.tag_send(1, "from b"));
        assert_same(&lab.ok(receive), b"from b");
    }
    let message = lab.ok(hub.tag_recv(1));
    assert_eq!((message.sender(), &message[..]), (from_a.id(), &b"from a"[..]));
    lab.ok(hub.endpoint(message.sender()).unwrap().tag_send(2, "reply"));
    assert_same(&lab.ok(a.tag_recv(2)), b"reply");
}

/// T2, with more messages than the first credit and the rings hold.
fn small_and_large_messages_match_in_the_order_of_posting<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let lens = [a.eager() + 1, 0, 17, a.eager(), 65, 1, 56, 700];
    let bytes = |n: usize| pattern(n, lens[n % lens.len()]);
    let early: Vec<_> = (0..600).map(|_| b.tag_recv(1)).collect();
    let sends: Vec<_> = (0..1200).map(|n| a.tag_send(1, bytes(n))).collect();
    for (n, receive) in early.into_iter().chain((600..1200).map(|_| b.tag_recv(1))).enumerate() {
        assert_same(&lab.ok(receive), bytes(n));
    }
    for send in sends {
        lab.ok(send);
    }
}

/// T2.
fn a_message_takes_the_oldest_matching_receive<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let patterns = [0x15.into(), TagPattern::ANY, TagPattern::masked(5, 0xf)];
    let post = |n: usize| match patterns[n % 3] {
        wanted if n.is_multiple_of(2) => b.tag_recv(wanted),
        wanted => b.worker.tag_recv(wanted),
    };
    let receives: Vec<_> = (0..12).map(post).collect();
    for n in 0..12 {
        lab.ok(a.tag_send(0x15, vec![n]));
    }
    for (n, receive) in (0..).zip(receives) {
        assert_same(&lab.ok(receive), &[n]);
    }
}

/// T2.
fn a_receive_takes_the_oldest_matching_message_of_any_peer<M: Mode>(lab: &Lab<M>) {
    let hub = lab.worker();
    let peers = [(); 3].map(|()| lab.link(&lab.worker(), &hub));
    for (tag, (peer, _)) in (0..12).rev().zip(peers.iter().cycle()) {
        lab.ok(peer.tag_send(tag, b""));
        lab.ok(peer.flush());
    }
    let odd = (0..6).map(|_| lab.ok(hub.tag_recv(TagPattern::masked(1, 1))).tag());
    assert_eq!(odd.collect::<Vec<_>>(), [11, 9, 7, 5, 3, 1]);
    let rest = (0..6).map(|_| lab.ok(hub.tag_recv(TagPattern::ANY)).tag());
    assert_eq!(rest.collect::<Vec<_>>(), [10, 8, 6, 4, 2, 0]);
}

/// N23, T1, T2, past the 16 combinations that T7 indexes.
fn matching_keeps_its_order_with_many_masks<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let post = |bit: u8| b.tag_recv(TagPattern::masked(u64::MAX, 1 << bit));
    let send = |tag: u64, byte: u8| lab.ok(a.tag_send(tag, vec![byte]));

    let expected: Vec<_> = (0..64).map(post).collect();
    (0..64).for_each(|n| drop(send(u64::MAX, n)));
    for (n, receive) in (0..).zip(expected) {
        assert_same(&lab.ok(receive), &[n]);
    }

    for round in 0..2 {
        (0..64).for_each(|bit| drop(send(1 << bit, round)));
    }
    lab.ok(a.flush());
    for (round, bit) in (0..2).flat_map(|round| (0..64).rev().map(move |bit| (round, bit))) {
        let message = lab.ok(post(bit));
        assert_eq!((message.tag(), message[0]), (1 << bit, round));
    }
}

/// T3, P1.1.
fn a_message_that_does_not_fit_is_consumed_and_writes_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [1, 57, 65, a.eager(), a.eager() + 1, MIB + 1] {
        for (room, expected) in [(0, true), (0, false), (len - 1, true), (len - 1, false)] {
            let post = || b.tag_recv_into(7, vec![BLANK; room]);
            let early = expected.then(post);
            let send = a.tag_send(7, pattern(0, len));
            lab.sync(&a, &b);
            let failure = lab.fails(early.unwrap_or_else(post), ErrorKind::Truncated);
            let Outcome::Consumed(envelope) = failure.outcome() else { panic!("{failure:?}") };
            assert_eq!((envelope.tag, envelope.len, envelope.sender), (7, len, b.id()));
            assert_same(&failure.into_buffer().unwrap(), &vec![BLANK; room]);
            lab.ok(send);
            lab.assert_no_message(&a, &b);
        }
    }
    lab.ok(a.flush());
}

/// P5.2.
fn a_truncation_that_is_never_seen_consumes_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for len in [9, a.eager(), a.eager() + 1] {
        let short = b.tag_recv_into(7, vec![BLANK; 8]);
        let send = a.tag_send(7, pattern(0, len));
        lab.until(|| short.is_finished());
        lab.sync(&a, &b);
        drop(short);
        assert_same(&lab.ok(b.tag_recv(7)), pattern(0, len));
        lab.ok(send);
    }
}

/// T4.
fn an_eager_send_ends_without_its_peer_and_goes_out_without_its_worker<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let lens = [0, 1, 100, 1000, a.eager()];
    let receiver = lab.freeze(&b.worker);
    for send in lens.map(|len| a.tag_send(1, a.copy(Store::Library, pattern(len, len)))) {
        overwrite(lab.ok(send));
    }
    let _sender = lab.freeze(&a.worker);
    drop(receiver);
    for len in lens {
        assert_same(&lab.ok(b.tag_recv(1)), pattern(len, len));
    }
}

/// T5.
fn a_large_send_waits_for_its_receive_and_holds_up_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = pattern(0, a.eager() + 1);
    let send = a.tag_send(1, bytes);
    lab.assert_works(&a, &b);
    lab.sync(&a, &b);
    assert!(!send.is_finished());
    assert_same(&lab.ok(b.tag_recv(1)), bytes);
    lab.ok(send);
}

/// T5. With direct access the receiver copies it from where it lies.
fn an_announced_message_needs_nothing_more_of_a_local_sender<M: Mode>(lab: &Lab<M>) {
    let (b, a) = lab.staged();
    let send = a.tag_send(1, a.copy(Store::Library, pattern(0, 100 * KIB)));
    lab.ok(b.tag_probe(1));
    let frozen = lab.fabric().is_direct().then(|| lab.freeze(&a.worker));
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, 100 * KIB));
    drop(frozen);
    lab.ok(send);
}

/// N7, T6.
fn a_library_sized_receive_refuses_a_message_over_the_limit<M: Mode>(lab: &Lab<M>) {
    let max = 100 * KIB;
    let (a, b) = lab.pair_with(|it| it.max_message(max));
    let [fits, refused, given] = [max, max + 1, max + 1].map(|len| a.tag_send(1, pattern(0, len)));
    assert_same(&lab.ok(b.tag_recv(1)), pattern(0, max));
    let outcome = lab.fails(b.tag_recv(1), ErrorKind::TooLarge).outcome();
    assert!(matches!(outcome, Outcome::Consumed(it) if it.len == max + 1), "{outcome:?}");
    assert_same(lab.ok(b.tag_recv_into(1, vec![0; max + 1])).bytes(), pattern(0, max + 1));
    lab.ok(fits);
    lab.fails(refused, ErrorKind::TooLarge);
    lab.ok(given);
}

/// T2, T4.
fn a_try_send_sends_all_or_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    failed(a.try_tag_send(1, pattern(0, a.eager() + 1)), ErrorKind::TooLarge);
    let bytes = |n| pattern(n, a.eager() - n % 2 * 2000);
    let frozen = lab.freeze(&b.worker);
    let sent = (0..10_000).take_while(|n| a.try_tag_send(1, bytes(*n)).unwrap()).count();
    assert!((1..10_000).contains(&sent), "{sent} messages went to a frozen peer");
    drop(frozen);
    for n in 0..sent {
        assert_same(&lab.ok(b.tag_recv(1)), bytes(n));
    }
    lab.until(|| a.try_tag_send(1, b"").unwrap());
    assert_same(&lab.ok(b.tag_recv(1)), b"");
    lab.assert_no_message(&a, &b);
}

/// T5, P5.1.
fn large_messages_cross_in_both_directions_at_once<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = |tag: u64| pattern(tag as usize, lab.large() / 2);
    let ends = [(0, &a, &b), (1, &b, &a), (2, &a, &b), (3, &b, &a)];
    let sends = ends.map(|(tag, from, _)| from.tag_send(tag, bytes(tag)));
    for receive in ends.map(|(tag, _, to)| to.tag_recv(tag)) {
        let message = lab.ok(receive);
        assert_same(&message, bytes(message.tag()));
    }
    for send in sends {
        lab.ok(send);
    }
}

/// T5, with more announcements than shm has grants.
fn thousands_of_announced_messages_can_be_received_in_any_order<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut library = a.copy(Store::Library, pattern(0, a.eager() + 5000));
    let library = bytes::Bytes::from(library.split_off(0).unwrap());
    let bytes = |n: usize| library.slice(n..=n + a.eager());
    let sends: Vec<_> = (0..4200).map(|n| a.tag_send(n as u64, bytes(n))).collect();
    for n in (0..4200).rev().step_by(7) {
        assert_same(&lab.ok(b.tag_recv(n as u64)), &bytes(n));
    }
    assert!(sends.iter().step_by(7).all(|send| !send.is_finished()));
    drop(sends);
    lab.ok(a.flush());
    lab.assert_no_message(&a, &b);
}

conformance!(
    expected_messages_of_every_size_arrive_whole,
    unexpected_messages_of_every_size_arrive_whole,
    a_mask_selects_the_bits_that_must_agree,
    a_bound_receive_takes_only_its_endpoints_messages,
    small_and_large_messages_match_in_the_order_of_posting,
    a_message_takes_the_oldest_matching_receive,
    a_receive_takes_the_oldest_matching_message_of_any_peer,
    matching_keeps_its_order_with_many_masks,
    a_message_that_does_not_fit_is_consumed_and_writes_nothing,
    a_truncation_that_is_never_seen_consumes_nothing,
    an_eager_send_ends_without_its_peer_and_goes_out_without_its_worker,
    a_large_send_waits_for_its_receive_and_holds_up_nothing,
    a_library_sized_receive_refuses_a_message_over_the_limit,
    an_announced_message_needs_nothing_more_of_a_local_sender,
    a_try_send_sends_all_or_nothing,
    large_messages_cross_in_both_directions_at_once,
    thousands_of_announced_messages_can_be_received_in_any_order,
);
