//! Peers that do not have the key, on either side of a handshake.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use ucp::{ErrorKind, Listener, Worker, WorkerAddress};

use crate::harness::case::{ANY_PORT, Case, Transport};
use crate::harness::{Test, fails_as, mentions};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_client_gets_only_a_challenge_until_its_proof),
        case!(a_proof_fits_one_handshake_and_one_side),
        case!(strangers_cannot_keep_a_key_holder_out),
        case!(a_stranger_goes_with_the_timeout_or_the_listener),
        case!(a_server_must_prove_the_key_too),
        case!(an_impostor_does_not_keep_a_client_from_the_worker),
    ];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// C10, P8.4.
fn a_client_gets_only_a_challenge_until_its_proof(case: &Case) {
    let (worker, listener) = keyed(case);
    let short = [0, 15, 16, 47, 49, 1025].map(|len| PROOF.carrying(&[], &vec![0; len]));
    for bytes in KINDS.iter().map(|kind| kind.zeroed()).chain(short).chain([hello()]) {
        let (mut client, _) = challenged(listener.local_addr());
        client.send(&bytes);
        assert!(client.all(|frame| frame.number == REJECT.number));
    }
    assert_admits(&worker, &listener);
}

/// C10, section 5.
fn a_proof_fits_one_handshake_and_one_side(case: &Case) {
    let (_worker, listener) = keyed(case);
    let (mut client, earlier) = challenged(listener.local_addr());
    client.send(&answer(sign(KEY, CONNECTING, &party(), &earlier)));
    assert_eq!(client.next().unwrap().payload, sign(KEY, LISTENING, &party(), &earlier));
    assert_eq!(client.next().unwrap().number, WELCOME.number);

    let flip = |bytes: &[u8], at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    for forgery in 0..7 {
        let (mut client, theirs) = challenged(listener.local_addr());
        client.send(&answer(match forgery {
            0 => sign(KEY, CONNECTING, &party(), &earlier),
            1 => sign(KEY, LISTENING, &party(), &theirs),
            2 => sign(KEY, CONNECTING, &theirs, &party()),
            3 => sign(KEY, CONNECTING, &flip(&party(), 0), &theirs),
            4 => sign(KEY, CONNECTING, &party(), &flip(&theirs, 0)),
            5 => sign(KEY, CONNECTING, &party(), &theirs)[..31].to_vec(),
            _ => sign(b"a guess", CONNECTING, &party(), &theirs),
        }));
        assert_eq!(client.map(|frame| frame.number).collect::<Vec<_>>(), [REJECT.number]);
    }
}

/// N31, C10, P8.4.
fn strangers_cannot_keep_a_key_holder_out(case: &Case) {
    let (worker, listener) = keyed(case);
    let mut strangers: Vec<_> = (0..1025).map(|_| challenged(listener.local_addr()).0).collect();
    let made_way = strangers[0].expect(REJECT).payload;
    strangers[1].send(&PROOF.carrying(&[], &[0; 48]));
    assert_ne!(strangers[1].expect(REJECT).payload, made_way);
    assert_admits(&worker, &listener);
}

/// P8.4, P4.4.
fn a_stranger_goes_with_the_timeout_or_the_listener(case: &Case) {
    let hasty = case.builder().handshake_timeout(Duration::from_millis(50)).build().unwrap();
    let listener = hasty.listen_with_key(ANY_PORT, KEY).unwrap();
    let mut client = Wire::connect(listener.local_addr());
    client.send(&hello());
    assert!(client.next_of(WELCOME).is_none());

    let (_worker, listener) = keyed(case);
    let (mut client, _) = challenged(listener.local_addr());
    drop(listener);
    client.expect(REJECT);
}

/// C10, section 5.
fn a_server_must_prove_the_key_too(case: &Case) {
    let (worker, listener) = (case.worker::<ucp::Shared>(), TcpListener::bind(ANY_PORT).unwrap());
    let proof = |bytes: &[u8]| PROOF.carrying(&[], bytes);
    let mut earlier = Vec::new();
    for reply in 0..7 {
        let connect = worker.connect_with_key(listener.local_addr().unwrap(), KEY);
        let mut server = Wire::accept(&listener);
        let id = server.expect(HELLO).words[2..].iter().flat_map(|it| it.to_le_bytes()).collect();
        server.send(&CHALLENGE.carrying(&[], &party()));
        let payload = server.expect(PROOF).payload;
        let theirs = [id, payload[..16].to_vec()].concat();
        assert_eq!(payload[16..], sign(KEY, CONNECTING, &theirs, &party()));
        let right = proof(&sign(KEY, LISTENING, &theirs, &party()));
        let another = WELCOME.carrying(&[MAGIC, VERSION, 9, 9, 8, 8], b"tcp\0");
        let (bytes, kind) = match reply {
            0 => (welcome(), ErrorKind::Rejected),
            1 => (earlier, ErrorKind::Rejected),
            2 => (proof(&payload[16..]), ErrorKind::Rejected),
            3 => (proof(&[]), ErrorKind::Rejected),
            4 => (CHALLENGE.carrying(&[], &party()), ErrorKind::Protocol),
            5 => (OFFER.carrying(&[], b"tcp\0"), ErrorKind::Protocol),
            _ => ([right.clone(), another].concat(), ErrorKind::Protocol),
        };
        server.send(&bytes);
        fails_as(connect.wait(), kind);
        assert!(server.next().is_none());
        earlier = right;
    }
}

/// C8. The impostor knows the worker's id, which is no secret.
fn an_impostor_does_not_keep_a_client_from_the_worker(case: &Case) {
    let worker = case.builder().bind(ANY_PORT).build().unwrap();
    let (bytes, listener) = (worker.address().unwrap().to_bytes(), TcpListener::bind(ANY_PORT));
    let listener = listener.unwrap();
    let port = listener.local_addr().unwrap().port().to_le_bytes();
    let address = |own: &[u8]| {
        let count = [1 + u8::from(!own.is_empty())];
        let parts = [&bytes[..37], &count, &[4, 127, 0, 0, 1], &port, own];
        WorkerAddress::from_bytes(&parts.concat()).unwrap()
    };
    let challenge = CHALLENGE.carrying(&[], &[&bytes[5..21], &[8; 16]].concat());
    for (reply, alone) in [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), Some(ErrorKind::Unreachable)),
        (CHALLENGE.carrying(&[], &[8; 31]), Some(ErrorKind::Unreachable)),
        (WELCOME.with(&[MAGIC, 42]), Some(ErrorKind::Incompatible)),
        ([&challenge[..], &PROOF.carrying(&[], &[0; 32])].concat(), Some(ErrorKind::Rejected)),
        (challenge, None),
    ] {
        let meet = |own| {
            let connect = worker.connect(address(own));
            let mut impostor = Wire::accept(&listener);
            impostor.send(&reply);
            impostor.expect_end();
            connect.wait()
        };
        assert_eq!(meet(&bytes[38..]).unwrap().peer_id(), Some(worker.id()));
        if let Some(kind) = alone {
            mentions(fails_as(meet(&[]), kind), &[&worker.id().to_string()]);
        }
    }
}

/// It has room for one connection, and no timeout does its work for it.
fn keyed(case: &Case) -> (Worker, Listener) {
    let worker = case.builder().backlog(1).handshake_timeout(Duration::MAX).build().unwrap();
    let listener = worker.listen_with_key(ANY_PORT, KEY).unwrap();
    (worker, listener)
}

fn assert_admits(worker: &Worker, listener: &Listener) {
    let connect = worker.connect_with_key(listener.local_addr(), KEY);
    let far = listener.accept().wait().unwrap();
    assert_eq!(connect.wait().unwrap().local_addr(), far.peer_addr());
}

/// A socket that has said `Hello`, and the listening side's worker and nonce.
fn challenged(address: SocketAddr) -> (Wire, Vec<u8>) {
    let mut client = Wire::connect(address);
    client.send(&hello());
    let frame = client.next().unwrap();
    assert_eq!((frame.number, frame.payload.len()), (CHALLENGE.number, 32));
    (client, frame.payload)
}

/// The worker of `hello` and `welcome`, and a nonce.
fn party() -> Vec<u8> {
    [7, 7, 1, 2].map(u64::to_le_bytes).concat()
}

fn answer(proof: Vec<u8>) -> Vec<u8> {
    PROOF.carrying(&[], &[&party()[16..], &proof].concat())
}

fn sign(key: &[u8], side: u64, connecting: &[u8], listening: &[u8]) -> Vec<u8> {
    let mut mac = Hmac::<Sha256>::new_from_slice(&Sha256::digest(key)).unwrap();
    mac.update(&[MAGIC, VERSION, side].map(u64::to_le_bytes).concat());
    mac.update(&[connecting, listening].concat());
    mac.finalize().into_bytes().to_vec()
}

const CONNECTING: u64 = 1;
const LISTENING: u64 = 2;
const KEY: &[u8] = b"what both sides know";
