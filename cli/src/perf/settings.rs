//! What the client and the server must agree on.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucp::ActiveMessage;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub test: Test,
    pub size: usize,
    /// The size of an active message's header.
    pub header: usize,
    /// How many blocks of `size` a batch has.
    pub blocks: usize,
    /// The size of the memory that they are drawn from.
    pub pool: usize,
    pub outstanding: usize,
    pub threads: usize,
    pub threading: Threading,
    pub waiting: Waiting,
    pub content: Content,
    /// Whether the server ends by sending its counts for the last round.
    #[serde(default)]
    pub counters: bool,
}

impl Settings {
    pub fn validate(&self) -> Result<()> {
        ensure!(self.size as u64 <= MAX_SIZE, "the size (-s) must be at most {MAX_SIZE}");
        ensure!(
            (1..=MAX_OUTSTANDING).contains(&self.outstanding),
            "the operations in flight (-O) must number from 1 to {MAX_OUTSTANDING}"
        );
        ensure!(
            (1..=MAX_THREADS).contains(&self.threads),
            "the threads (-T) must number from 1 to {MAX_THREADS}"
        );
        ensure!(self.header <= MAX_HEADER, "the header's size (-H) must be at most {MAX_HEADER}");
        ensure!(
            !self.test.is_atomic() || matches!(self.size, 4 | 8),
            "the size (-s) of an atomic must be 4 or 8, not {}",
            self.size
        );
        ensure!(
            self.test != Test::GetAbort || self.size > 0,
            "a get of 0 bytes is too small to be caught in flight; give a larger -s, such as 64M"
        );
        ensure!(
            self.content != Content::Fresh || self.test.sends_payload(),
            "--fresh does not apply to a get or an atomic, which sends no payload"
        );
        if self.test.is_batch() { self.validate_batch() } else { Ok(()) }
    }

    /// What one transfer moves, not counting a header.
    pub fn bytes(&self) -> usize {
        if self.test.is_batch() { self.blocks * self.size } else { self.size }
    }

    fn validate_batch(&self) -> Result<()> {
        let Self { size, blocks, pool, .. } = *self;
        ensure!(size > 0, "the size (-s) of a block must be at least 1");
        ensure!(
            (1..=MAX_BLOCKS).contains(&blocks),
            "the blocks (--blocks) must number from 1 to {MAX_BLOCKS}"
        );
        ensure!(pool as u64 <= MAX_SIZE, "the pool's size (--pool) must be at most {MAX_SIZE}");
        ensure!(
            self.bytes() <= pool,
            "{blocks} blocks of {size} bytes do not fit a pool of {pool}; give a larger --pool"
        );
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Tagged messages: half a round trip
    TagLat,
    /// Tagged messages: bandwidth and rate
    TagBw,
    /// Synchronous tagged messages: half a round trip
    TagSyncLat,
    /// Synchronous tagged messages: bandwidth and rate
    TagSyncBw,
    /// Active messages, each received into a buffer: half a round trip
    UcpAmLat,
    /// Active messages, each received into a buffer: bandwidth and rate
    UcpAmBw,
    /// Stream: half a round trip
    StreamLat,
    /// Stream: bandwidth and rate
    StreamBw,
    /// Puts: half a round trip. Both sides poll their memory, even with -E sleep
    UcpPutLat,
    /// Puts: bandwidth and rate
    UcpPutBw,
    /// Gets: latency, or with -O bandwidth and rate
    UcpGet,
    /// Atomic adds that fetch nothing: rate
    UcpAdd,
    /// Atomic fetch-and-adds: latency, or with -O rate
    UcpFadd,
    /// Atomic swaps: latency, or with -O rate
    UcpSwap,
    /// Atomic compare-and-swaps: latency, or with -O rate
    UcpCswap,
    /// Building and getting a batch of random blocks of a pool. A batch counts as one message
    BatchGet,
    /// The same with puts
    BatchPut,
    /// The time from aborting a get that is in flight to holding its buffer
    GetAbort,
}

impl Test {
    pub fn is_bandwidth(self) -> bool {
        matches!(
            self,
            Self::TagBw | Self::TagSyncBw | Self::UcpAmBw | Self::StreamBw | Self::UcpPutBw
        )
    }

    /// Whether an iteration's time is that of posting, rather than of a transfer.
    pub fn times_overhead(self) -> bool {
        self.is_bandwidth() || matches!(self, Self::UcpAdd | Self::BatchPut)
    }

    /// The transfers in one iteration: a ping-pong has two.
    pub fn legs(self) -> f64 {
        match self {
            Self::TagLat
            | Self::TagSyncLat
            | Self::UcpAmLat
            | Self::StreamLat
            | Self::UcpPutLat => 2.0,
            _ => 1.0,
        }
    }

    pub fn is_stream(self) -> bool {
        matches!(self, Self::StreamLat | Self::StreamBw)
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::UcpAmLat | Self::UcpAmBw)
    }

    pub fn is_batch(self) -> bool {
        matches!(self, Self::BatchGet | Self::BatchPut)
    }

    fn is_atomic(self) -> bool {
        matches!(self, Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap)
    }

    fn sends_payload(self) -> bool {
        !self.is_atomic() && !matches!(self, Self::UcpGet | Self::BatchGet | Self::GetAbort)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Threading {
    /// LocalWorker, for one thread
    Single,
    /// Worker, with its lock and its progress thread. `serialized` means the same
    #[value(alias = "serialized")]
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Waiting {
    /// Spin on test()
    Poll,
    /// Block in wait()
    Sleep,
}

/// What the payloads hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The same bytes each time, from one source.
    Unchanged,
    /// Written anew for each iteration.
    Fresh,
    /// Written anew, and checked on arrival.
    Verified,
}

/// These three keep every product of a size and a count far from overflow.
const MAX_SIZE: u64 = 1 << 40;
const MAX_OUTSTANDING: usize = 1 << 20;
const MAX_BLOCKS: usize = 1 << 20;
const MAX_HEADER: usize = ActiveMessage::MAX_HEADER;
/// Their ports fit a line of the handshake.
const MAX_THREADS: usize = 256;
