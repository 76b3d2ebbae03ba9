//! Faulty clients of a listener.

use std::time::{Duration, Instant};

use ucp::ErrorKind;

use crate::harness::case::{ANY_PORT, Case, Transport};
use crate::harness::{Test, fails_as, mentions, pattern};
use crate::victim::{self, Victim};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(garbage_is_hung_up_on),
        case!(a_frame_out_of_place_ends_the_handshake),
        case!(a_truncated_hello_is_forgotten),
        case!(a_hello_may_arrive_a_byte_at_a_time),
        case!(a_silent_client_is_dropped_after_the_handshake_timeout),
        case!(the_oldest_silent_socket_makes_way),
        case!(a_client_of_another_version_is_told_this_one),
        case!(a_lane_needs_the_right_secret_and_joins_once),
        case!(a_full_backlog_rejects_until_it_has_room),
        case!(nothing_is_matched_before_the_accept),
    ];
    let mut tests = Vec::from(tests.map(|test| test.only(Transport::is_tcp)));
    tests.push(case!(a_client_that_botches_shm_is_offered_tcp).once());
    tests
}

/// No timeout may do the listener's work for it.
fn patient(case: &Case) -> Victim {
    Victim::new(case.builder().handshake_timeout(Duration::MAX))
}

/// P8.4.
fn garbage_is_hung_up_on(case: &Case) {
    let victim = patient(case);
    let garbage = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        b"SSH-2.0-OpenSSH_9.6\r\n".to_vec(),
        vec![0; 64],
        vec![0xff; 64],
        pattern::bytes(1 << 20, 1),
        HELLO.carrying(&[!MAGIC, VERSION, 7, 7], b"tcp\0"),
        HELLO.carrying(&[MAGIC, VERSION], b"tcp\0"),
        HELLO.carrying(&[MAGIC, VERSION, 7, 7], b""),
        HELLO.carrying(&[MAGIC, VERSION, 7, 7], b"\xff,,pigeon\0\xff"),
        HELLO.carrying(&[MAGIC, VERSION, 7, 7], &[&b"tcp\0"[..], &[b'x'; 1021]].concat()),
        HELLO.carrying(&[MAGIC, VERSION, 7, 7], &vec![b'x'; 512 << 10]),
        HELLO.claiming(&[MAGIC, VERSION, 7, 7], u32::MAX),
    ];
    for bytes in garbage {
        let mut client = Wire::connect(victim.address());
        client.send(&bytes);
        assert!(client.next_of(OFFER).is_none());
    }
    victim.assert_unharmed();
}

/// P8.4.
fn a_frame_out_of_place_ends_the_handshake(case: &Case) {
    let victim = patient(case);
    for kind in KINDS {
        for mut client in [Wire::connect(victim.address()), Wire::greet(victim.address()).0] {
            client.send(&kind.zeroed());
            client.expect_end();
        }
    }
    victim.assert_unharmed();
}

/// P8.4.
fn a_truncated_hello_is_forgotten(case: &Case) {
    let victim = patient(case);
    for len in 0..=hello().len() {
        let mut client = Wire::connect(victim.address());
        client.send(&hello()[..len]);
        client.hang_up();
        client.expect_end();
    }
    victim.assert_unharmed();
}

/// Section 5.
fn a_hello_may_arrive_a_byte_at_a_time(case: &Case) {
    let victim = patient(case);
    let mut client = Wire::connect(victim.address());
    for byte in hello() {
        client.send(&[byte]);
        victim.assert_unharmed();
    }
    assert_eq!(client.expect(WELCOME).words[..2], [MAGIC, VERSION]);
}

/// P8.4.
fn a_silent_client_is_dropped_after_the_handshake_timeout(case: &Case) {
    const TIMEOUT: Duration = Duration::from_millis(100);
    let worker = case.builder().handshake_timeout(TIMEOUT).build().unwrap();
    let listener = worker.listen(ANY_PORT).unwrap();
    let mut accept = listener.accept();
    for said in [&[][..], &hello()[..20], &hello()] {
        let start = Instant::now();
        let mut client = Wire::connect(listener.local_addr());
        client.send(said);
        client.expect_end();
        assert!(start.elapsed() >= TIMEOUT / 2);
    }
    assert!(accept.test().is_none());
}

/// N26, P8.4.
fn the_oldest_silent_socket_makes_way(case: &Case) {
    let victim = patient(case);
    let mut silent: Vec<_> = (0..1025).map(|_| Wire::connect(victim.address())).collect();
    silent[0].expect_end();
    silent[1].send(&hello());
    silent[1].expect(WELCOME);
    victim.assert_unharmed();
    let newest = silent.last_mut().unwrap();
    newest.send(&hello());
    newest.expect(WELCOME);
}

/// C3, section 5.
fn a_client_of_another_version_is_told_this_one(case: &Case) {
    let victim = patient(case);
    for words in [&[MAGIC, 0][..], &[MAGIC, 2, 7, 7], &[MAGIC, u64::MAX, 1, 2, 3, 4, 5]] {
        let mut client = Wire::connect(victim.address());
        client.send(&HELLO.carrying(words, b"anything"));
        assert_eq!(client.expect(WELCOME).words[..2], [MAGIC, VERSION]);
        client.expect_end();
    }
    victim.assert_unharmed();
}

/// C1, P8.4.
fn a_lane_needs_the_right_secret_and_joins_once(case: &Case) {
    let victim = patient(case);
    let join = |secret: &[u64]| {
        let mut lane = Wire::connect(victim.address());
        lane.send(&JOIN.with(secret));
        lane
    };
    let (_first, secret) = Wire::greet(victim.address());
    for wrong in [[0, 0], [secret[0] ^ 1, secret[1]], [secret[0], secret[1] ^ 1 << 63]] {
        join(&wrong).expect_end();
    }
    let mut lane = join(&secret);
    let request = victim.listener.incoming().wait().unwrap();
    join(&secret).expect_end();
    let endpoint = request.accept();
    join(&secret).expect_end();
    lane.expect(ACCEPT);
    lane.send(&EAGER.carrying(&[1], b"mine"));
    assert_eq!(&endpoint.tag_recv(1).wait().unwrap()[..], b"mine");
}

/// N25, P8.4, C3.
fn a_full_backlog_rejects_until_it_has_room(case: &Case) {
    let victim = Victim::new(case.builder().backlog(2).handshake_timeout(Duration::MAX));
    let waiting = [(); 2].map(|()| Wire::greet(victim.address()).0);
    let error = fails_as(victim.worker.connect(victim.address()).wait(), ErrorKind::Rejected);
    mentions(error, &["too many connections"]);
    for mut client in waiting {
        client.hang_up();
        client.expect_end();
    }
    victim.assert_unharmed();
}

/// C1.
fn nothing_is_matched_before_the_accept(case: &Case) {
    let victim = patient(case);
    let mut receive = victim.worker.tag_recv(9);
    let (mut first, secret) = Wire::greet(victim.address());
    let mut lane = Wire::connect(victim.address());
    let [low, high] = name(&victim.window.key());
    let put = PUT.carrying(&[low, high, 0, 8, 0], &[0; 8]);
    lane.send(&[JOIN.with(&secret), EAGER.carrying(&[9], b"early"), put].concat());
    first.expect_end();
    assert!(receive.test().is_none());
    victim.assert_window_untouched();
    victim.assert_unharmed();
}

/// C2, P8.4. The reason that the client gives stays escaped.
fn a_client_that_botches_shm_is_offered_tcp(_: &Case) {
    let worker = ucp::Worker::new().unwrap();
    let listener = worker.listen(ANY_PORT).unwrap();
    for reply in [ANSWER.carrying(&[], b"nonsense"), DECLINE.carrying(&[], b"no\x1b[2J\nway")] {
        let mut first = Wire::connect(listener.local_addr());
        first.send(&HELLO.carrying(&[MAGIC, VERSION, 7, 7], b"shm,tcp\0"));
        let secret = first.expect(WELCOME).words.split_off(4);
        assert!(first.expect(OFFER).payload.starts_with(b"shm\0"));
        first.send(&reply);
        assert_eq!(first.expect(OFFER).payload, b"tcp\0");
        let mut lane = Wire::connect(listener.local_addr());
        lane.send(&JOIN.with(&secret));
        let passed_over = crate::harness::passed_over(&listener.accept().wait().unwrap()).remove(0);
        assert_eq!(passed_over.transport, "shm");
        assert!(!passed_over.reason.contains(char::is_control), "{passed_over:?}");
    }
    assert_eq!(victim::connect(&worker, &listener)[0].transport(), Some("shm"));
}
