//! What only RDMA can get wrong: late packets, broken links, stale keys, registration and discovery.
//!
//! Run it with `--ignored` under `tools/soft-roce`.

#[macro_use]
#[path = "../scenarios/harness/mod.rs"]
#[allow(dead_code, reason = "the scenarios use the rest")]
mod harness;

#[path = "../scenarios/every_request.rs"]
#[allow(dead_code, reason = "the scenarios use the rest")]
mod every_request;

mod absence;
mod blocks;
mod crowds;
mod discovery;
mod lab;
mod late;
mod limits;
mod locked_memory;
mod outages;
mod registration;
mod stale;
mod traffic;

fn main() -> std::process::ExitCode {
    harness::main(&[
        traffic::tests,
        crowds::tests,
        late::tests,
        limits::tests,
        blocks::tests,
        outages::tests,
        stale::tests,
        registration::tests,
        locked_memory::tests,
        discovery::tests,
        absence::tests,
    ])
}
