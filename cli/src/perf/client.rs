//! The side that chooses the settings and holds the clock.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ucp::{Builder, GenericWorker, Mode};

use super::handshake::{self, Handshake};
use super::link::Link;
use super::meter::{Figures, Meter, Observer, Stage};
use super::payload::Payload;
use super::settings::{Settings, Threading};
use super::workload::{self, Driver};

pub struct Plan {
    pub settings: Settings,
    pub length: Length,
    /// None leaves the choice to the library.
    pub transport: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    Counted { warmup: u64, iterations: u64 },
    Timed { warmup: Duration, run: Duration },
}

pub fn run(
    server: impl ToSocketAddrs,
    plan: &Plan,
    observer: &mut dyn Observer,
) -> Result<Figures> {
    let builder = match plan.transport {
        Some(name) => Builder::new().transports([name]),
        None => Builder::new(),
    };
    match plan.settings.threading {
        Threading::Single => run_on(builder.build_local()?, server, plan, observer),
        Threading::Multi => run_on(builder.build()?, server, plan, observer),
    }
}

fn run_on<M: Mode>(
    worker: GenericWorker<M>,
    server: impl ToSocketAddrs,
    plan: &Plan,
    observer: &mut dyn Observer,
) -> Result<Figures> {
    let Plan { settings, length, .. } = *plan;
    let (handshake, address) = dial(server)?;
    handshake.propose(&settings)?;
    let endpoint = worker.connect(address).wait()?;

    Link::new(worker, endpoint, settings).run(|link| {
        observer.connected()?;
        let payload = Payload::new(link)?;
        let mut rounds = Rounds { link, driver: workload::driver(link, &payload)?, done: 0 };
        let figures = match length {
            Length::Counted { warmup, iterations } => {
                rounds.once(warmup, &mut Meter::new(&settings, Stage::WarmUp, observer))?;
                let mut meter = Meter::new(&settings, Stage::Run, observer);
                rounds.once(iterations, &mut meter)?;
                meter.figures()
            }
            Length::Timed { warmup, run } => {
                let mut meter = Meter::new(&settings, Stage::WarmUp, observer);
                let count = rounds.repeat_for(warmup, 1, &mut meter)?;
                let mut meter = Meter::new(&settings, Stage::Run, observer);
                rounds.repeat_for(run, count, &mut meter)?;
                meter.figures()
            }
        };
        link.request_round(0)?;
        Ok(figures)
    })
}

fn dial(server: impl ToSocketAddrs) -> Result<(Handshake, SocketAddr)> {
    let mut failure = anyhow!("the server's name has no address");
    for address in server.to_socket_addrs().context("cannot look up the server")? {
        match TcpStream::connect_timeout(&address, handshake::TIMEOUT) {
            Ok(socket) => return Ok((Handshake::new(socket)?, address)),
            Err(error) => failure = anyhow!("cannot reach a server at {address}: {error}"),
        }
    }
    Err(failure)
}

/// The server learns each round's count beforehand, so nothing but payloads moves during it.
struct Rounds<'a, M: Mode> {
    link: &'a Link<M>,
    driver: Driver<'a>,
    done: u64,
}

impl<M: Mode> Rounds<'_, M> {
    fn once(&mut self, count: u64, meter: &mut Meter) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.link.request_round(count)?;
        self.link.await_signal()?;
        let round = self.done..self.done + count;
        self.done = round.end;
        meter.start(count);
        (self.driver)(round, meter)
    }

    /// Runs short rounds until the time is up, and returns the count that they settled on.
    fn repeat_for(&mut self, time: Duration, mut count: u64, meter: &mut Meter) -> Result<u64> {
        let deadline = Instant::now() + time;
        loop {
            let start = Instant::now();
            self.once(count, meter)?;
            if start.elapsed() < SHORTEST_ROUND {
                count *= 2;
            }
            if Instant::now() >= deadline {
                return Ok(count);
            }
        }
    }
}

/// Long enough that filling and draining the pipe hardly count.
const SHORTEST_ROUND: Duration = Duration::from_millis(20);
