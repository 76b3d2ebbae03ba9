//! Worker addresses and keys, as bytes, as text and through serde.

use serde_test::{Token, assert_de_tokens, assert_de_tokens_error, assert_tokens};
use ucp::{Access, Address, ErrorKind, Key, Worker, WorkerAddress, WorkerId};

use crate::harness::case::{ANY_PORT, Case};
use crate::harness::{Test, fails_as, mentions};

pub fn tests() -> Vec<Test> {
    vec![
        case!(damaged_bytes_are_not_an_address).once(),
        case!(the_text_of_an_address_connects_and_no_error_quotes_it).once(),
        case!(a_key_or_an_address_in_the_wrong_place_is_refused).once(),
        case!(serde_reads_bytes_and_sequences).once(),
    ]
}

/// C7, section 5.
fn damaged_bytes_are_not_an_address(case: &Case) {
    let bytes = reachable(case).1.to_bytes();
    let six = [&[6][..], &[0; 15], &[1], &[7, 0]].concat();
    let listing = |count: u8| [&bytes[..37], &[count], &six.repeat(count.into())].concat();
    let longest = WorkerAddress::from_bytes(&listing(32)).unwrap();
    assert_eq!(longest.socket_addrs(), ["[::1]:7".parse().unwrap(); 32]);
    assert_eq!((longest.to_bytes(), listing(32).len()), (listing(32), 646));

    let with = |at: usize, byte| [&bytes[..at], &[byte], &bytes[at + 1..]].concat();
    let damaged = [[&bytes[..], &[0]].concat(), with(0, 0), with(38, 5), listing(0), listing(33)];
    for bad in (0..bytes.len()).map(|len| bytes[..len].to_vec()).chain(damaged) {
        let error = fails_as(WorkerAddress::from_bytes(&bad), ErrorKind::InvalidInput);
        mentions(error, &["not a worker address"]);
    }
    let error = fails_as(WorkerAddress::from_bytes(&with(4, 9)), ErrorKind::Incompatible);
    mentions(error, &["version 9"]);
}

/// C7.
fn the_text_of_an_address_connects_and_no_error_quotes_it(case: &Case) {
    let (worker, address) = reachable(case);
    let text = address.to_string();
    assert_eq!(format!(" {text}\n").parse::<WorkerAddress>().unwrap(), address);
    assert_eq!(worker.connect(&text).wait().unwrap().peer_id(), Some(worker.id()));

    let mut shown = format!("{address:?} {0} {0:?}", Address::from(&address));
    for bad in [&text[..text.len() - 1], &text[..text.len() - 2], &format!("{text}é"), "ucp://"] {
        let read = fails_as(bad.parse::<WorkerAddress>(), ErrorKind::InvalidInput);
        let connect = fails_as(worker.connect(bad).wait(), ErrorKind::InvalidInput);
        mentions(&connect, &["connect", "not a worker address"]);
        shown += &format!("{read:?} {connect:?} {0} {0:?}", Address::from(bad));
    }
    let secret = &address.to_bytes()[21..37];
    assert!(!shown.contains(&text[6 + 42..6 + 74]) && !shown.contains(&format!("{secret:?}")));
    fails_as(worker.connect("ucp://7563706109").wait(), ErrorKind::Incompatible);
}

/// C7, C10.
fn a_key_or_an_address_in_the_wrong_place_is_refused(case: &Case) {
    let (worker, address) = reachable(case);
    let socket = address.socket_addrs()[0];
    for (error, cause) in [
        (worker.listen_with_key(ANY_PORT, "").unwrap_err(), "empty"),
        (worker.connect_with_key(socket, "").wait().unwrap_err(), "empty"),
        (worker.connect_with_key(&address, "key").wait().unwrap_err(), "takes no"),
        (worker.listen(&address).unwrap_err(), "only be connected to"),
        (case.builder().bind(&address).build().unwrap_err(), "only be connected to"),
        (case.builder().bind("no port").build().unwrap_err(), "no port"),
    ] {
        mentions(fails_as(Err::<(), _>(error), ErrorKind::InvalidInput), &[cause]);
    }
    let rival = case.builder().bind(socket).build().unwrap();
    mentions(fails_as(rival.address(), ErrorKind::Io), &[&socket.to_string(), "in use"]);
}

/// C12.
fn serde_reads_bytes_and_sequences(case: &Case) {
    let (worker, address) = reachable(case);
    let key = worker.expose(vec![0; 8], Access::Read).unwrap().key();
    let whole = |bytes: &[u8]| [Token::Bytes(bytes.to_vec().leak())];
    let numbers = |bytes: &[u8]| {
        let numbers = bytes.iter().map(|byte| Token::U64((*byte).into()));
        [Token::Seq { len: None }].into_iter().chain(numbers).chain([Token::SeqEnd]).collect()
    };
    macro_rules! check {
        ($value:expr, $bytes:expr) => {
            let sequence: Vec<_> = numbers(&$bytes);
            assert_tokens(&$value, &whole(&$bytes));
            assert_de_tokens(&$value, &sequence);
        };
    }
    check!(key, key.to_bytes());
    check!(address, address.to_bytes());
    check!(worker.id(), address.to_bytes()[5..21]);
    for text in ["127.0.0.1:7", "localhost:7", address.to_string().leak()] {
        assert_tokens(&Address::from(text), &[Token::Str(text)]);
    }

    let cause = "reading a key failed: these 3 bytes are not a key";
    assert_de_tokens_error::<Key>(&whole(b"bad"), cause);
    assert_de_tokens_error::<WorkerId>(&whole(b"bad"), "these 3 bytes are not a worker id");
    assert_de_tokens_error::<Address>(
        &[Token::Str("ucp://00")],
        "these 1 bytes are not a worker address",
    );
    assert_de_tokens_error::<WorkerAddress>(
        &numbers(&[0; 4097])[..4098],
        "invalid length 4097, expected the bytes of a worker address",
    );
    // Leaking is how the tokens get their lifetime.
    crate::harness::child::exit_unchecked();
}

fn reachable(case: &Case) -> (Worker, WorkerAddress) {
    let worker = case.builder().bind(ANY_PORT).build().unwrap();
    let address = worker.address().unwrap();
    (worker, address)
}
