//! Every test delivers every byte, in every mode.

use std::iter::zip;

use crate::TRANSPORTS;
use crate::process::{perf_over, run};

const MODES: [&str; 4] = ["single -E poll", "single -E sleep", "multi -E poll", "multi -E sleep"];

/// Runs `-t test` with each size, and with more iterations than it keeps in flight.
fn in_every_mode(test: &str, sizes: &[(&str, u32)]) {
    for transport in TRANSPORTS {
        for mode in MODES {
            for (size, count) in sizes {
                completes(transport, &format!("-t {test} -s {size} -M {mode} --verify"), *count);
            }
        }
    }
}

/// Gives each mode one of the `variants`, and another one in the next test.
fn in_turn(tests: &[&str], variants: [&str; MODES.len()]) {
    for transport in TRANSPORTS {
        for (turn, test) in tests.iter().enumerate() {
            for (mode, variant) in zip(MODES, variants.iter().cycle().skip(turn)) {
                completes(transport, &format!("-t {test} {variant} -M {mode} --verify"), 11);
            }
        }
    }
}

fn completes(transport: &str, words: &str, count: u32) {
    let command = perf_over(transport, &format!("--local -f -v -O 4 -n {count} {words}"));
    let output = run(command).expect_success();
    assert!(output[1].starts_with(&format!("{count},")), "{transport} {words}: {output:?}");
}

macro_rules! verified {
    ($($test:ident),*) => {$(
        #[test]
        fn $test() {
            in_every_mode(stringify!($test), &[("0", 10), ("1001", 21), ("1200001", 5)]);
        }
    )*};
}

verified!(tag_lat, tag_bw, stream_lat, stream_bw, ucp_put_lat, ucp_put_bw, ucp_get);

#[test]
fn get_abort() {
    in_every_mode("get_abort", &[("33554433", 2)]);
}

#[test]
fn synchronous_messages() {
    in_turn(&["tag_sync_lat", "tag_sync_bw"], ["-s 0", "-s 1001", "-s 300001", "-s 9 -T 3"]);
}

#[test]
fn active_messages() {
    let variants = ["-s 0", "-s 1001 -H 13", "-s 300001 -H 8K", "-s 0 -H 9 -T 3"];
    in_turn(&["ucp_am_lat", "ucp_am_bw"], variants);
}

#[test]
fn atomics() {
    let variants = ["-s 4", "-s 8", "-s 4 -O 1", "-s 8 -T 3"];
    in_turn(&["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"], variants);
}

#[test]
fn batches() {
    let variants = [
        "-s 1 --blocks 1 --pool 1",
        "-s 33 --blocks 5000 --pool 1M",
        "-s 100001 --blocks 13 --pool 4M",
        "--blocks 9 --pool 64K -T 3",
    ];
    in_turn(&["batch_get", "batch_put"], variants);
}

/// Without --verify the sources differ, and so do the put tests' ways of telling arrival.
#[test]
fn unverified_runs_complete() {
    for transport in TRANSPORTS {
        for test in ["tag_lat", "tag_bw", "stream_lat", "stream_bw", "ucp_put_lat", "ucp_put_bw"] {
            for words in ["-s 0", "-s 1200001", "-s 9 --fresh"] {
                completes(transport, &format!("-t {test} {words}"), 10);
            }
        }
        for words in ["ucp_am_bw -H 9", "ucp_cswap", "batch_put --blocks 9 --pool 1M --fresh"] {
            completes(transport, &format!("-t {words}"), 10);
        }
    }
}
