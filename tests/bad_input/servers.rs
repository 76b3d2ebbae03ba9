//! Faulty listeners, to which a worker connects.

use std::net::TcpListener;
use std::time::Duration;

use ucp::{Error, ErrorKind, Worker};

use crate::harness::case::{ANY_PORT, Case, Transport};
use crate::harness::{Test, fails_as, mentions};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_server_that_speaks_something_else_fails_the_connect),
        case!(a_frame_out_of_place_fails_the_connect),
        case!(a_truncated_welcome_fails_the_connect),
        case!(a_silent_server_times_the_connect_out),
        case!(a_server_of_another_version_is_incompatible),
        case!(a_servers_words_stay_escaped),
        case!(a_bad_offer_of_shm_is_declined),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P3.1, C3.
fn a_server_that_speaks_something_else_fails_the_connect(case: &Case) {
    let worker = case.worker();
    let web = connect_fails(&worker, b"HTTP/1.1 400 Bad Request\r\n\r\n", false);
    assert_eq!(web.kind(), ErrorKind::Protocol, "{web}");
    mentions(web, &["check the port"]);
    let replies = [
        hello(),
        WELCOME.with(&[!MAGIC, VERSION, 7, 7, 8, 8]),
        WELCOME.carrying(&[MAGIC, VERSION, 7, 7, 8, 8], &[b'x'; 1025]),
        WELCOME.claiming(&[MAGIC, VERSION, 7, 7, 8, 8], u32::MAX),
        [welcome(), OFFER.carrying(&[], b"pigeon\0")].concat(),
        [welcome(), REJECT.with(&[2])].concat(),
    ];
    for reply in replies {
        let error = connect_fails(&worker, &reply, false);
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    }
}

/// P3.1, C1.
fn a_frame_out_of_place_fails_the_connect(case: &Case) {
    let worker = case.worker();
    let offered = [welcome(), OFFER.carrying(&[], b"tcp\0")].concat();
    for kind in KINDS.iter().filter(|kind| ![REJECT, DECLINE].contains(kind)) {
        for before in [&[][..], &welcome(), &offered] {
            let error = connect_fails(&worker, &[before, &kind.zeroed()].concat(), false);
            assert_eq!(error.kind(), ErrorKind::Protocol, "{kind:?}: {error}");
        }
    }
}

/// P3.1, C3.
fn a_truncated_welcome_fails_the_connect(case: &Case) {
    let worker = case.worker();
    for len in 0..welcome().len() {
        let error = connect_fails(&worker, &welcome()[..len], true);
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    }
}

/// P2.2, A9.
fn a_silent_server_times_the_connect_out(case: &Case) {
    let worker = case.builder().connect_timeout(Duration::from_millis(50)).build().unwrap();
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let error =
        fails_as(worker.connect(listener.local_addr().unwrap()).wait(), ErrorKind::TimedOut);
    mentions(error, &["connect", "nothing had answered"]);
    Wire::accept(&listener).expect_end();
}

/// C3.
fn a_server_of_another_version_is_incompatible(case: &Case) {
    let error = connect_fails(&case.worker(), &WELCOME.with(&[MAGIC, 42, 1]), false);
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    mentions(error, &["version 42"]);
}

/// C3.
fn a_servers_words_stay_escaped(case: &Case) {
    const WORDS: &[u8] = b"go\x1b[2J\r\n\x07\xff\xc2\x9b\xe2\x80\xaeaway";
    let worker = case.worker();
    let decline = DECLINE.carrying(&[], &[b"tcp\0", WORDS].concat());
    for (reply, kind) in [
        (REJECT.carrying(&[0], WORDS), ErrorKind::Rejected),
        ([welcome(), decline, REJECT.with(&[1])].concat(), ErrorKind::Incompatible),
    ] {
        let error = connect_fails(&worker, &reply, false);
        assert_eq!(error.kind(), kind);
        mentions(&error, &["go", "away"]);
        let is_raw = |it: char| it.is_control() || it == '\u{202e}';
        assert!(!format!("{error} {error:?}").contains(is_raw), "{:?}", error.to_string());
    }
}

/// C2.
fn a_bad_offer_of_shm_is_declined(case: &Case) {
    let worker = case.builder().transports(["shm", "tcp"]).build().unwrap();
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    for len in [0, 15, 17, 1000] {
        let connect = worker.connect(listener.local_addr().unwrap());
        let mut first = Wire::accept(&listener);
        let offer = OFFER.carrying(&[], &[&b"shm\0"[..], &vec![7; len]].concat());
        first.send(&[welcome(), offer].concat());
        first.expect(DECLINE);
        first.send(&OFFER.carrying(&[], b"tcp\0"));
        let mut lane = Wire::accept(&listener);
        assert_eq!(lane.expect(JOIN).words, [8, 8]);
        lane.send(&ACCEPT.with(&[]));
        let endpoint = connect.wait().unwrap();
        assert_eq!(
            (endpoint.transport(), crate::harness::passed_over(&endpoint).len()),
            (Some("tcp"), 1)
        );
    }
}

/// Answers a Hello with `reply`. The connect must fail, and so must what was posted behind it.
fn connect_fails(worker: &Worker, reply: &[u8], hang_up: bool) -> Error {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    let connect = worker.connect(address);
    let send = connect.endpoint().unwrap().tag_send(1, vec![7; 3]);
    let mut first = Wire::accept(&listener);
    first.expect(HELLO);
    first.send(reply);
    if hang_up {
        first.hang_up();
    }
    let error = connect.wait().unwrap_err();
    mentions(&error, &["connect", &address.to_string()]);
    let failure = send.wait().unwrap_err();
    assert_eq!((failure.kind(), failure.into_buffer().unwrap()), (error.kind(), vec![7; 3]));
    first.expect_end();
    error
}
