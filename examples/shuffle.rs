//! An all-to-all shuffle between processes, under tokio.
//!
//! A coordinator starts the processes and tells them each other's worker addresses. Each then sends
//! partitions to all of them, itself included. A partition is one active message: its columns are the
//! parts, and its checksum is the header. `ready` holds a sender back while its receiver is behind.
//!
//! ```sh
//! cargo run --example shuffle [PROCESSES]
//! ```

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::{self, Child, Command, ExitCode};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use tokio::task::JoinSet;
use ucp::{Builder, Endpoint, Worker, WorkerAddress};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> ExitCode {
    let result = match (env::var(COORDINATOR), env::args().nth(1).map(|count| count.parse())) {
        (Ok(coordinator), _) => take_part(&coordinator).await,
        (_, None) => coordinate(4).await,
        (_, Some(Ok(processes @ 1..))) => coordinate(processes).await,
        _ => Err("usage: shuffle [PROCESSES]".into()),
    };
    result
        .inspect_err(|error| eprintln!("shuffle: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn coordinate(count: usize) -> Result<()> {
    let worker = loopback_worker()?;
    let mut command = Command::new(env::current_exe()?);
    // An address holds a secret, which other users could read on a command line.
    command.env(COORDINATOR, worker.address()?.to_string());
    let mut processes =
        (0..count).map(|_| Ok(Process(command.spawn()?))).collect::<Result<Vec<_>>>()?;

    let (mut members, mut addresses) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let hello = worker.tag_recv(ADDRESS).timeout(TIMEOUT).await?;
        members.push(worker.endpoint(hello.sender()).ok_or("a process has gone")?);
        addresses.push(hello.into_bytes());
    }
    let (start, mut reports) = (Instant::now(), JoinSet::new());
    for member in &members {
        member.am_send(ADDRESS, &[], addresses.clone()).await?;
        // Unlike a receive from any peer, this one fails if its process dies.
        reports.spawn(member.tag_recv(REPORT).timeout(TIMEOUT));
    }
    let (mut sent, mut received) = (Totals::default(), Totals::default());
    while let Some(report) = reports.join_next().await {
        let report = &mut &report??[..];
        sent.add(Totals::read(report)?);
        received.add(Totals::read(report)?);
    }

    let Totals { partitions, parts, empty_parts, bytes, checksum, .. } = received;
    let transport = members[0].transport().unwrap_or_default();
    println!(
        "{count} processes exchanged {} MiB over {transport} in {:.2?}",
        bytes >> 20,
        start.elapsed()
    );
    println!("{partitions} partitions had {parts} parts, of which {empty_parts} were empty");
    println!("senders were held back {} times", sent.waits);
    if received != (Totals { waits: 0, ..sent }) {
        return Err(format!("sent {sent:?}, but received {received:?}").into());
    }
    if sent.waits == 0 || empty_parts == 0 {
        return Err("no sender was held back, or no part was empty".into());
    }
    println!("both sides have the checksum {checksum:016x}");

    for member in members {
        member.tag_send(GOODBYE, "").await?;
    }
    for process in &mut processes {
        if !process.0.wait()?.success() {
            return Err("a process failed".into());
        }
    }
    Ok(())
}

async fn take_part(coordinator: &str) -> Result<()> {
    let worker = loopback_worker()?;
    let coordinator = worker.connect(coordinator.parse::<WorkerAddress>()?).await?;
    if let Err(error) = shuffle(&worker, &coordinator).await {
        // It is said before the endpoint closes, because this process is killed then.
        eprintln!("process {}: {error}", process::id());
        process::exit(1);
    }
    Ok(())
}

async fn shuffle(worker: &Worker, coordinator: &Endpoint) -> Result<()> {
    coordinator.tag_send(ADDRESS, worker.address()?.to_bytes()).await?;
    let addresses = coordinator.am_recv(ADDRESS).await?.recv().await?;

    let mut table = vec![0; 2 * HOT_COLUMN];
    fastrand::fill(&mut table);
    let (table, mut senders) = (Bytes::from(table), JoinSet::new());
    for address in &addresses {
        let peer = worker.connect(WorkerAddress::from_bytes(address)?).await?;
        senders.spawn(send(peer, table.clone()));
    }
    let sent = async {
        let mut totals = Totals::default();
        while let Some(sent) = senders.join_next().await {
            totals.add(sent??);
        }
        Ok(totals)
    };
    let exchange = async { tokio::try_join!(sent, receive(worker, addresses.len() * PARTITIONS)) };
    let (sent, received) = tokio::select! {
        totals = exchange => totals?,
        reason = coordinator.closed() => return Err(reason.into()),
    };
    coordinator.tag_send(REPORT, [sent.to_bytes(), received.to_bytes()]).await?;
    // The others may still need this worker to confirm their flushes.
    coordinator.tag_recv(GOODBYE).await?;
    Ok(())
}

/// Sends one peer its partitions.
async fn send(peer: Endpoint, table: Bytes) -> Result<Totals> {
    let mut totals = Totals::default();
    for number in 0..PARTITIONS {
        let columns = partition(&table, number);
        let partition = Totals::of(&columns);
        totals.add(partition);
        // The request keeps the columns until they have gone, and the flush reports a failure.
        peer.am_send(PARTITION, &partition.checksum.to_le_bytes(), columns).detach();
        let ready = peer.ready();
        totals.waits += u64::from(!ready.is_finished());
        ready.await?;
    }
    peer.flush().await?;
    Ok(totals)
}

/// Receives `count` partitions, from any peers.
async fn receive(worker: &Worker, count: usize) -> Result<Totals> {
    let mut totals = Totals::default();
    for _ in 0..count {
        // A large partition stays with its sender until `recv`, so this side decides when it has room.
        let message = worker.am_recv(PARTITION).await?;
        let checksum = u64::from_le_bytes(message.header().try_into()?);
        let partition = Totals::of(&message.recv().await?);
        if partition.checksum != checksum {
            return Err("a partition does not have its checksum".into());
        }
        totals.add(partition);
    }
    Ok(totals)
}

/// Up to eight columns, from empty to a megabyte. As in real data, one partition is far larger.
fn partition(table: &Bytes, number: usize) -> Vec<Bytes> {
    let mut lens: Vec<_> =
        (0..number % 9).map(|_| fastrand::usize(..1 << fastrand::u32(..=20))).collect();
    if number == PARTITIONS / 2 {
        lens.extend([0, HOT_COLUMN]);
    }
    lens.into_iter().map(|len| table.slice(fastrand::usize(..HOT_COLUMN)..).slice(..len)).collect()
}

fn loopback_worker() -> ucp::Result<Worker> {
    Builder::new().bind("127.0.0.1:0").build()
}

/// Sums over partitions, which do not depend on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Totals {
    partitions: u64,
    parts: u64,
    empty_parts: u64,
    bytes: u64,
    checksum: u64,
    /// How often `ready` held a sender back.
    waits: u64,
}

impl Totals {
    /// Those of one partition. The checksum covers where each column ends, too.
    fn of(columns: &[impl AsRef<[u8]>]) -> Self {
        let (mut totals, mut hasher) =
            (Self { partitions: 1, ..Self::default() }, DefaultHasher::new());
        for column in columns.iter().map(AsRef::as_ref) {
            totals.parts += 1;
            totals.empty_parts += u64::from(column.is_empty());
            totals.bytes += column.len() as u64;
            column.hash(&mut hasher);
        }
        Self { checksum: hasher.finish(), ..totals }
    }

    fn add(&mut self, mut other: Self) {
        for (sum, term) in self.fields().into_iter().zip(other.fields()) {
            *sum = sum.wrapping_add(*term);
        }
    }

    fn to_bytes(mut self) -> Vec<u8> {
        self.fields().into_iter().flat_map(|field| field.to_le_bytes()).collect()
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        let mut totals = Self::default();
        for field in totals.fields() {
            *field = bytes.try_get_u64_le()?;
        }
        Ok(totals)
    }

    fn fields(&mut self) -> [&mut u64; 6] {
        let Self { partitions, parts, empty_parts, bytes, checksum, waits } = self;
        [partitions, parts, empty_parts, bytes, checksum, waits]
    }
}

/// Dropping it kills the process. If the coordinator is killed instead, that one exits by itself.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The variable in which a process finds the coordinator's address.
const COORDINATOR: &str = "SHUFFLE_COORDINATOR";

// Tags, and ids of active messages.
const ADDRESS: u64 = 0;
const PARTITION: u64 = 1;
const REPORT: u64 = 2;
const GOODBYE: u64 = 3;

/// From each process to each.
const PARTITIONS: usize = 24;
/// More than `ready` lets be in flight.
const HOT_COLUMN: usize = 9 << 20;
/// Far longer than anything should take.
const TIMEOUT: Duration = Duration::from_secs(60);
