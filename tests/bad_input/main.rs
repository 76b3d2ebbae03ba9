//! Faulty peers, bad settings and arguments, and running out of memory.

#[macro_use]
#[path = "../scenarios/harness/mod.rs"]
#[allow(dead_code, reason = "the scenarios use the rest")]
mod harness;

mod addresses;
mod arguments;
mod clients;
mod direct;
mod floods;
mod frames;
mod limits;
mod memory;
mod messages;
mod proofs;
mod random;
mod rdma;
mod requests;
mod rma;
mod routes;
mod servers;
mod settings;
mod victim;
mod wire;

fn main() -> std::process::ExitCode {
    harness::main(&[
        clients::tests,
        servers::tests,
        proofs::tests,
        addresses::tests,
        rdma::tests,
        frames::tests,
        messages::tests,
        rma::tests,
        routes::tests,
        random::tests,
        floods::tests,
        settings::tests,
        arguments::tests,
        memory::tests,
        limits::tests,
    ])
}
