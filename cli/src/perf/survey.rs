//! The table of `--local` with no test: a few figures for each transport.

use std::time::Duration;

use anyhow::{Result, bail};
use ucp::{ErrorKind, LocalWorker};

use super::client::{self, Length, Plan};
use super::link::error_kind;
use super::meter::{Figures, Observer, Stage};
use super::settings::{Settings, Test};
use super::{Args, local};
use crate::console::{self, StatusLine};
use crate::units::size_name;

pub fn run(args: &Args, server_cpu: Option<usize>) -> Result<()> {
    if let Some(option) = args.option_of_one_test() {
        bail!("{option} needs a test: name one with -t");
    }
    let worker = LocalWorker::new()?;
    row(["transport", "test", "size", "median (us)", "MiB/s", "messages/s"])?;
    for transport in worker.transports() {
        match survey(transport, args, server_cpu) {
            Err(error) if error_kind(&error) == Some(ErrorKind::Incompatible) => {
                unusable(transport, &format!("{error:#}"))?;
            }
            other => other?,
        }
    }
    worker.unused_transports().iter().try_for_each(|it| unusable(it.transport, &it.reason))
}

fn unusable(transport: &str, reason: &str) -> Result<()> {
    console::print(format_args!("{transport:<10} not usable: {reason}"))
}

fn survey(transport: &'static str, args: &Args, server_cpu: Option<usize>) -> Result<()> {
    for (test, size, outstanding) in CASES {
        let settings = Settings { size, outstanding, ..args.settings(test) };
        let plan = Plan { settings, length: LENGTH, transport: Some(transport) };
        let mut status = StatusLine::new();
        status.show(format_args!("measuring {test} over {transport}"));
        let (figures, _) =
            local::with_server(server_cpu, |at| client::run(at, plan, |_| Unobserved))?;
        status.erase();

        let rate =
            |value: f64| if test == Test::GetAbort { "-".into() } else { format!("{value:.0}") };
        row([
            transport,
            &test.to_string(),
            &size_name(size as u64),
            &format!("{:.3}", figures.median_micros),
            &rate(figures.overall.mebibytes_per_second),
            &rate(figures.overall.messages_per_second),
        ])?;
    }
    Ok(())
}

fn row([transport, test, size, median, bandwidth, rate]: [&str; 6]) -> Result<()> {
    console::print(format_args!(
        "{transport:<10} {test:<11} {size:>7} {median:>12} {bandwidth:>8} {rate:>11}"
    ))
}

/// A case is over before there is any progress to show.
struct Unobserved;

impl Observer for Unobserved {
    fn connected(&mut self) -> Result<()> {
        Ok(())
    }

    fn tick(&mut self, _: Stage, _: u64, _: u64) {}

    fn interval(&mut self, _: &Figures) -> Result<()> {
        Ok(())
    }
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Each test with its size and its operations in flight. The last get is there to be compared with
/// the abort.
const CASES: [(Test, usize, usize); 8] = [
    (Test::TagLat, 8, 1),
    (Test::TagBw, 8, 32),
    (Test::TagBw, MIB, 32),
    (Test::StreamBw, 64 * KIB, 32),
    (Test::UcpPutBw, 8, 32),
    (Test::UcpGet, 4 * KIB, 32),
    (Test::UcpGet, 64 * MIB, 1),
    (Test::GetAbort, 64 * MIB, 1),
];

const LENGTH: Length =
    Length::Timed { warmup: Duration::from_millis(50), run: Duration::from_millis(200) };
