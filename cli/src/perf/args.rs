//! The command line, and its defaults.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};
use rustix::thread::CpuSet;

use super::client::Length;
use super::report::Layout;
use super::settings::{Content, Settings, Test, Threading, Waiting};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The server to connect to. Without it, serves one run with the client's settings and exits
    #[arg(requires = "test", value_parser = trimmed)]
    pub host: Option<String>,

    /// The test to run
    #[arg(short, value_parser = Name::<Test>::new(), ignore_case = true)]
    pub test: Option<Test>,

    /// The size of a message or a block, such as 0, 4096 or 64M. An atomic has 4 or 8 [default: 8;
    /// batches: 4K; get_abort: 64M]
    #[arg(short, value_name = "BYTES", value_parser = size)]
    size: Option<usize>,

    /// The size of an active message's header, which -s and the bandwidth leave out [default: 0]
    #[arg(short = 'H', value_name = "BYTES", value_parser = size)]
    header: Option<usize>,

    /// The number of blocks in a batch [default: 2048]
    #[arg(long, value_parser = count)]
    blocks: Option<u64>,

    /// The size of the server's memory from which a batch's blocks are drawn [default: 512M]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pool: Option<usize>,

    /// The number of iterations [default: 1000000, or 100 for get_abort, but no more than a trial
    /// says will fit in 5 s]
    #[arg(short = 'n', value_parser = iterations)]
    iterations: Option<u64>,

    /// The number of warm-up iterations, of which at most a tenth of -n are run [default: 10000]
    #[arg(short, value_parser = count)]
    warmup: Option<u64>,

    /// The most operations in flight. 0 means 32 in the _bw tests and otherwise 1. The _lat tests and
    /// get_abort always have 1 [default: 0]
    #[arg(short = 'O', value_parser = count)]
    outstanding: Option<u64>,

    /// The threads on each side. Each runs all the iterations, with its own worker and buffers, and
    /// all but the first need a free port of the server's. Their rates are added up, and their times
    /// averaged [default: 1]
    #[arg(short = 'T', value_parser = count)]
    threads: Option<u64>,

    /// The CPUs to run on, separated by commas. With --local, the last is the server's
    #[arg(short, value_name = "CPU", value_delimiter = ',', value_parser = cpu)]
    #[arg(action = clap::ArgAction::Set)]
    pub cpus: Vec<usize>,

    /// The server's TCP port. A server that is given 0 picks a free one
    #[arg(short, default_value_t = PORT, value_parser = port)]
    pub port: u16,

    /// Which worker to use
    #[arg(short = 'M', value_parser = Name::<Threading>::new(), ignore_case = true)]
    #[arg(default_value = "single")]
    threading: Threading,

    /// How to wait for a request
    #[arg(short = 'E', value_parser = Name::<Waiting>::new(), ignore_case = true)]
    #[arg(default_value = "poll")]
    waiting: Waiting,

    /// Prints only the final figures
    #[arg(short)]
    final_only: bool,

    /// Prints CSV
    #[arg(short = 'v')]
    csv: bool,

    /// The address on which the server listens
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0", value_parser = trimmed)]
    #[arg(conflicts_with = "host")]
    pub bind: String,

    /// Varies the payload and checks every byte, which is timed too
    #[arg(long)]
    verify: bool,

    /// Writes each payload anew before it is sent, instead of resending the same bytes
    #[arg(long, requires = "test", conflicts_with = "verify")]
    fresh: bool,

    /// Prints each side's RDMA counts per operation on standard error, after the figures. A
    /// ping-pong is two operations. Copies are the bytes copied over the payload's bytes
    #[arg(long, requires = "test")]
    counters: bool,

    /// Starts the server too, on loopback. With no test, prints a table for each transport
    #[arg(long, conflicts_with_all = ["host", "bind", "port"])]
    pub local: bool,

    /// The process that started this server, and with which it dies
    #[arg(long, hide = true)]
    pub parent: Option<i32>,
}

impl Args {
    pub fn settings(&self, test: Test) -> Settings {
        let size = match test {
            Test::GetAbort => ABORT_SIZE,
            Test::BatchGet | Test::BatchPut => BLOCK_SIZE,
            _ => SIZE,
        };
        let narrowed = |count: u64| count.try_into().unwrap_or(usize::MAX);
        Settings {
            test,
            size: self.size.unwrap_or(size),
            header: self.header.unwrap_or(0),
            blocks: self.blocks.map_or(BLOCKS, narrowed),
            pool: self.pool.unwrap_or(POOL),
            threads: self.threads.map_or(1, narrowed),
            outstanding: match self.outstanding {
                None | Some(0) if test.is_bandwidth() => OUTSTANDING,
                None | Some(0) => 1,
                Some(count) => narrowed(count),
            },
            threading: self.threading,
            waiting: self.waiting,
            content: match (self.verify, self.fresh) {
                (true, _) => Content::Verified,
                (_, true) => Content::Fresh,
                _ => Content::Unchanged,
            },
            counters: self.counters,
        }
    }

    pub fn length(&self, test: Test) -> Length {
        let default = if test == Test::GetAbort { ABORT_ITERATIONS } else { ITERATIONS };
        Length::Counted {
            iterations: self.iterations.unwrap_or(default),
            warmup: self.warmup.unwrap_or(WARMUP),
            limit: self.iterations.is_none().then_some(TIME_LIMIT),
        }
    }

    pub fn layout(&self) -> Layout {
        Layout { final_only: self.final_only, csv: self.csv }
    }

    /// The client's CPUs, and that of the server which it starts.
    pub fn split_cpus(&self) -> (&[usize], Option<usize>) {
        match self.cpus.split_last() {
            Some((last, [])) if self.local => (&self.cpus, Some(*last)),
            Some((last, rest)) if self.local => (rest, Some(*last)),
            _ => (&self.cpus, None),
        }
    }

    /// An option that was given, and means nothing without a test.
    pub fn option_of_one_test(&self) -> Option<&'static str> {
        let options = [
            ("-s", self.size.is_some()),
            ("-n", self.iterations.is_some()),
            ("-w", self.warmup.is_some()),
            ("-O", self.outstanding.is_some()),
            ("-T", self.threads.is_some()),
            ("-H", self.header.is_some()),
            ("--blocks", self.blocks.is_some()),
            ("--pool", self.pool.is_some()),
            ("-v", self.csv),
        ];
        options.into_iter().find_map(|(name, given)| given.then_some(name))
    }

    /// Refuses an option that `test` would ignore.
    pub fn check_options_of(&self, test: Test) -> anyhow::Result<()> {
        ensure!(
            test.is_active() || self.header.is_none(),
            "-H applies only to ucp_am_lat and ucp_am_bw"
        );
        ensure!(
            test.is_batch() || (self.blocks, self.pool) == (None, None),
            "--blocks and --pool apply only to batch_get and batch_put"
        );
        Ok(())
    }
}

/// Parses one of an enum's names, with any spaces around it.
#[derive(Clone)]
struct Name<T>(PhantomData<T>);

impl<T> Name<T> {
    fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Name<T> {
    type Value = T;

    fn parse_ref(&self, cmd: &Command, arg: Option<&Arg>, text: &OsStr) -> Result<T, clap::Error> {
        EnumValueParser::new().parse_ref(cmd, arg, text.to_string_lossy().trim().as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::value_variants().iter().filter_map(T::to_possible_value)))
    }
}

pub fn trimmed(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or("it is empty")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    bytes.and_then(|it| it.try_into().ok()).ok_or("expected one size, such as 0, 4096 or 64M")
}

fn count(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.trim().parse()
}

fn iterations(text: &str) -> Result<u64, &'static str> {
    let valid = 1..=i64::MAX.unsigned_abs();
    count(text).ok().filter(|it| valid.contains(it)).ok_or("expected a count of at least 1")
}

pub fn port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().or(Err("expected a port from 0 to 65535"))
}

fn cpu(text: &str) -> Result<usize, String> {
    let cpu = text.trim().parse().ok().filter(|cpu| *cpu < CpuSet::MAX_CPU);
    cpu.ok_or_else(|| format!("expected a CPU number below {}", CpuSet::MAX_CPU))
}

pub const PORT: u16 = 13337;
const SIZE: usize = 8;
const ITERATIONS: u64 = 1_000_000;
const TIME_LIMIT: Duration = Duration::from_secs(5);
const WARMUP: u64 = 10_000;
const OUTSTANDING: usize = 32;
const BLOCK_SIZE: usize = 4 << 10;
const BLOCKS: usize = 2048;
const POOL: usize = 512 << 20;
const ABORT_SIZE: usize = 64 << 20;
const ABORT_ITERATIONS: u64 = 100;

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn parse(words: &[&str]) -> Args {
        match crate::Command::parse_from([&["ucp", "perf"], words].concat()) {
            crate::Command::Perf(args) => *args,
            crate::Command::Info(_) => unreachable!(),
        }
    }

    #[test]
    fn names_and_sizes_tolerate_case_and_spaces() {
        let args = parse(&["-t", " Tag_BW ", "-s", " 64 m ", "-M", "SERIALIZED", "-c", "0, 1"]);
        let settings = args.settings(args.test.unwrap());
        assert_eq!((settings.test, settings.size), (Test::TagBw, 64 << 20));
        assert_eq!((settings.threading, &args.cpus[..]), (Threading::Multi, &[0, 1][..]));
    }

    #[test]
    fn each_test_has_its_own_default_window() {
        let args = parse(&["-O", "0"]);
        let window = |test| args.settings(test).outstanding;
        assert_eq!([Test::TagBw, Test::UcpAmBw, Test::UcpPutBw].map(window), [32; 3]);
        assert_eq!([Test::UcpGet, Test::UcpAdd, Test::BatchPut].map(window), [1; 3]);
    }

    #[test]
    fn only_the_default_count_has_a_time_limit() {
        let length = |words| parse(words).length(Test::TagLat);
        let counted = |iterations, limit| Length::Counted { iterations, warmup: 10_000, limit };
        assert_eq!(length(&[]), counted(1_000_000, Some(TIME_LIMIT)));
        assert_eq!(length(&["-n", "50"]), counted(50, None));
    }

    #[test]
    fn the_last_of_a_repeated_option_counts() {
        let args = parse(&["-c", "0", "-p", "1", "-c", "1", "-p", "2"]);
        assert_eq!((args.cpus, args.port), (vec![1], 2));
    }
}
