//! What is printed, and where.

use std::fs::File;
use std::io::Read;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};

use crate::TRANSPORTS;
use crate::process::{ENDLESS, Lines, Process, perf, perf_over, run, server};

const CSV_HEADER: &str =
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

#[test]
fn a_separate_client_prints_a_csv_header_and_one_row() {
    let (server, address) = server("-f -v");
    let words = format!("localhost -p {} -t tag_bw -s 64k -n 500 -M multi -f -v", address.port());
    let client = run(perf(&words));
    assert_eq!(client.stderr, "");
    assert_eq!(server.wait().expect_success(), [""; 0]);

    let [header, row] = &client.expect_success()[..] else { panic!("not two lines") };
    assert_eq!(header, CSV_HEADER);
    let cells: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
    let [iterations, median, _, latency, _, bandwidth, _, rate] = cells[..] else {
        panic!("not eight cells: {row}")
    };
    assert!(iterations == 500.0 && median > 0.0, "{row}");
    // Within what rounding the cells loses.
    assert!((1e6 / latency - rate).abs() < 1.0 + rate / 100.0, "{row}");
    assert!((bandwidth * 16.0 - rate).abs() < 1.0, "{row}");
}

#[test]
fn threads_print_one_row_and_a_batch_counts_as_one_message() {
    let words = "--local -t batch_get --blocks 256 --pool 2M -T 3 -n 5 -f -v";
    let [_, row] = &run(perf(words)).expect_success()[..] else { panic!("not two lines") };
    let cells: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
    let [5.0, _, _, latency, _, bandwidth, _, rate] = cells[..] else { panic!("{row}") };
    // The sum of three rates is at least thrice the rate of the mean time.
    assert!(rate + 1.0 > 2.99e6 / latency && (bandwidth - rate).abs() < 1.0, "{row}");
}

#[test]
fn the_table_has_a_heading_and_a_final_row() {
    let lines = run(perf("--local -t ucp_get -n 100")).expect_success();
    assert!(lines[1].contains("latency (usec)") && lines[3].contains("Stage"), "{lines:#?}");
    assert!(lines[..5].iter().all(|line| line.len() == lines[0].len()), "{lines:#?}");
    let row: Vec<_> = lines.last().unwrap().split_whitespace().collect();
    assert_eq!((&row[..2], row.len()), (&["Final:", "100"][..], 9));
}

#[test]
fn the_survey_covers_each_kind_of_operation_on_each_transport() {
    let lines = run(perf("--local")).expect_success();
    for transport in TRANSPORTS {
        for test in ["tag_lat", "tag_bw", "stream_bw", "ucp_put_bw", "ucp_get", "get_abort"] {
            let mut rows = lines.iter().map(|line| Vec::from_iter(line.split_whitespace()));
            let row = rows.find(|row| row[..2] == [transport, test]);
            let median = row.and_then(|row| row[4].parse::<f64>().ok());
            assert!(median > Some(0.0), "{transport} {test}: {lines:#?}");
        }
    }
}

#[test]
fn the_survey_says_why_it_skips_a_transport() {
    let lines = run(perf_over("tcp", "--local")).expect_success();
    let shm: Vec<_> = lines.iter().filter(|line| line.starts_with("shm")).collect();
    assert!(matches!(shm[..], [line] if line.contains("UCP_TRANSPORTS")), "{lines:#?}");
    assert!(lines[1].starts_with("tcp"), "{lines:#?}");
}

#[test]
fn a_terminal_shows_progress() {
    let terminal =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let name = pty::ptsname(&terminal, []).unwrap();
    let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
    let screen = rustix::fs::open(name, flags, Mode::empty()).unwrap();

    let words = format!("--local -t tag_bw -f -v {ENDLESS}");
    let _client = Process::spawn(perf(&words).stderr(screen));
    // The status is rewritten in place, so no line ever ends.
    let shown = String::from_iter(Lines::of(Some(File::from(terminal).take(100))).all());
    assert!(shown.contains("running: ") && shown.contains(" of 10000000000"), "{shown:?}");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for words in ["--local", "--local -t tag_lat -n 10"] {
        let mut command = perf(words);
        command.stdout(std::io::pipe().unwrap().1);
        let ended = run(command);
        assert_eq!((ended.status, ended.stderr.as_str()), (Some(0), ""));
    }
}

#[test]
fn a_slow_run_with_no_count_ends_early() {
    let lines = run(perf_over("tcp", "--local -t tag_lat -s 8M -f -v")).expect_success();
    let iterations: u64 = lines[1].split(',').next().unwrap().parse().unwrap();
    assert!((1..1_000_000).contains(&iterations), "{lines:#?}");
}

#[test]
fn counters_leave_the_figures_alone_and_say_when_there_are_none() {
    let ended = run(perf_over("tcp", "--local -t ucp_get -n 10 -f -v --counters"));
    assert!(ended.stderr.contains("only verbs keeps counts"), "{ended:#?}");
    assert!(matches!(&ended.expect_success()[..], [_, row] if row.starts_with("10,")));
}
