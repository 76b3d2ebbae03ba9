//! The environment, the builder, and the choice of a transport.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use ucp::{Builder, Endpoint, ErrorKind, TcpDriver};

use crate::harness::case::{ANY_PORT, Case};
use crate::harness::child::{self, Child};
use crate::harness::{Test, fails_as, mentions, passed_over};
use crate::victim;

pub fn tests() -> Vec<Test> {
    vec![
        case!(the_environment_limits_and_orders_the_transports).once(),
        case!(an_unknown_name_is_an_error_that_lists_the_valid_ones).once(),
        case!(the_environment_chooses_the_tcp_driver).only(|it| !it.uses_epoll()),
        case!(the_builder_overrides_the_environment).once(),
        case!(the_connecting_sides_order_decides_and_both_sides_say_why).once(),
        case!(no_common_transport_is_incompatible).once(),
        case!(settings_that_cannot_work_are_refused).once(),
    ]
}

const TRANSPORTS: &str = "UCP_TRANSPORTS";
const DRIVER: &str = "UCP_TCP_DRIVER";

/// C2.
fn the_environment_limits_and_orders_the_transports(case: &Case) {
    let first = "an earlier choice worked";
    for (value, expected) in [
        ("", ["uses shm", first]),
        (" \t", ["uses shm", first]),
        ("shm,tcp", ["uses shm", first]),
        ("tcp,shm", ["uses tcp", first]),
        (" TCP , Shm ", ["uses tcp", first]),
        (",tcp,,tcp,", ["uses tcp", "shm: UCP_TRANSPORTS leaves it out"]),
        ("shm", ["uses shm", "tcp: UCP_TRANSPORTS leaves it out"]),
    ] {
        mentions(report_with(case, TRANSPORTS, value.as_bytes()), &expected);
    }
}

/// C2.
fn an_unknown_name_is_an_error_that_lists_the_valid_ones(case: &Case) {
    for value in [&b"pigeon"[..], b"shm,pigeon", b"shm tcp", b",", b"\xff\x1b[2J"] {
        for (name, valid) in [(TRANSPORTS, "shm, fabric, verbs, tcp"), (DRIVER, "epoll, io_uring")]
        {
            let report = report_with(case, name, value);
            mentions(&report, &["InvalidInput", name, valid]);
            assert!(!report.contains(char::is_control), "{report:?}");
        }
    }
    let error = fails_as(Builder::new().transports(["pigeon"]).build(), ErrorKind::InvalidInput);
    mentions(error, &["pigeon", "shm, fabric, verbs, tcp"]);
}

/// Section 6.
fn the_environment_chooses_the_tcp_driver(case: &Case) {
    for (value, driver) in
        [("", "epoll"), ("Epoll", "epoll"), ("io_uring", "io_uring"), (" IO_URING ", "io_uring")]
    {
        mentions(report_with(case, DRIVER, value.as_bytes()), &[&format!("polls with {driver}")]);
    }
}

/// C2.
fn the_builder_overrides_the_environment(case: &Case) {
    for (transports, driver) in [("shm", "io_uring"), ("pigeon", "pigeon")] {
        let mut command = Child::command(case, |_| {
            report(Builder::new().transports(["tcp"]).tcp_driver(TcpDriver::Epoll));
        });
        command.env(TRANSPORTS, transports).env(DRIVER, driver);
        let expected = ["uses tcp", "the builder leaves it out", "polls with epoll"];
        mentions(Child::start(command).hear::<String>(), &expected);
    }
}

/// C2.
fn the_connecting_sides_order_decides_and_both_sides_say_why(_: &Case) {
    let (first, absent, left_out) = ("an earlier choice", "the peer does not", "leaves it out");
    for (client, server, chosen, reasons) in [
        ("tcp,shm", "shm,tcp", "tcp", [first, first]),
        ("shm,tcp", "tcp,shm", "shm", [first, first]),
        ("shm,tcp", "tcp", "tcp", [absent, left_out]),
        ("shm", "tcp,shm", "shm", [left_out, absent]),
    ] {
        for (endpoint, reason) in connect(client, server).unwrap().iter().zip(reasons) {
            assert_eq!(endpoint.transport(), Some(chosen));
            let [passed_over] = &passed_over(endpoint)[..] else { panic!("not one other") };
            assert_ne!(passed_over.transport, chosen);
            mentions(passed_over, &[reason]);
        }
    }
}

/// C3.
fn no_common_transport_is_incompatible(_: &Case) {
    for (client, server) in [("shm", "tcp"), ("tcp", "shm")] {
        let error = fails_as(connect(client, server), ErrorKind::Incompatible);
        let reasons = [format!("{client}: the peer does not"), format!("{server}: the builder")];
        mentions(error, &["connect", &reasons[0], &reasons[1]]);
    }
}

/// Section 6.
fn settings_that_cannot_work_are_refused(_: &Case) {
    for (builder, subject) in [
        (Builder::new().transports([""; 0]), "shm, fabric, verbs, tcp"),
        (Builder::new().max_message((64 << 10) - 1), "max_message"),
        (Builder::new().tcp_driver(TcpDriver::IoUring).thread(false), "io_uring"),
    ] {
        mentions(fails_as(builder.build(), ErrorKind::InvalidInput), &[subject]);
    }
}

fn connect(client: &str, server: &str) -> ucp::Result<[Endpoint; 2]> {
    let worker = |names: &str| Builder::new().transports(names.split(',')).build().unwrap();
    let listener = worker(server).listen(ANY_PORT).unwrap();
    let connect = worker(client).connect(listener.local_addr());
    let accept = listener.accept();
    let abort = accept.abort_handle();
    let accepting = std::thread::spawn(|| accept.wait());
    let near = connect.wait();
    abort.abort();
    let far = accepting.join().unwrap();
    Ok([near?, far?])
}

/// What a default worker does in a process that has this variable.
fn report_with(case: &Case, name: &str, value: &[u8]) -> String {
    let mut command = Child::command(case, |_| report(Builder::new()));
    command.env(name, OsStr::from_bytes(value));
    Child::start(command).hear()
}

fn report(builder: Builder) {
    let worker = match builder.build() {
        Ok(worker) => worker,
        Err(error) => return child::tell(format_args!("{error:?}")),
    };
    let [endpoint, _far] = victim::connect(&worker, &worker.listen(ANY_PORT).unwrap());
    let has_ring = fs::read_to_string("/proc/self/maps").unwrap().contains("[io_uring]");
    child::tell(format_args!(
        "it uses {}, not {}, and polls with {}",
        endpoint.transport().unwrap(),
        passed_over(&endpoint)[0],
        if has_ring { "io_uring" } else { "epoll" },
    ));
}
