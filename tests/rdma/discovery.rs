//! Finding devices and paths, and the settings that narrow or mark them.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SocketType};
use ucp::{Builder, ErrorKind, Shared};

use crate::harness::case::{Case, MIB};
use crate::harness::child::{self, Child};
use crate::harness::devices::Side::{Far, Near};
use crate::harness::exercise::exercise;
use crate::harness::host::{Host, accept_parent, connect_child};
use crate::harness::{Test, fails_as, mentions, pattern};
use crate::lab::link::End;
use crate::lab::{on_devices, on_links, pair};

pub fn tests() -> Vec<Test> {
    let mut tests = on_devices([
        case!(no_setting_is_needed),
        case!(the_environment_narrows_the_devices),
        case!(a_bad_setting_is_an_error_that_says_what_is_valid),
    ]);
    tests.extend(on_links([
        case!(a_port_that_is_down_is_reported_and_not_tried),
        case!(a_dead_first_path_gives_way_to_the_other_link),
        case!(tcp_takes_over_when_every_path_is_dead),
        case!(every_packet_carries_the_traffic_class),
    ]));
    tests
}

/// C2.
fn no_setting_is_needed(case: &Case) {
    let worker = ucp::Worker::new().unwrap();
    assert_eq!(worker.transports(), ["shm", "verbs", "tcp"]);
    let (child, endpoint) = connect_child(case, &worker, |case| {
        // As on another host.
        let worker = Builder::new().transports(["tcp", "verbs"]).build().unwrap();
        let endpoint = accept_parent(&worker);
        exercise(case, &worker, &endpoint);
        endpoint.closed().wait();
    });
    assert_eq!(endpoint.transport(), Some("verbs"));
    exercise(case, &worker, &endpoint);
    endpoint.close().wait().unwrap();
    child.finish();
}

/// C2.
fn the_environment_narrows_the_devices(case: &Case) {
    let (host, devices) = (Host::start(case, 0), Near.devices());
    let (first, last) = (&devices[0], devices.last().unwrap());
    for (value, rails, expected) in [
        (format!(" {} ", last.to_uppercase()), "", last),
        (format!(",{first} : 1,,{first}:1"), " 4 ", first),
        (devices.join(" , "), "1", first),
    ] {
        let report = report_with(case, &host, &[("UCP_DEVICES", &value), ("UCP_RAILS", rails)]);
        assert_eq!(report, format!("[\"{expected}:1\"]"), "{value:?}");
    }
}

/// N16.
fn a_bad_setting_is_an_error_that_says_what_is_valid(case: &Case) {
    let (host, device) = (Host::start(case, 0), Near.devices().remove(0));
    for (name, value, valid) in [
        ("UCP_DEVICES", "pigeon\x1b[2J", &device[..]),
        ("UCP_RAILS", "two", "1 to 4"),
        ("UCP_TRAFFIC_CLASS", "256", "0 to 255"),
        ("UCP_SERVICE_LEVEL", "-1", "0 to 15"),
    ] {
        let report = report_with(case, &host, &[(name, value)]);
        mentions(&report, &["InvalidInput", name, valid]);
        assert!(!report.contains(char::is_control), "{report:?}");
    }
    let port = |port| Builder::new().devices([format!("{device}:{port}")]);
    for (builder, valid) in [
        (port("0"), &device[..]),
        (port(""), &device),
        (port("1:1"), &device),
        (port("256"), &device),
        (Builder::new().rails(0), "1 to 4"),
        (Builder::new().rails(5), "1 to 4"),
        (Builder::new().service_level(16), "0 to 15"),
    ] {
        mentions(fails_as(builder.build(), ErrorKind::InvalidInput), &["builder", valid]);
    }
    // No device is opened before a connect, so only that finds a port missing.
    let worker = port("99").transports(["verbs"]).build().unwrap();
    mentions(worker.connect(host.address).wait().unwrap_err(), &[&format!("{device}:99")]);
}

/// C2.
fn a_port_that_is_down_is_reported_and_not_tried(case: &Case) {
    let (host, end) = (Host::start(case, 0), End(0, Near));
    let _outage = end.take_down();
    let mut devices = ucp::verbs::survey().unwrap().devices.into_iter();
    let (_, ports) = devices.find(|it| it.name == end.device()).unwrap().details.unwrap();
    mentions(ports[0].addresses.as_ref().unwrap_err(), &["not active", "interface"]);
    let endpoint = host.connect(&case.worker::<Shared>());
    assert_eq!(endpoint.rails(), [format!("{}:1", End(1, Near).device())]);
    assert!(endpoint.passed_over().iter().all(|it| it.transport != "verbs"));
}

/// C2. The dead link may become the second rail, which must not hold a transfer up.
fn a_dead_first_path_gives_way_to_the_other_link(case: &Case) {
    let (worker, host) = (case.worker::<Shared>(), Host::start(case, MIB));
    let hole = End(0, Near).impair("loss 100%");
    let endpoint = host.connect(&worker);
    assert!(hole.has_lost_packets());
    assert_eq!(endpoint.rails()[0], format!("{}:1", End(1, Near).device()));
    pattern::check(&endpoint.get(&host.key, 0, vec![0; MIB]).wait().unwrap(), Host::SEED, 0);
}

/// N32, C2.
fn tcp_takes_over_when_every_path_is_dead(case: &Case) {
    let _holes = [0, 1].map(|link| End(link, Near).impair("loss 100%"));
    let parties = pair::connect_with(case, |builder| {
        builder.transports(["verbs", "tcp"]).peer_timeout(Duration::from_secs(2))
    });
    for party in &parties {
        assert_eq!(party.endpoint.transport(), Some("tcp"));
        let reasons = format!("{:?}", party.endpoint.passed_over());
        for link in [0, 1] {
            // Either side may be the one that finds it dead.
            let names = |side| reasons.contains(&format!("from {}", End(link, side).device()));
            assert!(names(Near) || names(Far), "{reasons}");
        }
        party.endpoint.tag_send(1, "hello").detach();
    }
    parties.iter().for_each(|party| drop(party.endpoint.tag_recv(1).wait().unwrap()));
}

/// Section 6.
fn every_packet_carries_the_traffic_class(case: &Case) {
    const CLASS: u8 = 26 << 2;
    let taps = [0, 1].map(|link| tap(End(link, Far)));
    let worker = case.builder().traffic_class(CLASS).service_level(3).build().unwrap();
    let host = Host::start(case, MIB);
    pair::open_rails(Near, &host.connect(&worker), &host.key);
    for tap in taps {
        let (mut packet, mut seen) = ([0; 24], 0);
        while net::recv(&tap, &mut packet, RecvFlags::DONTWAIT).is_ok() {
            // An IPv4 header, and the ports of a UDP one.
            assert_eq!((packet[9], &packet[22..]), (17, &4791_u16.to_be_bytes()[..]));
            assert_eq!(packet[1] & !3, CLASS);
            seen += 1;
        }
        assert!(seen > 0);
    }
}

/// A socket that is given the IPv4 packets which arrive at `end`.
fn tap(end: End) -> OwnedFd {
    let socket = net::socket(AddressFamily::PACKET, SocketType::DGRAM, None).unwrap();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_IP as u16).to_be(),
        sll_ifindex: net::netdevice::name_to_index(&socket, &end.interface()).unwrap() as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as u32;
    // SAFETY: the address is as long as it is said to be.
    assert_eq!(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) }, 0);
    socket
}

/// The rails to `host`, or the error, of a default worker in a process that has these variables.
fn report_with(case: &Case, host: &Host, variables: &[(&str, &str)]) -> String {
    let mut command = Child::command(case, |_| {
        let address: SocketAddr = child::hear();
        match ucp::Worker::new().and_then(|worker| worker.connect(address).wait()) {
            Ok(endpoint) => child::tell(format_args!("{:?}", endpoint.rails())),
            Err(error) => child::tell(format_args!("{error:?}")),
        }
    });
    command.envs(variables.iter().copied());
    let child = Child::start(command);
    child.tell(host.address);
    child.hear()
}
