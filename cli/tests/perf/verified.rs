//! Every test delivers every byte, in every mode.

use crate::TRANSPORTS;
use crate::process::{perf_over, run};

/// Runs `-t test` with each size, and with more iterations than it keeps in flight.
fn in_every_mode(test: &str, sizes: &[(&str, u32)]) {
    for transport in TRANSPORTS {
        for mode in ["single -E poll", "single -E sleep", "multi -E poll", "multi -E sleep"] {
            for (size, count) in sizes {
                completes(transport, &format!("-t {test} -s {size} -M {mode} --verify"), *count);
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

/// Without --verify the sources differ, and so do the put tests' ways of telling arrival.
#[test]
fn unverified_runs_complete() {
    for transport in TRANSPORTS {
        for test in ["tag_lat", "tag_bw", "stream_lat", "stream_bw", "ucp_put_lat", "ucp_put_bw"] {
            for words in ["-s 0", "-s 1200001", "-s 9 --fresh"] {
                completes(transport, &format!("-t {test} {words}"), 10);
            }
        }
    }
}
