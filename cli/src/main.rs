//! The `ucp` command.
#![forbid(unsafe_code)]

mod console;
mod info;
mod perf;
mod units;

use std::process::ExitCode;

use clap::Parser;

/// Tools for ucp-rs.
#[derive(Parser)]
#[command(name = "ucp", version)]
enum Command {
    /// Shows the settings, transports and RDMA devices, and what is wrong with any or with this host.
    ///
    /// It follows the UCP_* settings, and tries each transport by connecting to itself on loopback.
    /// It fails if no transport works with these settings. Given a host on which `ucp perf` is
    /// waiting, it also says which transport reaches that, and why the others do not.
    Info(info::Args),
    /// Measures latency, bandwidth and message rate, with the options of ucx_perftest.
    ///
    /// Start a server with `ucp perf`, and then a client with `ucp perf HOST -t TEST`. Or let
    /// `ucp perf --local` start both. UCP_TRANSPORTS limits and orders the transports.
    Perf(Box<perf::Args>),
}

fn main() -> ExitCode {
    let result = match Command::try_parse().unwrap_or_else(|error| perf::explain(error).exit()) {
        Command::Info(args) => info::run(&args),
        Command::Perf(args) => perf::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<console::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            console::note(format_args!("{}{error:#}", console::ERROR_PREFIX));
            ExitCode::FAILURE
        }
    }
}
