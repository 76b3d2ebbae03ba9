//! `--counters`: what each side asked of its RDMA devices while the clock ran.

use serde::{Deserialize, Serialize};
use ucp::Mode;

use super::link::Link;
use super::settings::Settings;
use crate::console;

/// One side's counts.
#[derive(Default, Deserialize, Serialize)]
pub struct Counts {
    /// In the order of [`COUNTERS`].
    values: [u64; COUNTERS.len()],
    rails: Vec<String>,
}

impl Counts {
    /// Since the worker started.
    pub fn of<M: Mode>(link: &Link<M>) -> Self {
        let counters = link.worker.transport_counters();
        let sum = |name| counters.iter().filter(|it| it.name == name).map(|it| it.value).sum();
        Self { values: COUNTERS.map(sum), rails: link.endpoint.rails() }
    }

    pub fn since(mut self, start: &Self) -> Self {
        for (value, start) in self.values.iter_mut().zip(start.values) {
            *value = value.saturating_sub(start);
        }
        self
    }

    fn plus(mut self, other: Self) -> Self {
        for (value, other) in self.values.iter_mut().zip(other.values) {
            *value = value.saturating_add(other);
        }
        self
    }

    fn cells(&self, side: &str, operations: f64, size: usize) -> [String; HEADINGS.len()] {
        let [requests, doorbells, completions, registrations, copied] =
            self.values.map(|value| value as f64 / operations);
        let cell = |value: f64| format!("{value:.3}");
        [
            side.into(),
            cell(requests),
            cell(doorbells),
            cell(completions),
            cell(registrations),
            if size == 0 { "-".into() } else { cell(copied / size as f64) },
            self.rails.join("+"),
        ]
    }
}

pub struct BothSides {
    pub client: Counts,
    pub server: Counts,
}

impl BothSides {
    /// With another thread's.
    pub fn plus(self, other: Self) -> Self {
        Self { client: self.client.plus(other.client), server: self.server.plus(other.server) }
    }

    /// Goes to standard error, since scripts take the last line of standard output for the figures.
    pub fn print(&self, settings: &Settings, iterations: u64, csv: bool) {
        if self.client.rails.is_empty() {
            return console::note("note: only verbs keeps counts, and this run did not use it");
        }
        let operations = iterations as f64 * settings.threads as f64 * settings.test.legs();
        let rows = [
            HEADINGS.map(String::from),
            self.client.cells("client", operations, settings.bytes()),
            self.server.cells("server", operations, settings.bytes()),
        ];
        if csv {
            return rows.iter().for_each(|row| console::note(row.join(",")));
        }
        console::note("\nPer operation:");
        for [side, requests, doorbells, completions, registrations, copies, rails] in rows {
            console::note(format_args!(
                "{side:<6} {requests:>14} {doorbells:>10} {completions:>12} {registrations:>14} \
                 {copies:>8}  {rails}"
            ));
        }
    }
}

const COUNTERS: [&str; 5] =
    ["work_requests", "doorbells", "completions", "registrations", "copied_bytes"];
const HEADINGS: [&str; 7] =
    ["side", "work_requests", "doorbells", "completions", "registrations", "copies", "rails"];
