//! Every kind of traffic for a long time, while peers are stopped and killed and requests interrupted.
//!
//! It runs for two seconds, or for `SOAK_SECONDS`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::op::Operation;
use ucp::{Atomic, Buffer, Endpoint, Error, ErrorKind, Failure, Key, Request, Worker};

use crate::harness::case::{Case, MIB};
use crate::harness::census::{self, Census};
use crate::harness::host::{Host, ping};
use crate::harness::{Test, eventually, extra_time, heap, pattern};

pub fn tests() -> Vec<Test> {
    // That provider can hang when a peer is stopped.
    vec![case!(one_worker_outlasts_many_peers).only(|it| !it.has_provider("shm"))]
}

/// P2.1 to P2.4, P3.1, P3.2, P4.2, P5.1, P8.1. Each round has two peers, which end by being killed.
fn one_worker_outlasts_many_peers(case: &Case) {
    let (worker, start) = (case.worker(), Instant::now());
    let (mut baseline, mut highest, mut seed) = (None, [[0; 2]; 2], 0);
    let threads = census::threads();
    let length = extra_time().max(Duration::from_secs(2));
    while start.elapsed() < length || seed < 4 {
        eprint!("\rround {seed} ");
        round(case, &worker, &mut Rng::with_seed(seed));
        eventually("the endpoints have ended", || worker.endpoints().is_empty().then_some(()));
        while worker.tag_recv(ucp::TagPattern::ANY).test().is_some() {}
        while worker.am_recv(Host::ACTIVE).test().is_some() {}
        assert_eq!(worker.usage(), ucp::Usage::default());
        // libfabric keeps what dead peers have left, up to a limit.
        if !case.transport().is_fabric() {
            eventually("the clients' threads have gone", || {
                (census::threads() == threads).then_some(())
            });
            baseline.get_or_insert_with(Census::take).assert_restored();
        }
        let half = &mut highest[usize::from(start.elapsed() > length / 2 && seed >= 2)];
        *half = [half[0].max(heap::with_libraries()), half[1].max(census::memory("VmRSS"))];
        seed += 1;
    }
    let [done, failed] = TALLY.each_ref().map(|count| count.load(Relaxed));
    eprintln!(
        "\r{seed} rounds, {done} operations checked, {failed} ended early, {:?}",
        Census::take()
    );
    eprintln!("the most heap and resident bytes in each half: {highest:?}");
    assert!(done > 0 && failed > 0);
    // Pools of buffers fill up to their limits, at a pace that chance decides.
    assert!(highest[1][0] < highest[0][0] + 10 * MIB, "the heap grows");
}

fn round(case: &Case, worker: &Worker, random: &mut Rng) {
    let mut hosts = [(); 2].map(|()| Host::start(case, 8 + 2 * MAX_LEN));
    let watches = [(); 2].map(|()| Watch::default());
    // Library memory takes a mapping that stays.
    drop(worker.alloc(1));
    thread::scope(|scope| {
        for (host, Watch { steps, is_killed }) in hosts.iter().zip(&watches) {
            let (endpoint, random) = (host.connect(worker), random.fork());
            let mut client = Client { worker, endpoint, key: host.key, random, quiet: None };
            scope.spawn(move || {
                let error =
                    std::iter::repeat_with(|| client.step().map(|()| steps.fetch_add(1, Relaxed)))
                        .find_map(Result::err)
                        .unwrap();
                // A rail may fail before its endpoint does.
                let kinds = [ErrorKind::PeerLost, ErrorKind::PathLost];
                assert!(is_killed.load(Relaxed) && kinds.contains(&error.kind()), "{error:?}");
                assert_eq!(client.endpoint.closed().wait().kind(), ErrorKind::PeerLost);
            });
        }
        for (host, watch) in hosts.iter_mut().zip(&watches) {
            for _ in 0..random.u8(1..6) {
                watch.await_steps(random.u64(..case.scaled(300, 20)));
                host.stop();
                // The other peer's client goes on meanwhile, if there is one.
                _ = worker
                    .tag_recv(u64::MAX)
                    .timeout(Duration::from_micros(random.u64(..20_000)))
                    .wait();
                host.resume();
            }
            // Or the kill would end a request that hangs.
            watch.await_steps(2);
            if random.bool() {
                ping(&host.connect(worker));
                host.stop();
            }
            watch.is_killed.store(true, Relaxed);
            host.kill();
        }
    });
}

/// What a client and its peer's tormentor know of each other.
#[derive(Default)]
struct Watch {
    steps: AtomicU64,
    is_killed: AtomicBool,
}

impl Watch {
    fn await_steps(&self, count: u64) {
        let goal = self.steps.load(Relaxed) + count;
        eventually("the client has gone on", || (self.steps.load(Relaxed) >= goal).then_some(()));
    }
}

struct Client<'a> {
    worker: &'a Worker,
    endpoint: Endpoint,
    /// Of a counter, bytes that stay as they are, and bytes to put.
    key: Key,
    random: Rng,
    /// The last buffer that came back early, which nothing may write.
    quiet: Option<Buffer>,
}

impl Client<'_> {
    fn step(&mut self) -> Result<(), Error> {
        let len = self.random.usize(..=MAX_LEN) >> self.random.u32(..20);
        let (seed, endpoint, key) = (self.random.u64(..u64::MAX), self.endpoint.clone(), self.key);
        let (source, room) = (pattern::fill(self.buffer(len), seed), self.buffer(len));
        match self.random.u8(..6) {
            0 => {
                let Some(_) = self.transfer(endpoint.tag_send(seed, source))? else {
                    return Ok(());
                };
                // A receive that is interrupted gives its message back.
                let receive = self.interrupt(endpoint.tag_recv_into(seed, room));
                let result = receive.map(Request::wait);
                assert!(result.iter().flatten().all(|received| received.len == len));
                let echo = match self.settle(result.map(|it| it.map(|it| it.buffer)))? {
                    Some(echo) => echo,
                    None => endpoint.tag_recv(seed).wait()?.into_buffer(),
                };
                assert_eq!(echo.len(), len);
                pattern::check(&echo, seed, 0);
            }
            1 => {
                // An active message's echo has the same bytes, and may be that of one that was aborted.
                let send = endpoint.am_send(Host::ACTIVE, b"", pattern::fill(source, 0));
                if self.transfer(send)?.is_some() {
                    let parts = endpoint.am_recv(Host::ACTIVE).wait()?.recv().wait()?;
                    pattern::check(&parts[0], 0, 0);
                }
            }
            2 => {
                let send = endpoint.stream_send(source);
                // The bytes of a receive that is dropped go back to the stream.
                let dropped = endpoint.stream_recv_exact(self.buffer(len));
                (0..self.random.u8(..20)).for_each(|_| _ = self.worker.progress());
                drop(dropped);
                pattern::check(&endpoint.stream_recv_exact(room).wait()?.0, seed, 0);
                send.wait()?;
            }
            3 => {
                if let Some(bytes) = self.transfer(endpoint.get(&key, 8, room))? {
                    pattern::check(&bytes, Host::SEED, 8);
                }
            }
            4 => {
                let is_whole = self.transfer(endpoint.put(&key, 8 + MAX_LEN, source))?.is_some();
                endpoint.flush().wait()?;
                let bytes = endpoint.get(&key, 8 + MAX_LEN, room).wait()?;
                is_whole.then(|| pattern::check(&bytes, seed, 0));
            }
            _ => {
                let add = |amount| endpoint.fetch_atomic(&key, 0, Atomic::Add(amount)).wait();
                assert_eq!(add(seed)?.wrapping_add(seed), add(0)?);
            }
        }
        TALLY[0].fetch_add(1, Relaxed);
        Ok(())
    }

    fn buffer(&mut self, len: usize) -> Buffer {
        if self.random.bool() { self.worker.alloc(len).unwrap() } else { vec![0; len].into() }
    }

    /// The buffer, if the request succeeded although it may have been interrupted.
    fn transfer(
        &mut self,
        request: Request<ucp::op::Transfer<Buffer>>,
    ) -> Result<Option<Buffer>, Error> {
        let request = self.interrupt(request);
        self.settle(request.map(Request::wait))
    }

    fn interrupt<O: Operation>(&mut self, request: Request<O>) -> Option<Request<O>> {
        match self.random.u8(..8) {
            0 => return None,
            1 => request.abort(),
            2 | 3 => return Some(request.timeout(Duration::from_micros(self.random.u64(..500)))),
            _ => {}
        }
        Some(request)
    }

    fn settle(
        &mut self,
        result: Option<Result<Buffer, Failure<Buffer>>>,
    ) -> Result<Option<Buffer>, Error> {
        match result {
            Some(Ok(buffer)) => return Ok(Some(buffer)),
            Some(Err(it)) if matches!(it.kind(), ErrorKind::Aborted | ErrorKind::TimedOut) => {
                let reused = pattern::fill(it.into_buffer().unwrap(), REUSED);
                self.quiet.replace(reused).inspect(|old| pattern::check(old, REUSED, 0));
            }
            Some(Err(failure)) => return Err(failure.into()),
            None => {}
        }
        TALLY[1].fetch_add(1, Relaxed);
        Ok(None)
    }
}

/// The operations that were checked, and those that ended early.
static TALLY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
const MAX_LEN: usize = 2 * MIB;
const REUSED: u64 = u64::MAX;
