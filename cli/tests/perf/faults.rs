//! Peers that die or misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use ucp::LocalWorker;

use crate::TRANSPORTS;
use crate::process::{ENDLESS, PATIENCE, Process, perf, perf_over, server};

/// Between them, these wait in every way there is.
const RUNS: [&str; 9] = [
    "ucp_am_lat",
    "tag_lat",
    "tag_bw -M multi -E sleep -T 2",
    "stream_bw -s 64k -E sleep",
    "ucp_put_lat",
    "ucp_put_bw",
    "ucp_put_bw -s 1M -M multi",
    "ucp_get",
    "get_abort -s 32M",
];

/// `kill` takes a server and its client in mid-run, and returns the one that it leaves alive.
fn survivor_fails(kill: fn(Process, Process) -> Process) {
    for transport in TRANSPORTS {
        // Each run takes a second to show that it is under way, so they share that second.
        thread::scope(|scope| {
            for run in RUNS {
                scope.spawn(move || {
                    let (server, address) = server("");
                    let words = format!("127.0.0.1 -p {} {ENDLESS} -t {run}", address.port());
                    let client = Process::spawn(&mut perf_over(transport, &words));
                    client.await_interval();
                    kill(server, client).wait().expect_failure(1, "the peer died");
                });
            }
        });
    }
}

#[test]
fn the_client_fails_when_the_server_is_killed() {
    survivor_fails(|mut server, client| {
        server.kill();
        client
    });
}

#[test]
fn the_server_fails_when_the_client_is_killed() {
    survivor_fails(|server, mut client| {
        client.kill();
        server
    });
}

#[test]
fn a_local_server_ends_with_a_killed_client_even_if_it_is_stopped() {
    let mut client = Process::spawn(&mut perf(&format!("--local -t tag_bw -E sleep {ENDLESS}")));
    client.await_interval();
    let server = pidfd_open(child_of(client.id()), PidfdFlags::empty()).unwrap();
    pidfd_send_signal(&server, Signal::STOP).unwrap();
    client.kill();

    let patience = Timespec::try_from(PATIENCE).unwrap();
    let ended = poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&patience));
    let _ = pidfd_send_signal(&server, Signal::KILL);
    assert_eq!(ended, Ok(1));
}

#[test]
fn the_server_refuses_settings_that_are_not_valid() {
    for (field, value, reason) in [
        ("outstanding", json!(0), "must number from 1"),
        ("size", json!(u64::MAX), "must be at most"),
        ("test", json!("am_lat"), "unknown variant"),
    ] {
        let mut settings = settings();
        settings[field] = value;
        let (server, address) = server("");
        let (_socket, verdict) = propose(address, &settings);
        assert!(verdict["Err"].as_str().unwrap().contains(reason), "{verdict}");
        server.wait().expect_failure(1, reason);
    }
}

#[test]
fn the_server_fails_when_the_client_leaves_during_the_handshake() {
    let (before, address) = server("");
    drop(TcpStream::connect(address).unwrap());
    before.wait().expect_failure(1, "the peer died");

    let (after, address) = server("");
    drop(propose(address, &settings()));
    after.wait().expect_failure(1, "the peer died");
}

#[test]
fn a_wrong_payload_fails_verification() {
    let (server, address) = server("");
    let _handshake = propose(address, &settings());
    let endpoint = LocalWorker::new().unwrap().connect(address).wait().unwrap();
    let (control_tag, data_tag) = (0, 1);
    endpoint.tag_send(control_tag, 1_u64.to_le_bytes().to_vec()).detach();
    endpoint.tag_send(data_tag, b"12345678").detach();
    assert_eq!(endpoint.closed().timeout(PATIENCE).wait().kind(), ucp::ErrorKind::PeerLost);
    server.wait().expect_failure(1, "verification failed in iteration 0");
}

fn settings() -> Value {
    json!({
        "test": "tag_bw", "size": 8, "header": 0, "blocks": 1, "pool": 0, "outstanding": 1,
        "threads": 1, "threading": "single", "waiting": "sleep", "content": "verified",
    })
}

/// Plays a client's part in the handshake, and returns the server's answer.
fn propose(server: SocketAddr, settings: &Value) -> (TcpStream, Value) {
    let mut socket = TcpStream::connect(server).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    writeln!(socket, "{settings}").unwrap();
    let verdict = BufReader::new(&socket).lines().next().unwrap().unwrap();
    (socket, serde_json::from_str(&verdict).unwrap())
}

fn child_of(parent: u32) -> Pid {
    let line = format!("\nPPid:\t{parent}\n");
    let child = fs::read_dir("/proc").unwrap().flatten().find(|process| {
        fs::read_to_string(process.path().join("status")).is_ok_and(|it| it.contains(&line))
    });
    Pid::from_raw(child.unwrap().file_name().to_str().unwrap().parse().unwrap()).unwrap()
}
