//! Faulty peers in the handshakes of verbs and libfabric. Their descriptions are a real worker's, damaged.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use ucp::{Builder, Worker};

use crate::harness::case::{ANY_PORT, Case, Transport};
use crate::harness::devices::Side;
use crate::harness::{Test, eventually, mentions};
use crate::victim::{self, Victim};
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests = [case!(a_bad_offer_or_reply_is_declined), case!(a_bad_answer_is_declined)];
    let mut tests = Vec::from(tests.map(|test| test.only(|it| it.is_verbs() || it.is_fabric())));
    let addresses = case!(an_offer_lists_so_many_addresses).only(Transport::is_verbs);
    tests.push(addresses.alone_in_the_guest(|| change_addresses("delete", 0..40)));
    tests
}

/// C2, P8.4.
fn a_bad_offer_or_reply_is_declined(case: &Case) {
    let server = Victim::new(builder(&case.peer()));
    let (offer, worker) = (greet(case, &server).2, builder(case).build().unwrap());
    let [offers, replies] = if case.transport().is_verbs() {
        bad_verbs_offers(&offer)
    } else {
        bad_fabric_offers(&offer)
    };
    let offers = offers.into_iter().map(|(what, offer)| (what, offer, None));
    let replies = replies.into_iter().map(|(what, reply)| (what, offer.clone(), Some(reply)));
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    for (what, offer, reply) in offers.chain(replies) {
        eprintln!("{what}");
        let connect = worker.connect(listener.local_addr().unwrap());
        let mut first = make_offer(case, &listener, &offer);
        if let Some(reply) = reply {
            first.expect(ANSWER);
            first.send(&CONFIRM.carrying(&[], &reply));
        }
        assert_eq!(first.next().unwrap().number, DECLINE.number);
        first.send(&OFFER.carrying(&[], b"tcp\0"));
        let mut lane = Wire::accept(&listener);
        lane.send(&ACCEPT.with(&[]));
        let endpoint = connect.wait().unwrap();
        assert_eq!(endpoint.transport(), Some("tcp"));
        mentions(format!("{:?}", endpoint.passed_over()), &[case.transport().name]);
        endpoint.force_close();
    }
    assert_still_works(case, &worker);
}

/// C2, P8.4.
fn a_bad_answer_is_declined(case: &Case) {
    let server = Victim::new(builder(case));
    let (client, listener) = (builder(&case.peer()).build().unwrap(), TcpListener::bind(ANY_PORT));
    let listener = listener.unwrap();
    let _connect = client.connect(listener.local_addr().unwrap());
    let answer = make_offer(case, &listener, &greet(case, &server).2).expect(ANSWER).payload;
    let answers = if case.transport().is_verbs() {
        bad_verbs_answers(&answer)
    } else {
        bad_fabric_answers(&answer)
    };
    for (what, answer) in answers {
        eprintln!("{what}");
        let (mut first, secret, _) = greet(case, &server);
        first.send(&ANSWER.carrying(&[], &answer));
        assert_eq!(first.next().unwrap().number, DECLINE.number);
        while first.expect(OFFER).payload != b"tcp\0" {
            first.send(&ANSWER.carrying(&[], &answer));
        }
        let mut lane = Wire::connect(server.address());
        lane.send(&JOIN.with(&secret));
        let endpoint = server.listener.accept().wait().unwrap();
        assert_eq!(endpoint.transport(), Some("tcp"));
        mentions(format!("{:?}", endpoint.passed_over()), &[case.transport().name]);
        endpoint.force_close();
    }
    server.assert_unharmed();
    assert_still_works(case, &server.worker);
}

/// N18.
fn an_offer_lists_so_many_addresses(case: &Case) {
    let device = &case.side.devices()[0];
    let listed = || {
        let server = Victim::new(builder(case).devices([device]));
        greet(case, &server).2.len() / LISTING
    };
    let usual = listed();
    change_addresses("add", 0..36 - usual);
    eventually("the port has its new addresses", || (listed() == 36).then_some(()));
    change_addresses("add", 36 - usual..40);
    assert_eq!(listed(), 36);
    change_addresses("delete", 0..40);
    eventually("the port has lost them", || (listed() == usual).then_some(()));
}

/// On the first near device.
fn change_addresses(how: &str, numbers: std::ops::Range<usize>) {
    let port = format!("/sys/class/infiniband/{}/ports/1", Side::Near.devices()[0]);
    let link = std::fs::read_to_string(port + "/gid_attrs/ndevs/0").unwrap();
    let lines: String =
        numbers.map(|it| format!("address {how} 198.18.0.{it}/32 dev {link}")).collect();
    let mut ip =
        Command::new("ip").args(["-force", "-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    ip.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    ip.wait().unwrap();
}

type Faults = Vec<(&'static str, Vec<u8>)>;

/// And bad replies.
fn bad_verbs_offers(offer: &[u8]) -> [Faults; 2] {
    let offers = vec![
        ("nothing", vec![]),
        ("no address", offer[..1].to_vec()),
        ("half an address", offer[..offer.len() - 9].to_vec()),
        ("a byte too many", [offer, &[0]].concat()),
        ("an unknown kind of network", edit(offer, 2, &[3])),
        ("packets of no size", edit(offer, 3, &[0])),
        ("packets over the largest size", edit(offer, 3, &[6])),
        ("no reads", edit(offer, 4, &[0])),
        ("another partition", edit(&offer[..1 + LISTING], 24, &[0x34, 0x12])),
    ];
    let replies = vec![
        ("no reply", vec![]),
        ("half a reply", vec![1; END - 1]),
        ("no window", end(0)),
        ("an endless window", end(u32::MAX)),
    ];
    [offers, replies]
}

fn bad_verbs_answers(answer: &[u8]) -> Faults {
    let path = &answer[END..][..LISTING];
    vec![
        ("nothing", vec![]),
        ("half a queue pair", answer[..END - 1].to_vec()),
        ("no path", answer[..END].to_vec()),
        ("half a path", answer[..END + 9].to_vec()),
        ("five paths", [&answer[..END], &path.repeat(5)].concat()),
        ("an address that was not offered", edit(answer, END, &[255])),
        ("another kind of network", edit(answer, END + 1, &[(path[1] + 1) % 3])),
        ("packets over the largest size", edit(answer, END + 2, &[255])),
        ("no window", edit(answer, 8, &[0; 4])),
        ("an endless window", edit(answer, 8, &[255; 4])),
    ]
}

/// And bad replies.
fn bad_fabric_offers(offer: &[u8]) -> [Faults; 2] {
    let host = offer.iter().position(|byte| *byte == 0).unwrap();
    let offers = vec![
        ("nothing", vec![]),
        ("no provider", offer[..host].to_vec()),
        ("half a provider", offer[..host + 3].to_vec()),
        ("another provider", offer.to_ascii_uppercase()),
    ];
    let replies = vec![
        ("no reply", vec![]),
        ("no address", vec![1; 9]),
        ("an endless address", vec![1; 900]),
    ];
    [offers, replies]
}

fn bad_fabric_answers(answer: &[u8]) -> Faults {
    vec![
        ("nothing", vec![]),
        ("a way that was not offered", edit(answer, 0, &[255])),
        ("half a name", answer[..5].to_vec()),
        ("no address", answer[..10].to_vec()),
        ("half an address", answer[..15].to_vec()),
        ("an endless address", [answer, &[1; 800]].concat()),
        ("another kind of address", edit(answer, 10, &[0])),
    ]
}

fn builder(case: &Case) -> Builder {
    case.builder().transports([case.transport().name, "tcp"])
}

/// A first socket that has been offered the case's transport, its secret, and the offer.
fn greet(case: &Case, server: &Victim) -> (Wire, Vec<u64>, Vec<u8>) {
    let mut first = Wire::connect(server.address());
    first.send(&HELLO.carrying(&[MAGIC, VERSION, 7, 7], &named(case, b",tcp\0")));
    let secret = first.expect(WELCOME).words.split_off(4);
    let offer = first.expect(OFFER).payload.strip_prefix(&named(case, b"\0")[..]).unwrap().to_vec();
    (first, secret, offer)
}

fn make_offer(case: &Case, listener: &TcpListener, offer: &[u8]) -> Wire {
    let mut first = Wire::accept(listener);
    first.expect(HELLO);
    first.send(&WELCOME.carrying(&[MAGIC, VERSION, 7, 7, 8, 8], &named(case, b",tcp\0")));
    first.send(&OFFER.carrying(&[], &named(case, &[b"\0", offer].concat())));
    first
}

fn assert_still_works(case: &Case, worker: &Worker) {
    let [near, _far] = victim::connect(worker, &worker.listen(ANY_PORT).unwrap());
    assert_eq!(near.transport(), Some(case.transport().name));
}

/// The transport's name, and then `rest`.
fn named(case: &Case, rest: &[u8]) -> Vec<u8> {
    [case.transport().name.as_bytes(), rest].concat()
}

fn edit(bytes: &[u8], at: usize, new: &[u8]) -> Vec<u8> {
    [&bytes[..at], new, &bytes[at + new.len()..]].concat()
}

fn end(window: u32) -> Vec<u8> {
    [1000, 0, window].into_iter().flat_map(u32::to_le_bytes).collect()
}

/// The length of a queue pair's description: its number, first packet and window.
const END: usize = 12;
/// The length of a numbered address.
const LISTING: usize = 27;
