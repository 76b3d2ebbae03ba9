//! Tagged messages and streams through each interface: `cargo bench --bench interfaces [WORD...]`.
//!
//! Each figure is the median of interleaved rounds between two processes, each confined to one CPU.

mod channels;
#[path = "../support/peer.rs"]
mod peer;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::pin::Pin;

use bytes::Bytes;
use channels::{Channel, Queues, Requests, Socket, Style};
use futures_lite::future::block_on;
use peer::Peer;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use ucp::{Builder, Destination, Endpoint, GenericWorker, Mode, Source};

/// Sets up one side, and gives the seconds for each iteration if that is the client.
type Interface = fn(Side) -> f64;

const INTERFACES: &[(&str, Interface)] = &[
    ("LocalWorker, wait, library memory", |side| {
        block_on(library(side.builder().build_local().unwrap(), side, true))
    }),
    ("Worker, wait, library memory", |side| block_on(library(side.worker(), side, true))),
    ("Worker, wait, Vec", |side| block_on(vectors(side, true, Style::Plain, false))),
    ("Worker, completion queue, Vec", |mut side| {
        block_on(async {
            let worker = side.worker();
            let queues = Queues::new(&worker, side.connect(&worker), side.buffers());
            side.run(queues).await
        })
    }),
    ("tokio, library memory", |side| on_tokio(library(side.worker(), side, false))),
    ("tokio, Vec", |side| on_tokio(vectors(side, false, Style::Plain, false))),
    ("tokio multi-thread, Vec", |side| {
        let runtime = runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let task: Pin<Box<dyn Future<Output = f64> + Send>> =
            Box::pin(vectors(side, false, Style::Plain, false));
        block_on(runtime.spawn(task)).unwrap()
    }),
    ("tokio, Vec, freshly written", |side| on_tokio(vectors(side, false, Style::Plain, true))),
    ("tokio, Vec, unexpected", |side| on_tokio(vectors(side, false, Style::Unexpected, false))),
    ("tokio, Bytes, library-sized receives", |mut side| {
        let sources = vec![Bytes::from(vec![1; side.load.size]); side.load.window];
        let endpoint = side.connect(&side.worker());
        on_tokio(side.run(requests(endpoint, (false, Style::Sized), sources, Vec::<u8>::new())))
    }),
    ("tokio, AsyncRead and AsyncWrite", |mut side| {
        let socket = Socket(side.connect(&side.worker()).stream(), vec![1; side.load.size]);
        on_tokio(side.run(socket))
    }),
    (TCP_STREAM, |mut side| {
        on_tokio(async {
            let stream = if let Some(peer) = &mut side.server {
                TcpStream::connect(peer.address()).await.unwrap()
            } else {
                let listener = TcpListener::bind(LOOPBACK).await.unwrap();
                announce(listener.local_addr().unwrap());
                listener.accept().await.unwrap().0
            };
            stream.set_nodelay(true).unwrap();
            let socket = Socket(stream, vec![1; side.load.size]);
            side.run(socket).await
        })
    }),
];
const TCP_STREAM: &str = "tokio's TcpStream";

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    size: usize,
    /// The most sends in flight.
    window: usize,
    ping_pong: bool,
}

const LOADS: [Load; 6] = [
    Load { name: "8 B latency, µs", size: 8, window: 1, ping_pong: true },
    Load { name: "8 B one by one, M/s", size: 8, window: 1, ping_pong: false },
    Load { name: "8 B, 32 in flight, M/s", size: 8, window: 32, ping_pong: false },
    Load { name: "3,000 B, 32, GB/s", size: 3000, window: 32, ping_pong: false },
    Load { name: "50,000 B, 8, GB/s", size: 50_000, window: 8, ping_pong: false },
    Load { name: "1 MiB, 4, GB/s", size: 1 << 20, window: 4, ping_pong: false },
];

impl Load {
    fn figure(self, seconds: f64) -> String {
        let figure = match self.size {
            _ if self.ping_pong => seconds * 1e6 / 2.,
            ..1000 => 1e-6 / seconds,
            size => size as f64 * 1e-9 / seconds,
        };
        format!("{figure:.*}", if figure < 10. { 2 } else { 1 })
    }
}

fn main() {
    if let Some(role) = peer::role() {
        let numbers: Vec<usize> = role.split(' ').map(|it| it.parse().unwrap()).collect();
        let (transport, load) = (TRANSPORTS[numbers[0]], LOADS[numbers[2]]);
        peer::pin(0);
        INTERFACES[numbers[1]].1(Side { transport, load, server: None });
        return;
    }
    for (t, transport) in TRANSPORTS.into_iter().enumerate() {
        let mut rows: Vec<_> = (INTERFACES.iter().enumerate())
            .filter(|(_, (name, _))| *name != TCP_STREAM || transport == "tcp")
            .filter(|(_, (name, _))| support::is_wanted(&[transport, name]))
            .map(|(i, (name, interface))| (i, name, *interface, LOADS.map(|_| Vec::new())))
            .collect();
        for (l, load) in (0..ROUNDS).flat_map(|_| LOADS.into_iter().enumerate()) {
            for (i, _, interface, times) in &mut rows {
                let (server, interface) = (Some(Peer::start(&format!("{t} {i} {l}"))), *interface);
                let client = std::thread::spawn(move || {
                    peer::pin(1);
                    interface(Side { transport, load, server })
                });
                times[l].push(client.join().unwrap());
            }
        }
        support::print_heading(&[&[transport][..], &LOADS.map(|load| load.name)].concat());
        for (_, name, _, times) in rows {
            let figures = LOADS.iter().zip(times).map(|(load, it)| load.figure(peer::median(it)));
            println!("| {name} | {} |", figures.collect::<Vec<_>>().join(" | "));
        }
        println!();
    }
}

struct Side {
    transport: &'static str,
    load: Load,
    /// Only the client has one.
    server: Option<Peer>,
}

impl Side {
    fn builder(&self) -> Builder {
        Builder::new().transports([self.transport])
    }

    fn worker(&self) -> ucp::Worker {
        self.builder().build().unwrap()
    }

    fn connect<M: Mode>(&mut self, worker: &GenericWorker<M>) -> Endpoint<M> {
        if let Some(server) = &mut self.server {
            let endpoint = worker.connect(server.address()).wait().unwrap();
            endpoint.tag_send(0, b"").wait().unwrap();
            return endpoint;
        }
        let listener = worker.listen(LOOPBACK).unwrap();
        announce(listener.local_addr());
        let endpoint = listener.accept().wait().unwrap();
        // A worker with no thread does nothing more until the first round, so the client must be through.
        endpoint.tag_recv(0).wait().unwrap();
        endpoint
    }

    fn buffers(&self) -> Vec<Vec<u8>> {
        vec![vec![1; self.load.size]; self.load.window]
    }

    async fn run(self, mut channel: impl Channel) -> f64 {
        let (legs, each) = match self.load.ping_pong {
            true => (u64::MAX, 1),
            false => (1, u64::MAX),
        };
        let Some(mut server) = self.server else {
            loop {
                let mut line = String::new();
                std::io::stdin().read_line(&mut line).unwrap();
                let Ok(count) = line.trim().parse::<u64>() else { return 0. };
                for _ in 0..count.min(legs) {
                    channel.receive(count.min(each)).await;
                    channel.send(1).await;
                }
            }
        };
        let mut rounds = peer::Rounds::default();
        while let Some(count) = rounds.next(&mut server) {
            for _ in 0..count.min(legs) {
                channel.send(count.min(each)).await;
                channel.receive(1).await;
            }
        }
        rounds.seconds_each()
    }
}

async fn library<M: Mode>(worker: GenericWorker<M>, mut side: Side, blocks: bool) -> f64 {
    let filled = || {
        let mut buffer = worker.alloc(side.load.size).unwrap();
        buffer.fill(1);
        buffer
    };
    let (sources, destination) = (vec![Bytes::from(filled()); side.load.window], filled());
    let channel = requests(side.connect(&worker), (blocks, Style::Plain), sources, destination);
    side.run(channel).await
}

async fn vectors(mut side: Side, blocks: bool, style: Style, fresh: bool) -> f64 {
    let endpoint = side.connect(&side.worker());
    let mut channel = requests(endpoint, (blocks, style), side.buffers(), vec![1; side.load.size]);
    channel.write = fresh.then_some(|source: &mut Vec<u8>, byte| source.fill(byte));
    side.run(channel).await
}

fn requests<S: Source, D: Destination, M: Mode>(
    endpoint: Endpoint<M>,
    (blocks, style): (bool, Style),
    sources: Vec<S>,
    destination: D,
) -> Requests<S, D, M> {
    let (sending, destination) = (Default::default(), Some(destination));
    Requests { endpoint, blocks, style, sources, write: None, sending, destination }
}

fn on_tokio(task: impl Future<Output = f64>) -> f64 {
    runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(task)
}

fn announce(address: SocketAddr) {
    println!("{address}");
}

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const LOOPBACK: &str = "127.0.0.1:0";
const ROUNDS: usize = 3;
