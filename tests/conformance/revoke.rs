//! Taking remote access back.

use crate::harness::*;

/// P6.1, R4.
fn no_byte_of_a_put_lands_after_a_revoke_at_any_stage<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut refused = 0;
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let window = b.expose(b.blank(case.store, case.len));
        if case.how == How::Drop {
            lab.resolve(&a, &window.key());
        }
        a.put(&window.key(), 0, bytes).detach();
        let flush = a.flush();
        let ended = case.advance(&flush, [&b, &a]);
        let buffer = lab.ok(window.revoke());
        let whole = *buffer == *bytes;
        let buffer = overwrite(buffer);
        match lab.finish(flush) {
            Ok(()) => assert!(whole, "a put was lost without an error"),
            result => {
                failed(result, ErrorKind::InvalidKey);
                refused += 1;
            }
        }
        assert_all(&buffer, REUSED);
        ended
    });
    assert!(refused > 0);
}

/// P6.2.
fn a_get_that_succeeds_holds_nothing_from_after_a_revoke_at_any_stage<M: Mode>(lab: &Lab<M>) {
    let (b, a) = lab.staged();
    let mut refused = 0;
    lab.sweep(a.eager(), &mut |case| {
        let bytes = pattern(case.seed, case.len);
        let window = b.expose(b.copy(case.store, bytes));
        if case.how == How::Drop {
            lab.resolve(&a, &window.key());
        }
        let get = a.get(&window.key(), 0, a.blank(Store::Library, case.len));
        let ended = case.advance(&get, [&b, &a]);
        let frozen = lab.freeze(&a.worker);
        let _buffer = overwrite(lab.ok(window.revoke()));
        drop(frozen);
        match lab.finish(get) {
            Ok(buffer) => assert_same(&buffer, bytes),
            result => {
                failed(result, ErrorKind::InvalidKey);
                refused += 1;
            }
        }
        ended
    });
    assert!(refused > 0);
}

/// P6.3, R4: the same block, exposed again and again, as a cache would.
fn a_stale_key_does_not_reach_the_blocks_next_use<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for store in STORES {
        let mut window = b.expose(b.blank(store, 8));
        // More rounds than shm has grants, so that a new window takes an old one's.
        let rounds = if store == Store::Library && !lab.fabric().is_rdma() { 4200 } else { 10 };
        let first = window.key();
        for round in 0..rounds {
            let used = window.key();
            lab.resolve(&a, &used);
            window = b.expose(lab.ok(window.revoke()));
            if round % 500 == 0 || round == rounds - 1 {
                lab.resolve(&a, &window.key());
                for stale in [first, used] {
                    lab.until(|| a.try_put(&stale, 0, b"x").unwrap());
                    lab.fails(a.flush(), ErrorKind::InvalidKey);
                    a.put(&stale, 0, b"x").detach();
                    lab.fails(a.flush(), ErrorKind::InvalidKey);
                    lab.fails(a.get(&stale, 0, vec![0; 8]), ErrorKind::InvalidKey);
                    lab.fails(a.get(&stale, 0, vec![0; 0]), ErrorKind::InvalidKey);
                }
            }
        }
        assert_all(&contents(&window), BLANK);
    }
}

/// R6.
fn many_operations_on_a_stale_key_fail_alone_and_cheaply<M: Mode>(lab: &Lab<M>) {
    const COUNT: usize = 200;
    let (a, b) = lab.pair();
    let [gone, kept] = [(); 2].map(|()| b.expose(b.blank(Store::Library, COUNT * KIB)));
    let (stale, valid) = (gone.key(), kept.key());
    for key in [&stale, &valid] {
        lab.resolve(&a, key);
    }
    lab.ok(gone.revoke());
    let posted = || {
        let counters = a.worker.transport_counters().into_iter();
        counters.filter(|it| it.name == "work_requests").map(|it| it.value).sum::<u64>()
    };
    let (before, bytes) = (posted(), pattern(1, COUNT * KIB));
    let both = |n: usize| {
        (a.get(&stale, 0, vec![0; KIB]), a.put(&valid, n * KIB, &bytes[n * KIB..][..KIB]))
    };
    for (get, put) in (0..COUNT).map(both).collect::<Vec<_>>() {
        lab.fails(get, ErrorKind::InvalidKey);
        lab.ok(put);
    }
    lab.ok(a.flush());
    assert_same(&contents(&kept), bytes);
    // Each refusal breaks a rail, after which all that was behind it is posted again.
    assert!(posted() - before < 4 * COUNT as u64, "{} work requests", posted() - before);
}

/// P6.3, C6.
fn an_empty_transfer_reports_a_stale_key_too<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    for (store, len) in STORES.into_iter().flat_map(|it| [(it, 0), (it, 8)]) {
        let [for_get, for_put] = [(); 2].map(|()| {
            let window = b.expose(b.blank(store, len));
            lab.resolve(&a, &window.key());
            window.key()
        });
        lab.fails(a.get(&for_get, 0, vec![0; 0]), ErrorKind::InvalidKey);
        a.put(&for_put, 0, b"").detach();
        lab.fails(a.flush(), ErrorKind::InvalidKey);
    }
}

/// P6.4, P2.3.
fn a_revoke_ends_the_requests_on_its_ranges<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    let remote = b.expose(b.blank(Store::Library, 2 * lab.large()));
    let window = a.expose(a.copy(Store::Library, pattern(0, remote.len())));
    let range = window.range(0, window.len()).unwrap();
    let post = || {
        let (key, range) = (remote.key(), || range.clone());
        let transfers = [a.tag_send(1, range()), a.put(&key, 0, range()), a.get(&key, 0, range())];
        (transfers, a.worker.tag_recv_into(1, range()), a.stream_recv(range()))
    };
    let (unaffected, during) = (a.tag_recv(1), post());
    let stream = a.stream_send(range.clone());
    let buffer = overwrite(lab.ok(window.revoke()));
    for (transfers, receive, read) in [during, post()] {
        for request in transfers {
            assert_eq!(lab.fails(request, ErrorKind::Revoked).into_buffer().unwrap().offset(), 0);
        }
        lab.fails(receive, ErrorKind::Revoked);
        lab.fails(read, ErrorKind::Revoked);
    }
    let sent = stream_count(lab.fails(stream, ErrorKind::Revoked).outcome());
    lab.assert_reads(&b, pattern(0, sent));
    lab.assert_no_message(&a, &b);
    lab.ok(b.tag_send(1, b""));
    lab.ok(unaffected);
    assert_all(&buffer, REUSED);
    assert!(!contents(&remote).contains(&REUSED));
}

/// P6.4, P5.2.
fn a_revoke_at_any_stage_gives_back_what_its_ranges_were_receiving<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.staged();
    lab.sweep(a.eager(), &mut |case| {
        if case.how != How::Drop {
            return true;
        }
        let [message, stream] = [0, 1].map(|n| pattern(case.seed + 1000 * n, case.len));
        let window = a.expose(a.blank(case.store, 2 * case.len));
        let receive = a.tag_recv_into(1, window.range(0, case.len).unwrap());
        let read = a.stream_recv_exact(window.range(case.len, case.len).unwrap());
        b.tag_send(1, message).detach();
        b.stream_send(stream).detach();
        let flush = b.flush();
        let ended = case.advance(&flush, [&a, &b]);
        let buffer = overwrite(lab.ok(window.revoke()));
        assert_eq!(lab.fails(receive, ErrorKind::Revoked).outcome(), Outcome::Withdrawn);
        assert_eq!(lab.fails(read, ErrorKind::Revoked).outcome(), Outcome::Withdrawn);
        assert_same(&lab.ok(a.tag_recv(1)), message);
        lab.assert_reads(&a, stream);
        lab.ok(flush);
        assert_all(&buffer, REUSED);
        ended
    });
}

/// P6.4, S3: the bytes that one range gives back must not go to another.
fn a_revoke_gives_back_in_order_what_several_ranges_had<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let window = a.expose(a.blank(Store::Library, 8));
    let range = |n: usize| window.range(2 * n, 2).unwrap();
    let _receives = [0, 1].map(|n| a.tag_recv_into(1, range(n)));
    let _reads = [2, 3].map(|n| a.stream_recv_exact(range(n)));
    let (message, read) = (a.tag_recv(1), a.stream_recv_exact(vec![0; 3]));
    lab.ok(b.tag_send(1, b"m1"));
    lab.ok(b.tag_send(1, b"m2"));
    lab.ok(b.stream_send(b"abcde"));
    lab.ok(b.flush());
    lab.ok(window.revoke());
    assert_eq!(lab.ok(read).0, b"abc");
    lab.assert_reads(&a, b"de");
    assert_same(&lab.ok(message), b"m1");
    assert_same(&lab.ok(a.tag_recv(1)), b"m2");
}

/// P6.4.
fn a_revoke_reaches_the_other_workers_of_its_context<M: Mode>(lab: &Lab<M>) {
    let owner = lab.worker();
    let (a, b) = lab.link(&lab.worker_with(|it| it.context(owner.context())), &lab.worker());
    for dropped in [false, true] {
        let window = owner.expose(vec![BLANK; MIB], Access::Read).unwrap();
        let range = window.range(0, MIB).unwrap();
        let (send, receive) = (a.tag_send(1, range.clone()), a.tag_recv_into(1, range));
        lab.sync(&a, &b);
        if dropped {
            drop(window);
        } else {
            assert_all(&lab.ok(window.revoke()), BLANK);
        }
        lab.fails(send, ErrorKind::Revoked);
        lab.fails(receive, ErrorKind::Revoked);
        lab.assert_no_message(&a, &b);
    }
}

/// A11, P2.5: a frozen worker that is using a range stands in for a frozen writer.
fn an_interrupted_revoke_yields_its_buffer_once_that_is_quiet<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let sibling = lab.manual_with(|it| it.context(b.worker.context()));
    for how in How::ALL {
        let (buffer, owner) = watched(pattern(0, 100));
        let window = b.expose(buffer);
        let key = window.key();
        let frozen = lab.freeze(&sibling);
        let receive = sibling.tag_recv_into(1, window.range(0, 100).unwrap());
        let failure = lab.cancel(window.revoke(), how);
        let mut reclaim = failure.map(|it| it.into_buffer().expect_err("it is not quiet"));
        lab.fails(a.get(&key, 0, vec![0]), ErrorKind::InvalidKey);
        assert!(is_alive(&owner) && reclaim.as_mut().is_none_or(|it| it.test().is_none()));
        drop(frozen);
        let _range = lab.fails(receive, ErrorKind::Revoked);
        if let Some(mut reclaim) = reclaim {
            lab.until(|| {
                reclaim.test().map(|it| assert_same(&it.unwrap(), pattern(0, 100))).is_some()
            });
        }
        lab.until(|| !is_alive(&owner));
    }
}

/// P6.4.
fn a_revoke_ends_a_request_on_a_worker_of_another_context<M: Mode>(lab: &Lab<M>) {
    let (owner, other) = (lab.worker(), lab.worker());
    let window = owner.expose(vec![0; 8], ucp::Access::Read).unwrap();
    let receive = other.tag_recv_into(1, window.range(0, 8).unwrap());
    lab.ok(window.revoke());
    lab.fails(receive, ErrorKind::Revoked);
}

conformance!(
    no_byte_of_a_put_lands_after_a_revoke_at_any_stage,
    a_get_that_succeeds_holds_nothing_from_after_a_revoke_at_any_stage,
    a_stale_key_does_not_reach_the_blocks_next_use,
    many_operations_on_a_stale_key_fail_alone_and_cheaply,
    an_empty_transfer_reports_a_stale_key_too,
    a_revoke_ends_the_requests_on_its_ranges,
    a_revoke_at_any_stage_gives_back_what_its_ranges_were_receiving,
    a_revoke_gives_back_in_order_what_several_ranges_had,
    a_revoke_reaches_the_other_workers_of_its_context,
    an_interrupted_revoke_yields_its_buffer_once_that_is_quiet,
    a_revoke_ends_a_request_on_a_worker_of_another_context,
);
