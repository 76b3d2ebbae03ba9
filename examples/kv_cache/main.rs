//! A KV cache that is handed from one prefill process to several decode processes.
//!
//! The prefill process keeps one pool exposed. For each request it fills some scattered blocks and
//! leases them. A decoder pulls them as a batch, whose notice tells the prefill process to revoke the
//! lease and reuse the blocks. Meanwhile both sides cancel requests, leases expire, and a decoder hangs
//! and is killed. No pull that succeeds may have a wrong byte, and no block may be lost.
//!
//! ```sh
//! cargo run --example kv_cache [REQUESTS]
//! ```

mod decode;
mod messages;
mod mishap;
mod pool;
mod prefill;
mod process;
mod tally;

use std::env;
use std::process::ExitCode;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => prefill::run(200),
        [requests] if let Ok(requests) = requests.parse() => prefill::run(requests),
        ["decode", address] => decode::run(address),
        _ => Err("usage: kv_cache [REQUESTS]".into()),
    };
    result
        .inspect_err(|error| eprintln!("kv_cache: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
