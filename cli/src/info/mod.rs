//! `ucp info`: what this machine offers a worker, under the settings in the environment.

mod host;
mod report;
mod text;

use anyhow::{Result, ensure};
use ucp::LocalWorker;

use self::report::{Report, Server, State, Transport};
use crate::{console, perf};

#[derive(clap::Args)]
pub struct Args {
    /// A host on which `ucp perf` is waiting. It is asked which transport reaches it, and goes on waiting
    #[arg(value_parser = perf::trimmed)]
    host: Option<String>,

    /// That server's TCP port
    #[arg(short, default_value_t = perf::PORT, value_parser = perf::port, requires = "host")]
    port: u16,

    /// Prints JSON
    #[arg(long)]
    json: bool,
}

/// Fails if no worker can start, no transport works or the server cannot be reached, but only after the report, which helps
/// to mend that.
pub fn run(args: &Args) -> Result<()> {
    let worker = LocalWorker::new();
    let mut report = Report::gather(worker.as_ref().ok());
    let outcome = worker.map_err(Into::into).and_then(|worker| {
        let works = |it: &Transport| matches!(it.state, State::Usable { .. });
        ensure!(report.transports.iter().any(works), "no transport works");
        if let Some(host) = &args.host {
            report.server = Some(perf::probe(&worker, (host.as_str(), args.port), Server::of)?);
        }
        Ok(())
    });
    report.error = outcome.as_ref().err().map(|error: &anyhow::Error| format!("{error:#}"));
    console::print(if args.json {
        serde_json::to_string_pretty(&report)?
    } else {
        text::of(&report)
    })?;
    outcome
}
