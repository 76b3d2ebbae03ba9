//! The `ucp` command.
#![forbid(unsafe_code)]

mod console;
mod perf;

use std::process::ExitCode;

use clap::Parser;

/// Tools for ucp-rs.
#[derive(Parser)]
#[command(name = "ucp", version)]
enum Command {
    /// Measures latency, bandwidth and message rate, with the options of ucx_perftest.
    ///
    /// Start a server with `ucp perf`, and then a client with `ucp perf HOST -t TEST`. Or let
    /// `ucp perf --local` start both. UCP_TRANSPORTS limits and orders the transports.
    Perf(perf::Args),
}

fn main() -> ExitCode {
    let Command::Perf(args) = Command::parse();
    match perf::run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<console::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            console::note(format_args!("{}{error:#}", console::ERROR_PREFIX));
            ExitCode::FAILURE
        }
    }
}
