//! `ucp perf`: a client measures one test against a server.
//!
//! The two agree on the [settings] in a [handshake], and then open a [link]. On it the client asks
//! for rounds of a [workload], and times them with a [meter]. Each of a side's [threads] has a link
//! of its own.

mod args;
mod client;
mod counts;
mod footprint;
mod handshake;
mod lacking;
mod link;
mod local;
mod meter;
mod payload;
mod pipeline;
mod report;
mod server;
mod settings;
mod survey;
mod threads;
mod workload;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_setaffinity};

pub use self::args::{Args, PORT, port, trimmed};
use self::client::Plan;
pub use self::client::probe;
pub use self::lacking::explain;
use self::report::Report;
use crate::console;

pub fn run(args: &Args) -> Result<()> {
    for name in ucp::unknown_variables().iter().filter(|_| args.parent.is_none()) {
        console::note(format_args!(
            "note: {name:?} is no setting, and is ignored; `ucp info` lists them"
        ));
    }
    if args.host.is_none() && !args.local {
        if let Some(parent) = args.parent {
            local::die_with(parent)?;
        }
        pin(&args.cpus)?;
        return server::serve(&args.bind, args.port);
    }
    let (cpus, server_cpu) = args.split_cpus();
    pin(cpus)?;
    let Some(test) = args.test else { return survey::run(args, server_cpu) };

    args.check_options_of(test)?;
    let settings = args.settings(test);
    settings.validate()?;
    if settings.size == 0 && test.is_stream() {
        console::note("note: an empty send puts nothing on a stream, so this times only the calls");
    }
    let plan = Plan { settings, length: args.length(test), transport: None };
    let layout = args.layout();
    let report = move |thread| Report::new(layout, test, thread);
    let (figures, counts) = match &args.host {
        Some(host) => client::run((host.as_str(), args.port), plan, report)?,
        None => local::with_server(server_cpu, |server| client::run(server, plan, report))?,
    };
    report(0).conclude(&figures)?;
    if let Some(counts) = counts {
        counts.print(&settings, figures.iterations, layout.csv);
    }
    Ok(())
}

/// Confines this thread, and so those that it starts later, to `cpus` if there are any.
fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on the CPUs {cpus:?}"))
}
