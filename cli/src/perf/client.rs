//! The side that chooses the settings and holds the clock.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ucp::{Endpoint, GenericWorker, Local, LocalWorker, Mode};

use super::counts::{BothSides, Counts};
use super::handshake::{self, Handshake};
use super::link::Link;
use super::meter::{Figures, Meter, Observer, Stage};
use super::payload::Payload;
use super::settings::{Settings, Threading};
use super::threads::{self, Member};
use super::workload::{self, Driver};

#[derive(Clone, Copy)]
pub struct Plan {
    pub settings: Settings,
    pub length: Length,
    /// None leaves the choice to the library.
    pub transport: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// With a `limit`, there are no more iterations than a trial says will fit in it. The warm-up
    /// is at most a tenth of them, and includes the trial.
    Counted {
        warmup: u64,
        iterations: u64,
        limit: Option<Duration>,
    },
    Timed {
        warmup: Duration,
        run: Duration,
    },
}

/// `observer` makes one for each thread. The figures and the counts are those of all together.
pub fn run<O: Observer>(
    server: impl ToSocketAddrs,
    plan: Plan,
    observer: impl Fn(usize) -> O + Send + Sync + 'static,
) -> Result<(Figures, Option<BothSides>)> {
    let server = Server::at(server)?;
    let results = threads::run(plan.settings.threads, move |member| {
        let builder = match plan.transport {
            Some(name) => member.builder().transports([name]),
            None => member.builder(),
        };
        let observer = &mut observer(member.index);
        match plan.settings.threading {
            Threading::Single => run_on(builder.build_local()?, member, &server, &plan, observer),
            Threading::Multi => run_on(builder.build()?, member, &server, &plan, observer),
        }
    })?;
    let (figures, counts): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    Ok((Figures::of_all(&figures), counts.into_iter().flatten().reduce(BothSides::plus)))
}

/// Connects to a server without using up its run, and gives the endpoint to `look`.
pub fn probe<T>(
    worker: &LocalWorker,
    server: impl ToSocketAddrs,
    look: impl FnOnce(&Endpoint<Local>) -> T,
) -> Result<T> {
    let (handshake, address) = Server::at(server)?.dial()?;
    handshake.propose(None)?;
    let endpoint = worker.connect(address).wait()?;
    let seen = look(&endpoint);
    endpoint.close().wait()?;
    // The server is listening again by then.
    handshake.await_end();
    Ok(seen)
}

fn run_on<M: Mode>(
    worker: GenericWorker<M>,
    member: &Member,
    server: &Server,
    plan: &Plan,
    observer: &mut dyn Observer,
) -> Result<(Figures, Option<BothSides>)> {
    let Plan { settings, length, .. } = *plan;
    let endpoint = worker.connect(server.address_for(member, &settings)?).wait()?;

    Link::new(worker, endpoint, settings).run(|link| {
        if member.index == 0 {
            observer.connected()?;
        }
        let payload = Payload::new(link)?;
        let driver = workload::driver(link, &payload)?;
        let mut rounds = Rounds { link, driver, done: 0, start: Counts::default() };
        let mut meter = Meter::new(&settings, Stage::WarmUp, observer);
        let figures = match length {
            Length::Counted { warmup, mut iterations, limit } => {
                if let Some(limit) = limit {
                    let fitting = rounds.trial(iterations, &mut meter)? * limit.as_secs_f64();
                    let all = member.exchange(fitting.ceil() as u64);
                    iterations = all.into_iter().fold(iterations, u64::min);
                }
                rounds.once(warmup.min(iterations / 10).saturating_sub(rounds.done), &mut meter)?;
                member.meet();
                let mut meter = Meter::new(&settings, Stage::Run, observer);
                rounds.once(iterations, &mut meter)?;
                meter.figures()
            }
            Length::Timed { warmup, run } => {
                let count = rounds.repeat_for(warmup, settings.outstanding as u64, &mut meter)?;
                member.meet();
                let mut meter = Meter::new(&settings, Stage::Run, observer);
                rounds.repeat_for(run, count, &mut meter)?;
                meter.figures()
            }
        };
        Ok((figures, rounds.end()?))
    })
}

struct Server {
    addresses: Vec<SocketAddr>,
    /// The handshake, which must stay open until all have connected, and where each thread goes.
    agreed: OnceLock<(Handshake, Vec<SocketAddr>)>,
}

impl Server {
    fn at(server: impl ToSocketAddrs) -> Result<Self> {
        let addresses = server.to_socket_addrs().context("cannot look up the server")?.collect();
        Ok(Self { addresses, agreed: OnceLock::new() })
    }

    /// The first thread shakes hands for all.
    fn address_for(&self, member: &Member, settings: &Settings) -> Result<SocketAddr> {
        if member.index == 0 {
            let (handshake, first) = self.dial()?;
            let mut addresses = vec![first; settings.threads];
            for (address, port) in addresses[1..].iter_mut().zip(handshake.propose(Some(settings))?)
            {
                address.set_port(port);
            }
            self.agreed.get_or_init(|| (handshake, addresses));
        }
        Ok(self.agreed.wait().1[member.index])
    }

    fn dial(&self) -> Result<(Handshake, SocketAddr)> {
        let mut failure = anyhow!("the server's name has no address");
        for address in &self.addresses {
            match TcpStream::connect_timeout(address, handshake::TIMEOUT) {
                Ok(socket) => return Ok((Handshake::new(socket)?, *address)),
                Err(error) => failure = anyhow!("cannot reach a server at {address}: {error}"),
            }
        }
        Err(failure)
    }
}

/// The server learns each round's count beforehand, so nothing but payloads moves during it.
struct Rounds<'a, M: Mode> {
    link: &'a Link<M>,
    driver: Driver<'a>,
    done: u64,
    /// As the last round began.
    start: Counts,
}

impl<M: Mode> Rounds<'_, M> {
    fn once(&mut self, count: u64, meter: &mut Meter) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.start = Counts::of(self.link);
        self.link.request_round(count)?;
        self.link.await_signal()?;
        let round = self.done..self.done + count;
        self.done = round.end;
        meter.start(count);
        (self.driver)(round, meter)
    }

    /// Ends the run, and returns the counts of its last round if the settings ask for them.
    fn end(&self) -> Result<Option<BothSides>> {
        let client = Counts::of(self.link).since(&self.start);
        self.link.request_round(0)?;
        let server = self.link.settings.counters.then(|| self.link.peer_counts()).transpose()?;
        Ok(server.map(|server| BothSides { client, server }))
    }

    /// Runs ever longer rounds, which are a small part of `iterations`, and returns the most
    /// iterations per second that any of them reached.
    fn trial(&mut self, iterations: u64, meter: &mut Meter) -> Result<f64> {
        let (deadline, mut count, mut best) = (Instant::now() + TRIAL_TIME, 1, 0_f64);
        loop {
            let start = Instant::now();
            self.once(count, meter)?;
            best = best.max(count as f64 / start.elapsed().as_secs_f64());
            count *= 2;
            // The first round pays for whatever is set up on first use.
            if count > 2 && (self.done + count > iterations / 100 || Instant::now() >= deadline) {
                return Ok(best);
            }
        }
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

const TRIAL_TIME: Duration = Duration::from_millis(250);
/// Long enough that filling and draining the pipe hardly count.
const SHORTEST_ROUND: Duration = Duration::from_millis(20);
