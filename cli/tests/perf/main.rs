//! `ucp perf`, as real processes on loopback.

mod arguments;
mod faults;
mod output;
mod process;
mod verified;

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
