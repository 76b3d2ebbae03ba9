//! The `ucp` command.

fn main() {}
