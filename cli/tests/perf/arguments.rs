//! Mistakes on the command line and in the environment.

use std::net::TcpListener;

use crate::process::{perf, perf_over, run};

#[test]
fn a_word_that_does_not_parse_is_named() {
    for (words, message) in [
        ("--local -t am_lat", "possible values: tag_lat, tag_bw"),
        ("--local -t tag_bw -Z", "unexpected argument '-Z'"),
        ("--local -t tag_bw -fU", "-U is an option of ucx_perftest that ucp perf lacks"),
        ("--local -t tag_bw -x tcp", "choose the transport with UCP_TRANSPORTS"),
        ("--local -t tag_bw -s 16,48", "expected one size"),
        ("--local -t tag_bw -n 0", "at least 1"),
        ("--local -t tag_bw -M both", "possible values: single, multi"),
        ("--local -t tag_bw -E nap", "possible values: poll, sleep"),
        ("--local -t tag_bw -c 0,99999", "expected a CPU number"),
        ("--local -t tag_bw 127.0.0.1", "cannot be used with"),
        ("--bind 127.0.0.1 -p 65536", "expected a port"),
        ("127.0.0.1", "-t <TEST>"),
    ] {
        run(perf(words)).expect_failure(2, message);
    }
}

#[test]
fn a_run_that_makes_no_sense_is_refused() {
    for (words, message) in [
        ("--local -s 64", "-s needs a test"),
        ("--local -t tag_bw -s 2T", "must be at most"),
        ("--local -t tag_bw -O 9999999", "(-O) must number"),
        ("--local -t ucp_get --fresh", "does not apply to a get"),
        ("--local -t ucp_add --fresh", "does not apply to a get or an atomic"),
        ("--local -t ucp_fadd -s 3", "must be 4 or 8, not 3"),
        ("--local -T 2", "-T needs a test"),
        ("--local -t tag_bw -T 0", "(-T) must number"),
        ("--local -t tag_bw -H 8", "-H applies only to"),
        ("--local -t ucp_am_bw -H 8193", "(-H) must be at most 8192"),
        ("--local -t ucp_get --blocks 2", "apply only to batch_get"),
        ("--local -t batch_get -s 0", "must be at least 1"),
        ("--local -t batch_get --blocks 0", "(--blocks) must number"),
        ("--local -t batch_get --pool 2T", "(--pool) must be at most"),
        ("--local -t batch_put -s 1M", "give a larger --pool"),
        ("--local -t get_abort -s 0", "too small"),
        ("--local -t get_abort -s 8", "too small"),
    ] {
        run(perf(words)).expect_failure(1, message);
    }
}

#[test]
fn an_unknown_transport_is_an_error_on_either_side() {
    for words in ["--local", "--local -t tag_bw", "--bind 127.0.0.1 -p 0"] {
        run(perf_over("pigeon", words)).expect_failure(1, "the valid names are");
    }
}

#[test]
fn a_port_that_is_taken_is_an_error() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    run(perf(&format!("--bind 127.0.0.1 -p {port}"))).expect_failure(1, "cannot listen");
}
