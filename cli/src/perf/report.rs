//! One test's figures, laid out as scripts written for ucx_perftest expect them.

use anyhow::Result;

use super::meter::{Figures, Observer, Stage};
use super::settings::Test;
use crate::console::{self, StatusLine};

#[derive(Clone, Copy)]
pub struct Layout {
    pub final_only: bool,
    pub csv: bool,
}

pub struct Report {
    layout: Layout,
    /// What the table calls the time that an iteration takes.
    time_heading: &'static str,
    /// The thread that it follows.
    thread: usize,
    status: StatusLine,
}

impl Report {
    pub fn new(layout: Layout, test: Test, thread: usize) -> Self {
        let time_heading = if test.times_overhead() { "overhead" } else { "latency" };
        Self { layout, time_heading, thread, status: StatusLine::new() }
    }

    pub fn conclude(mut self, figures: &Figures) -> Result<()> {
        self.row(if self.layout.csv || self.layout.final_only { "" } else { "Final:" }, figures)
    }

    fn row(&mut self, label: &str, figures: &Figures) -> Result<()> {
        let Figures { iterations, median_micros, last_interval: last, overall } = figures;
        // Each cell's value, decimals and width in the table.
        let cells = [
            (*median_micros, 3, 10),
            (last.micros, 3, 9),
            (overall.micros, 3, 9),
            (last.mebibytes_per_second, 2, 11),
            (overall.mebibytes_per_second, 2, 10),
            (last.messages_per_second, 0, 11),
            (overall.messages_per_second, 0, 11),
        ];
        self.status.erase();
        console::print(if self.layout.csv {
            let cells = cells.map(|(value, decimals, _)| format!("{value:.decimals$}"));
            format!("{label}{iterations},{}", cells.join(","))
        } else {
            let cells = cells.map(|(value, decimals, width)| format!("{value:width$.decimals$}"));
            format!("{label:<12}{iterations:>16} {}", cells.join(" "))
        })
    }
}

impl Observer for Report {
    fn connected(&mut self) -> Result<()> {
        if self.layout.csv {
            return console::print(CSV_HEADER);
        }
        let time = format!("{} (usec)", self.time_heading);
        let first = if self.layout.final_only { "     Test     " } else { "    Stage     " };
        console::print(format_args!(
            "\
+--------------+--------------+------------------------------+---------------------+-----------------------+
|              |              |{time:>22}        |   bandwidth (MB/s)  |  message rate (msg/s) |
{RULE}
|{first}| # iterations | 50.0%ile | average | overall |  average |  overall |  average  |  overall  |
{RULE}"
        ))
    }

    fn tick(&mut self, stage: Stage, done: u64, planned: u64) {
        let stage = if stage == Stage::WarmUp { "warming up" } else { "running" };
        let percent = (done as f64 / planned as f64 * 100.0).floor();
        self.status.show(format_args!("{stage}: {done} of {planned} iterations ({percent}%)"));
    }

    fn interval(&mut self, figures: &Figures) -> Result<()> {
        if self.layout.final_only {
            return Ok(());
        }
        self.row(&format!("[thread {}]", self.thread), figures)
    }
}

const CSV_HEADER: &str =
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
