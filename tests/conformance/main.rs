//! The statements of `SPEC.md` sections 1 to 3 that can be shown within one process.
//!
//! Each test is written once, against a [`harness::Lab`], and runs on every set-up that
//! `harness/setup.rs` lists. A test's name ends with its set-up, so that `cargo test --test
//! conformance shm_` runs one transport and `cargo test --test conformance stream::` one topic.
//! On the simulator each test runs on 3 seeds, or as many as `CONFORMANCE_SEEDS` says, and a
//! failure names its seed.

#[macro_use]
mod harness;

mod abort_control;
mod abort_rma;
mod abort_stream;
mod abort_tagged;
mod active;
mod adapters;
mod addresses;
mod at_once;
mod atomics;
mod batches;
mod budget;
mod buffers;
mod close;
mod connect;
mod counters;
mod failure;
mod fences;
mod flush;
mod leases;
mod lists;
mod model;
mod probes;
mod queue;
mod revoke;
mod rma;
mod stream;
mod tagged;
mod waiting;
