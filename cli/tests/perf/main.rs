//! `ucp perf` and `ucp info`, as real processes on loopback.

mod arguments;
mod faults;
mod info;
mod output;
mod process;
mod rdma;
mod verified;

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
