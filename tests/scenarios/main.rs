//! Tests between real processes, which are stopped, killed, forked and starved.

#[macro_use]
mod harness;

mod addresses;
mod atomics;
mod closing;
mod container;
mod crowds;
mod death;
mod descriptors;
mod drop_order;
mod every_request;
mod fork;
mod growth;
mod guest;
mod partition;
mod queues;
mod quiet;
mod reentry;
mod revoke;
mod seccomp;
mod soak;
mod steady;
mod wakeups;

fn main() -> std::process::ExitCode {
    harness::main(&[
        quiet::tests,
        drop_order::tests,
        closing::tests,
        crowds::tests,
        addresses::tests,
        death::tests,
        revoke::tests,
        atomics::tests,
        guest::tests,
        fork::tests,
        steady::tests,
        queues::tests,
        container::tests,
        wakeups::tests,
        reentry::tests,
        descriptors::tests,
        partition::tests,
        growth::tests,
        soak::tests,
    ])
}
