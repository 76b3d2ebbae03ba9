//! Bad keys, ranges and addresses, and the extremes of every duration and limit.

use std::thread;
use std::time::{Duration, Instant};

use ucp::{Access, ActiveMessage, Atomic, Batch, Builder, ErrorKind, Key, Piece, Shared};

use crate::harness::case::{ANY_PORT, Build, Case, private_loopback};
use crate::harness::exercise::exercise;
use crate::harness::{Test, fails_as, mentions};
use crate::victim::{self, Victim};

pub fn tests() -> Vec<Test> {
    vec![
        case!(bytes_that_are_not_a_key_are_refused).once(),
        case!(an_edited_key_gives_no_more_than_its_window_does).each_memory(),
        case!(a_batch_that_does_not_fit_moves_nothing),
        case!(endless_batches_can_be_aborted),
        case!(a_range_or_a_word_outside_its_window_is_refused).each_memory(),
        case!(an_active_message_over_its_limits_is_refused),
        case!(a_malformed_address_is_invalid_input).once(),
        each_worker!(an_address_that_is_taken_or_deaf_is_an_error),
        case!(everything_works_at_the_extremes_of_each_limit),
        case!(limits_of_zero_that_let_nobody_in_say_so),
        each_worker!(any_timeout_is_allowed),
        case!(any_expiry_is_allowed).once(),
    ]
}

/// P6.3, section 5.
fn bytes_that_are_not_a_key_are_refused(case: &Case) {
    let good = Victim::new(case.builder()).window.key().to_bytes();
    let edited = |at: usize, byte| {
        let mut bytes = good.clone();
        bytes[at] = byte;
        bytes
    };
    let cut = (0..good.len()).map(|len| good[..len].to_vec());
    for bytes in cut.chain([[&good[..], &[0]].concat(), edited(0, 0), edited(5, 0), edited(5, 4)]) {
        mentions(fails_as(Key::from_bytes(&bytes), ErrorKind::InvalidKey), &["key"]);
    }
    mentions(fails_as(Key::from_bytes(&edited(4, 9)), ErrorKind::Incompatible), &["version 9"]);
}

/// P6.3, R4.
fn an_edited_key_gives_no_more_than_its_window_does(case: &Case) {
    let worker = case.worker::<Shared>();
    let [near, _far] = victim::connect(&worker, &worker.listen(ANY_PORT).unwrap());
    let mut whole = case.buffer(&worker, 3 * 64);
    let mut expose = |access| worker.expose(whole.split_to(64).unwrap(), access).unwrap();
    let windows = [expose(Access::ReadWrite), expose(Access::Read), expose(Access::Write)];
    // It claims every right and every length.
    let greedy = |index: usize, flip: u8| {
        let mut bytes = windows[index].key().to_bytes();
        (bytes[5], bytes[6]) = (3, bytes[6] ^ flip);
        bytes[22..].fill(0xff);
        Key::from_bytes(&bytes).unwrap()
    };
    // The second time round, the endpoint knows the windows.
    for _ in 0..2 {
        for (to, from, offset, kind) in [
            (greedy(0, 1), greedy(0, 1), 0, ErrorKind::InvalidKey),
            (greedy(0, 0), greedy(0, 0), 57, ErrorKind::OutOfBounds),
            (greedy(0, 0), greedy(0, 0), usize::MAX - 8, ErrorKind::OutOfBounds),
            (greedy(0, 0), greedy(0, 0), usize::MAX, ErrorKind::OutOfBounds),
            (greedy(1, 0), greedy(2, 0), 0, ErrorKind::AccessDenied),
        ] {
            let put = near.put(&to, offset, "8 bytes.").wait().map_err(Into::into);
            fails_as(put.and_then(|_| near.flush().wait()), kind);
            let tried = near.try_put(&to, offset, b"8 bytes.");
            if !matches!(tried, Ok(false)) {
                fails_as(tried.and_then(|_| near.flush().wait()), kind);
            }
            fails_as(near.get(&from, offset, vec![0; 8]).wait(), kind);
            let batch = |key| Batch::from_iter([Piece::new(key, offset, 4).strided(2, 4, 4)]);
            fails_as(near.get_batch(&batch(&from), vec![0; 8]).wait(), kind);
            fails_as(near.put_batch_notify(&batch(&to), "8 bytes.", 1, "").wait(), kind);
            for key in [&to, &from] {
                fails_as(near.fetch_atomic(key, offset, Atomic::Add(1_u64)).wait(), kind);
            }
            let atomic = near.atomic(&to, offset, Atomic::Add(1_u64)).wait();
            fails_as(atomic.and_then(|()| near.flush().wait()), kind);
        }
    }
    for window in windows {
        assert_eq!(window.revoke().wait().unwrap()[..], [0; 64]);
    }
}

/// B3, B4.
fn a_batch_that_does_not_fit_moves_nothing(case: &Case) {
    const MAX: usize = usize::MAX;
    let victim = Victim::new(case.builder());
    let [near, far] = victim::connect(&victim.worker, &victim.listener);
    let piece = |offset, len| Piece::new(&victim.window.key(), offset, len);
    for bad in [
        piece(Victim::WINDOW_LEN - 7, 8),
        piece(Victim::WINDOW_LEN + 1, 0),
        piece(MAX, 1),
        piece(1, MAX),
        piece(0, 57),
        piece(0, 8).local(0, 57),
        piece(0, 8).local(0, MAX),
        piece(0, 1).local(1, 0),
        piece(0, 1).local(2, 0),
        piece(0, 0).local(MAX, 0),
        piece(0, 8).strided(2, Victim::WINDOW_LEN, 8),
        piece(0, 8).strided(2, 8, 64),
        piece(0, 8).strided(2, MAX, 8),
        piece(0, 8).strided(2, 8, MAX),
        piece(0, 8).strided(3, 1 << 63, 1 << 63),
        piece(0, 8).strided(1 << 61, 0, 0),
        piece(0, 1).strided(MAX, 0, 0),
        piece(0, 0).strided(MAX, 2, 2),
    ] {
        let (batch, buffers) = (Batch::from_iter([piece(0, 8), bad]), [vec![0; 64], vec![]]);
        let get = near.get_batch_notify(&batch, buffers.clone(), 1, "");
        let put = near.put_batch_notify(&batch, buffers.clone(), 1, "");
        for failure in [get, put].map(|request| request.wait().unwrap_err()) {
            assert_eq!(failure.kind(), ErrorKind::OutOfBounds, "{bad:?}: {failure}");
            assert_eq!(failure.into_buffer().unwrap(), buffers);
        }
    }
    near.flush().wait().unwrap();
    assert_eq!(far.try_tag_probe(1), None);
    victim.assert_window_untouched();
}

/// P2.1, B2. With strides of 0, the longest batch that is allowed fits one byte.
fn endless_batches_can_be_aborted(case: &Case) {
    let worker = case.worker::<Shared>();
    let [near, _far] = victim::connect(&worker, &worker.listen(ANY_PORT).unwrap());
    let window = worker.expose(worker.alloc(1).unwrap(), Access::ReadWrite).unwrap();
    let batch = Batch::from_iter([Piece::new(&window.key(), 0, 1).strided(1 << 48, 0, 0)]);
    let requests = [near.get_batch(&batch, vec![0]), near.put_batch(&batch, vec![0])];
    fails_as(near.flush().timeout(Duration::from_millis(10)).wait(), ErrorKind::TimedOut);
    for request in requests {
        request.abort();
        fails_as(request.wait(), ErrorKind::Aborted);
    }
    near.ready().wait().unwrap();
    near.flush().wait().unwrap();
}

/// P6.3, R8, E1.
fn a_range_or_a_word_outside_its_window_is_refused(case: &Case) {
    const MAX: usize = usize::MAX;
    let worker = case.worker::<Shared>();
    let [near, _far] = victim::connect(&worker, &worker.listen(ANY_PORT).unwrap());
    let window = worker.expose(case.buffer(&worker, 64), Access::ReadWrite).unwrap();
    for (start, end) in [(0, 65), (65, 65), (9, 8), (64, 0), (0, MAX), (MAX, 0), (MAX, MAX)] {
        let error =
            fails_as(window.lease([0..8, start..end], Access::Write), ErrorKind::OutOfBounds);
        mentions(error, &["lease"]);
    }
    // Those that failed have kept no range.
    _ = window.lease([0..8, 8..64], Access::Write).unwrap();
    let (key, add) = (window.key(), Atomic::Add(1_u64));
    let outside = [57, 64, MAX - 7, MAX].map(|offset| (offset, ErrorKind::OutOfBounds));
    for (offset, kind) in outside.into_iter().chain([(4, ErrorKind::InvalidInput)]) {
        fails_as(window.atomic(offset, add), kind);
        fails_as(near.fetch_atomic(&key, offset, add).wait(), kind);
        fails_as(near.atomic(&key, offset, add).wait().and_then(|()| near.flush().wait()), kind);
    }
    let beyond = fails_as(near.get(&key, 60, vec![0; 5]).wait(), ErrorKind::OutOfBounds);
    mentions(beyond, &["5 bytes at offset 60, of 64"]);
    assert_eq!(window.revoke().wait().unwrap()[..], [0; 64]);
}

/// N4.
fn an_active_message_over_its_limits_is_refused(case: &Case) {
    let worker = case.worker::<Shared>();
    let [near, far] = victim::connect(&worker, &worker.listen(ANY_PORT).unwrap());
    let send = |header, parts| near.am_send(u64::MAX, &vec![0; header], vec![""; parts]);
    let (header, parts) = (ActiveMessage::MAX_HEADER, ActiveMessage::MAX_PARTS);
    mentions(fails_as(send(header + 1, 0).wait(), ErrorKind::TooLarge), &["8193", "8192"]);
    mentions(fails_as(send(0, parts + 1).wait(), ErrorKind::TooLarge), &["4097", "4096"]);
    let largest = send(header, parts);
    let message = far.am_recv(u64::MAX).wait().unwrap();
    assert_eq!((message.header().len(), message.recv().wait().unwrap().len()), (header, parts));
    largest.wait().unwrap();
}

/// P3.1. None of these gets as far as being looked up.
fn a_malformed_address_is_invalid_input(case: &Case) {
    let worker = case.worker::<Shared>();
    let malformed = [
        "",
        " ",
        "127.0.0.1",
        "127.0.0.1:",
        "127.0.0.1:65536",
        "127.0.0.1:-1",
        "[::1]",
        "a\0b:1",
        "\x1b[2J",
    ];
    for address in malformed {
        let errors =
            [worker.listen(address).unwrap_err(), worker.connect(address).wait().unwrap_err()];
        for (error, operation) in errors.into_iter().zip(["listen", "connect"]) {
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
            mentions(error, &[operation, &format!("{:?}", address.trim()), "host:port"]);
        }
    }
}

/// P3.1, C3.
fn an_address_that_is_taken_or_deaf_is_an_error<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let listener = worker.listen(private_loopback()).unwrap();
    let address = listener.local_addr();
    let taken = fails_as(worker.listen(address), ErrorKind::Io);
    mentions(&taken, &["listen", &address.to_string()]);
    assert_eq!(std::io::Error::from(taken).kind(), std::io::ErrorKind::AddrInUse);
    drop(listener);
    let deaf = fails_as(worker.connect(address).wait(), ErrorKind::Unreachable);
    mentions(deaf, &["connect", &address.to_string(), "refused"]);
    _ = worker.listen(address).unwrap();
}

/// Section 6.
fn everything_works_at_the_extremes_of_each_limit(case: &Case) {
    let lasting = |time| {
        let builder = case.builder().connect_timeout(time).handshake_timeout(time);
        builder.peer_timeout(time).linger(time)
    };
    let largest = || {
        let builder = case.builder().memory_budget(usize::MAX).max_announced(usize::MAX);
        builder.max_message(usize::MAX).backlog(usize::MAX)
    };
    let least = || {
        let builder = case.builder().memory_budget(0).max_announced(0).max_message(64 << 10);
        builder.backlog(1).peer_timeout(Duration::ZERO).spin(Duration::ZERO)
    };
    LONG_TIMES.into_iter().for_each(|time| works(case, || lasting(time)));
    works(case, largest);
    works(case, least);
    works(case, || case.builder().spin(Duration::MAX));
}

/// Section 6.
fn limits_of_zero_that_let_nobody_in_say_so(case: &Case) {
    let connect = |builder: Builder| {
        let worker = builder.linger(Duration::ZERO).build().unwrap();
        let listener = worker.listen(ANY_PORT).unwrap();
        worker.connect(listener.local_addr()).wait()
    };
    fails_as(connect(case.builder().backlog(0)), ErrorKind::Rejected);
    fails_as(connect(case.builder().connect_timeout(Duration::ZERO)), ErrorKind::TimedOut);
    // The handshake may be quicker than the timer, and then nobody accepts.
    let hasty = case.builder().handshake_timeout(Duration::ZERO);
    connect(hasty.connect_timeout(Duration::from_millis(100))).unwrap_err();
}

/// P2.2.
fn any_timeout_is_allowed<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let past = Instant::now() - Duration::from_secs(1);
    fails_as(worker.tag_recv(1).deadline(past).wait(), ErrorKind::TimedOut);
    fails_as(worker.tag_recv(1).timeout(Duration::ZERO).wait(), ErrorKind::TimedOut);
    for time in LONG_TIMES {
        let mut receive = worker.tag_recv(1).timeout(Duration::from_secs(20)).timeout(time);
        // The worker sleeps, and then sets its alarm for the distant deadline.
        fails_as(worker.tag_recv(2).timeout(Duration::from_millis(2)).wait(), ErrorKind::TimedOut);
        _ = worker.arm();
        assert!(receive.test().is_none());
    }
}

/// E3.
fn any_expiry_is_allowed(case: &Case) {
    let Victim { worker, window, .. } = Victim::new(case.builder());
    let lease = || window.lease([0..8, 16..24], Access::Read).unwrap();
    for time in LONG_TIMES {
        let (lasting, brief, past) = (lease(), lease(), lease());
        lasting.expire_after(Duration::from_secs(20));
        lasting.expire_after(time);
        brief.expire_after(Duration::ZERO);
        past.expire_at(Instant::now() - Duration::from_secs(1));
        fails_as(worker.tag_recv(2).timeout(Duration::from_millis(2)).wait(), ErrorKind::TimedOut);
        assert_eq!([lasting, brief, past].map(|lease| lease.is_live()), [true, false, false]);
    }
}

fn works(case: &Case, builder: impl Fn() -> Builder) {
    let (server, client) = (builder().build().unwrap(), builder().build().unwrap());
    let listener = server.listen(ANY_PORT).unwrap();
    let connect = client.connect(listener.local_addr());
    let (far, near) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| exercise(case, &server, &far));
        exercise(case, &client, &near);
    });
    near.close().wait().unwrap();
}

/// Each overflows some way of counting time.
const LONG_TIMES: [Duration; 5] = [
    Duration::MAX,
    Duration::from_secs(i64::MAX as u64),
    Duration::from_secs(i64::MAX as u64 / 2),
    Duration::from_nanos(u64::MAX),
    Duration::from_secs(1 << 32),
];
