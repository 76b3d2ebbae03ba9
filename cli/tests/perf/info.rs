//! `ucp info`, on a machine with or without RDMA.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::process::{Ended, perf, run, server_with, ucp};

pub fn info(settings: &[(&str, &str)]) -> Ended {
    let mut command = ucp("info");
    command.envs(settings.iter().copied());
    run(command)
}

/// The number and the text of the row with this label.
#[track_caller]
pub fn row<'a>(lines: &'a [String], label: &str) -> (usize, &'a str) {
    let text = |line: &'a String| line.trim().strip_prefix(label)?.strip_prefix("  ");
    let found = lines.iter().enumerate().find_map(|(at, line)| Some((at, text(line)?.trim())));
    found.unwrap_or_else(|| panic!("no {label} in {lines:#?}"))
}

#[test]
fn each_transport_and_driver_has_a_verdict() {
    let lines = info(&[]).expect_success();
    for transport in crate::TRANSPORTS {
        assert!(row(&lines, transport).1.starts_with("usable, eager up to "), "{lines:#?}");
    }
    assert_eq!(row(&lines, "epoll").1, "usable, chosen");
    assert!(row(&lines, "io_uring").1.contains("usable"), "{lines:#?}");
    let has_remedy = lines.iter().any(|line| line.contains("remedy: "));
    assert!(row(&lines, "verbs").1.starts_with("usable") || has_remedy, "{lines:#?}");
}

#[test]
fn the_settings_are_shown_and_followed() {
    let lines = info(&[("UCP_TRANSPORTS", "tcp,shm"), ("UCP_RAIL", "1")]).expect_success();
    assert!(row(&lines, "tcp").0 < row(&lines, "shm").0, "{lines:#?}");
    assert_eq!(row(&lines, "verbs").1, "not used: UCP_TRANSPORTS leaves it out");
    assert_eq!(row(&lines, "UCP_TRANSPORTS").1, "tcp,shm (environment)");
    assert_eq!(row(&lines, "UCP_RAILS").1, "2 (default)");
    assert_eq!(row(&lines, "spin").1, "50µs (default)");
    assert_eq!(lines[0], concat!("ucp-rs ", env!("CARGO_PKG_VERSION")));
    assert!(row(&lines, "UCP_RAIL").1.contains("no such setting"), "{lines:#?}");
}

#[test]
fn a_bad_setting_is_named_after_the_devices_are_listed() {
    for name in ["UCP_TRANSPORTS", "UCP_TCP_DRIVER", "UCP_RAILS", "UCP_SERVICE_LEVEL"] {
        let ended = info(&[(name, "99")]);
        ended.expect_failure(1, &format!("in {name}: \"99\" is not"));
        assert!(ended.stdout.iter().any(|line| line == "RDMA devices"), "{ended:#?}");
    }
}

fn json_of(ended: &Ended) -> Value {
    serde_json::from_str(&ended.stdout.concat()).unwrap()
}

#[test]
fn json_has_the_same_facts_also_after_a_failure() {
    let mut command = ucp("info --json");
    command.envs([("UCP_TRANSPORTS", " TCP "), ("UCP_RAIL", "1")]);
    let report = json_of(&run(command));
    let setting = json!({"name": "transports", "variable": "UCP_TRANSPORTS", "value": "TCP", "origin": "environment"});
    assert_eq!(report["settings"][0], setting);
    assert_eq!(report["unknown_variables"], json!(["UCP_RAIL"]));
    assert_eq!(
        report["transports"][0],
        json!({"name": "tcp", "state": "usable", "max_eager": 65536, "rails": []})
    );
    assert_eq!(
        (&report["transports"][1]["state"], &report["error"]),
        (&json!("unused"), &Value::Null)
    );

    let mut command = ucp("info --json");
    command.env("UCP_TRANSPORTS", "pigeon");
    assert!(json_of(&run(command))["error"].as_str().unwrap().contains("pigeon"));
}

#[test]
fn a_low_limit_is_a_problem_with_a_remedy() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 200 && exec \"$0\" info", env!("CARGO_BIN_EXE_ucp")]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let text = run(command).expect_success().concat();
    assert!(
        text.contains("may open 200 descriptors") && text.contains("raise `ulimit -n`"),
        "{text}"
    );
}

#[test]
fn a_server_says_what_reaches_it_and_still_serves_its_run() {
    let (server, address) = server_with("", &[("UCP_TRANSPORTS", "tcp")]);
    let target = format!("127.0.0.1 -p {}", address.port());
    let lines = run(ucp(&format!("info {target}"))).expect_success();
    assert_eq!(row(&lines, "chosen").1, "tcp");
    assert!(row(&lines, "not shm").1.starts_with("the peer does not"), "{lines:#?}");
    assert_eq!(json_of(&run(ucp(&format!("info --json {target}"))))["server"]["transport"], "tcp");
    run(perf(&format!("{target} -t tag_lat -n 10"))).expect_success();
    server.wait().expect_success();
    run(ucp(&format!("info {target}"))).expect_failure(1, "cannot reach a server");
}

#[test]
fn a_server_with_no_common_transport_is_explained() {
    let (_server, address) = server_with("", &[("UCP_TRANSPORTS", "tcp")]);
    let mut command = ucp(&format!("info 127.0.0.1 -p {}", address.port()));
    command.env("UCP_TRANSPORTS", "shm");
    run(command).expect_failure(1, "shm: the peer does not");
}

#[test]
fn a_misspelt_variable_is_pointed_out_before_a_run() {
    let mut command = perf("--local -t tag_lat -n 10");
    command.env("UCP_TRANSPORT", "tcp");
    assert!(run(command).stderr.contains("\"UCP_TRANSPORT\" is no setting"));
}
