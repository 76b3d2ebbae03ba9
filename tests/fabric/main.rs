//! What only libfabric can get wrong: its effects on the process, an endpoint that peers share, and
//! providers that do all that the manual allows.
//!
//! Run it with `tools/test-fabric`.

#[macro_use]
#[path = "../scenarios/harness/mod.rs"]
#[allow(dead_code, reason = "the scenarios use the rest")]
mod harness;

mod fussy;
mod fussy_reads;
mod loading;
mod sharing;

use harness::case::Transport;

fn main() -> std::process::ExitCode {
    harness::main(&[|| {
        let topics = [loading::tests, sharing::tests, fussy::tests, fussy_reads::tests];
        topics.iter().flat_map(|tests| tests()).map(|it| it.only(Transport::is_fabric)).collect()
    }])
}
