//! Over verbs and libfabric. An emulated machine is slow to start a process, so there are few runs.

use std::env;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::info::{info, row};
use crate::process::{Ended, perf_over, run, server_with};

/// The basic tests, each with more iterations than it keeps in flight.
const RUNS: [(&str, u32); 8] = [
    ("tag_lat -s 1001", 21),
    ("tag_bw -s 300001", 11),
    ("stream_lat -s 1001", 21),
    ("stream_bw -s 300001", 11),
    ("ucp_put_lat -s 1001", 21),
    ("ucp_put_bw -s 300001", 11),
    ("ucp_get -s 300001", 11),
    ("get_abort -s 16M", 1),
];

/// The other tests, which run only between two devices.
const MORE_RUNS: [(&str, u32); 10] = [
    ("tag_sync_lat -s 1001", 9),
    ("tag_sync_bw -s 100001", 9),
    ("ucp_am_lat -s 1001 -H 13", 9),
    ("ucp_am_bw -s 100001 -H 8K", 9),
    ("ucp_add -s 4 -T 2", 9),
    ("ucp_fadd -s 8", 9),
    ("ucp_swap -s 4", 9),
    ("ucp_cswap -s 8", 9),
    ("batch_get -s 1001 --blocks 70 --pool 1M", 9),
    ("batch_put -s 1001 --blocks 70 --pool 1M", 3),
];

#[test]
#[ignore = "needs RDMA, as tools/test-rdma provides"]
fn the_basic_tests_are_verified_locally() {
    verify(&RUNS, "", |words| run(perf_over("verbs", &format!("--local {words}"))));
}

#[test]
#[ignore = "needs RDMA, as tools/test-rdma provides"]
fn every_test_is_verified_between_two_devices() {
    verify(&[&RUNS[..], &MORE_RUNS].concat(), "-E sleep", between_devices);
}

#[test]
#[ignore = "needs libfabric, as tools/test-fabric provides"]
fn every_test_is_verified_over_fabric() {
    verify(&[&RUNS[..], &MORE_RUNS].concat(), "", |words| {
        run(perf_over("fabric", &format!("--local {words}")))
    });
}

#[test]
#[ignore = "needs libfabric, as tools/test-fabric provides"]
fn info_lists_the_providers_of_fabric() {
    let lines = info(&[("UCP_TRANSPORTS", "fabric")]).expect_success();
    assert!(row(&lines, "fabric").1.starts_with("usable"), "{lines:#?}");
    let provider = env::var("FI_PROVIDER").expect("tools/test-fabric names one");
    let lines = &lines[row(&lines, "version").0..];
    assert!(row(lines, &provider).1.starts_with("on "), "{lines:#?}");
    assert!(row(lines, "udp").1.contains("FI_PROVIDER leaves it out"), "{lines:#?}");
}

#[test]
#[ignore = "needs RDMA, as tools/test-rdma provides"]
fn large_transfers_are_counted_and_neither_copy_nor_register() {
    let _alone = alone();
    let (near, far) = pair();
    for test in ["tag_bw", "ucp_put_bw", "ucp_get"] {
        let ended = between_devices(&format!("-t {test} -s 256k -n 20 -f -v --counters"));
        let table: Vec<Vec<_>> = ended.stderr.lines().map(|it| it.split(',').collect()).collect();
        let [headings, client, server] = &table[..] else { panic!("{ended:#?}") };
        let both = |heading| {
            let column = headings.iter().position(|it| *it == heading).unwrap();
            client[column].parse::<f64>().unwrap() + server[column].parse::<f64>().unwrap()
        };
        assert!(both("work_requests") >= 1.0 && both("completions") > 0.0, "{ended:#?}");
        assert!(both("doorbells") <= both("work_requests"), "{ended:#?}");
        assert!(both("registrations") == 0.0 && both("copies") < 0.01, "{ended:#?}");
        assert!(client[6].starts_with(&near) && server[6].starts_with(&far), "{ended:#?}");
        assert_eq!(ended.expect_success().len(), 2);
    }
}

#[test]
#[ignore = "needs RDMA, as tools/test-rdma provides"]
fn info_says_which_devices_the_settings_leave_out() {
    let _alone = alone();
    let (near, far) = pair();
    let lines = info(&[("UCP_DEVICES", &near)]).expect_success();
    let verbs = row(&lines, "verbs").1;
    assert!(verbs.starts_with("usable") && verbs.contains(&near), "{lines:#?}");
    let left_out = |device| lines[row(&lines, device).0 + 1].contains("leaves it out");
    assert!(!left_out(&near) && left_out(&far), "{lines:#?}");

    info(&[("UCP_DEVICES", "pigeon")]).expect_failure(1, "in UCP_DEVICES: \"pigeon\" is not");
}

fn verify(runs: &[(&str, u32)], mode: &str, run: impl Fn(&str) -> Ended) {
    let _alone = alone();
    for (test, count) in runs {
        let lines = run(&format!("-t {test} -n {count} -O 4 {mode} --verify -f -v"));
        let lines = lines.expect_success();
        assert!(lines[1].starts_with(&format!("{count},")), "{test}: {lines:?}");
    }
}

/// Returns what the client did.
fn between_devices(words: &str) -> Ended {
    let (near, far) = pair();
    let (server, address) = server_with("", &[("UCP_DEVICES", &far)]);
    let mut client = perf_over("verbs", &format!("127.0.0.1 -p {} {words}", address.port()));
    client.env("UCP_DEVICES", near);
    let client = run(client);
    assert_eq!(client.status, Some(0), "{client:#?}");
    server.wait().expect_success();
    client
}

fn pair() -> (String, String) {
    let pairs = env::var("RDMA_PAIRS").expect("tools/soft-roce sets RDMA_PAIRS");
    let (near, far) = pairs.split(',').next().and_then(|pair| pair.split_once(':')).unwrap();
    (near.into(), far.into())
}

/// Runs that spin side by side starve each other, and soft-RoCE too.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}
