//! Links that lose packets or go down, and peers that stop or die, in the middle of transfers.

use std::thread;
use std::time::{Duration, Instant};

use ucp::{Builder, Error, ErrorKind, Outcome, Shared, Window};

use crate::every_request;
use crate::harness::case::{Build, Case, MIB};
use crate::harness::devices::Side::{Far, Near};
use crate::harness::host::Host;
use crate::harness::{Test, eventually, fails_as, pattern, until_caught};
use crate::lab::link::End;
use crate::lab::on_links;
use crate::lab::pair::{self, Party, contents};
use crate::lab::resources::Resources;

pub fn tests() -> Vec<Test> {
    on_links([
        case!(nothing_is_lost_on_links_that_lose_packets),
        case!(the_first_link_going_down_ends_every_request),
        case!(the_second_link_going_down_costs_only_the_puts_on_it),
        each_worker!(an_abort_on_a_dead_rail_ends_and_loses_no_message),
        case!(a_put_on_a_rail_that_an_abort_breaks_fails_and_is_settled),
        case!(a_peer_stopped_and_then_killed_on_a_slow_link_ends_every_request),
    ])
}

/// P5.1, S1, R1.
fn nothing_is_lost_on_links_that_lose_packets(case: &Case) {
    let [near, far] = pair::connect_with(case, impatient);
    let window = far.expose(MIB, 1);
    near.open_rails(&window.key());
    let losses = End::ALL.map(|end| end.impair("delay 1ms loss 0.7%"));
    let mut seeds = 2..;
    until_caught("a loss on each link", || {
        round(&near, &far, &window, seeds.next().unwrap()).unwrap();
        losses.chunks(2).all(|link| link.iter().any(|end| end.has_lost_packets()))
    });
}

/// P3.2, P3.3, P2.3, P4.2.
fn the_first_link_going_down_ends_every_request(case: &Case) {
    let (worker, host) = (impatient(case.builder()).build().unwrap(), Host::start(case, MIB));
    let endpoint = host.connect(&worker);
    pair::open_rails(Near, &endpoint, &host.key);
    let resources = Resources::watch();
    let receive = endpoint.tag_recv_into(9, case.buffer(&worker, MIB));
    let (outage, buffer) = thread::scope(|scope| {
        let outage = scope.spawn(|| End(0, Near).take_down());
        let step = |buffer, _| {
            // Only a path that is in use is found dead.
            endpoint.tag_send(8, "").detach();
            endpoint.get(&host.key, 0, buffer).wait()
        };
        let failure = (0..1000).try_fold(case.buffer(&worker, MIB), step).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost, "{failure}");
        (outage.join().unwrap(), pattern::fill(failure.into_buffer().unwrap(), 3))
    });
    fails_as(receive.wait(), ErrorKind::PeerLost);
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    for posted in every_request::post(case, &worker, &endpoint, &host.key, MIB) {
        fails_as((posted.wait)(), ErrorKind::PeerLost);
    }
    eventually("no queue pair is left", || (resources.queue_pairs() == 0).then_some(()));

    drop(outage);
    pair::open_rails(Near, &host.connect(&worker), &host.key);
    pattern::check(&buffer, 3, 0);
    drop((buffer, endpoint, worker));
    resources.assert_released();
}

/// R7, P2.4, P5.1, P4.2.
fn the_second_link_going_down_costs_only_the_puts_on_it(case: &Case) {
    let [near, far] = pair::connect_with(case, impatient);
    let (window, back) = (far.expose(MIB, 1), near.expose(MIB, 1));
    near.open_rails(&window.key());
    far.open_rails(&back.key());
    let resources = Resources::watch();
    let outage = thread::scope(|scope| {
        let outage = scope.spawn(|| End(1, Near).take_down());
        let mut seeds = 2..;
        until_caught("a whole round after the link went down", || {
            let was_down = outage.is_finished();
            let Err(error) = round(&near, &far, &window, seeds.next().unwrap()) else {
                return was_down;
            };
            assert_eq!((error.kind(), error.outcome()), (ErrorKind::PathLost, Outcome::Unknown));
            false
        });
        outage.join().unwrap()
    });
    round(&far, &near, &back, 4).unwrap();
    window.write(0, &pattern::bytes(MIB, 0)).unwrap();
    drop(outage);
    round(&far, &near, &back, 5).unwrap();
    pattern::check(&contents(&window), 0, 0);
    drop((window, back, near, far));
    resources.assert_released();
}

/// P2.1, P2.3, P2.4, T2. Messages and another get are stuck on the rail when it is replaced.
fn an_abort_on_a_dead_rail_ends_and_loses_no_message<M: Build>(case: &Case) {
    const SIZES: [usize; 4] = [MIB, 100, 600 << 10, 0];
    let (worker, host) = (case.worker::<M>(), Host::start(case, MIB));
    let endpoint = host.connect(&worker);
    pair::open_rails(Near, &endpoint, &host.key);
    let resources = Resources::watch();
    let hole = End(1, Far).impair("loss 100%");
    let [get, other] = [(); 2].map(|()| endpoint.get(&host.key, 0, case.buffer(&worker, MIB)));
    let post = |(tag, len)| {
        endpoint.tag_send(tag, case.filled(&worker, len, tag)).detach();
        endpoint.tag_recv(tag)
    };
    let echoes: Vec<_> = (0..).zip(SIZES).map(post).collect();
    eventually("the rail is stuck", || {
        while worker.progress() {}
        hole.has_lost_packets().then_some(())
    });
    let start = Instant::now();
    get.abort();
    let failure = get.wait().unwrap_err();
    println!("the abort of a get on a dead rail took {:?}", start.elapsed());
    assert_eq!(failure.kind(), ErrorKind::Aborted);
    let buffer = pattern::fill(failure.into_buffer().unwrap(), 3);
    drop(hole);
    pattern::check(&other.wait().unwrap(), Host::SEED, 0);
    for ((tag, len), echo) in (0..).zip(SIZES).zip(echoes) {
        assert!(echo.wait().unwrap()[..] == pattern::bytes(len, tag));
    }
    pair::open_rails(Near, &endpoint, &host.key);
    pattern::check(&buffer, 3, 0);
    // One for frames, and one for each rail and direction.
    eventually("the broken queue pair is gone", || (resources.queue_pairs() <= 5).then_some(()));
}

/// R7, P2.1, P3.1, A6.
fn a_put_on_a_rail_that_an_abort_breaks_fails_and_is_settled(case: &Case) {
    let [near, far] = pair::connect(case);
    let window = far.expose(MIB, 1);
    near.open_rails(&window.key());
    let [source, into] = [2, 0].map(|seed| near.filled(MIB, seed));
    let hole = End(1, Near).impair("loss 100%");
    let get = near.endpoint.get(&window.key(), 0, into);
    let put = near.endpoint.put(&window.key(), 0, source);
    eventually("the rail is stuck", || hole.has_lost_packets().then_some(()));
    let start = Instant::now();
    get.abort();
    fails_as(get.wait(), ErrorKind::Aborted);
    println!("the abort of a get beside a put on a dead rail took {:?}", start.elapsed());
    assert_eq!(fails_as(put.wait(), ErrorKind::PathLost).outcome(), Outcome::Unknown);
    near.endpoint.flush().wait().unwrap();
    window.write(0, &pattern::bytes(MIB, 3)).unwrap();
    drop(hole);
    round(&far, &near, &near.expose(MIB, 1), 4).unwrap();
    pattern::check(&near.endpoint.get(&window.key(), 0, vec![0; MIB]).wait().unwrap(), 3, 0);
}

/// P1.1, P3.2, P3.3, P4.2.
fn a_peer_stopped_and_then_killed_on_a_slow_link_ends_every_request(case: &Case) {
    let (worker, mut host) = (case.worker::<Shared>(), Host::start(case, MIB));
    let endpoint = host.connect(&worker);
    pair::open_rails(Near, &endpoint, &host.key);
    let resources = Resources::watch();
    assert!(resources.queue_pairs() >= 3 && !resources.registrations(0).is_empty());
    host.stop();
    // Each link takes seconds over its part of the get.
    let slow = [0, 1].map(|link| End(link, Far).impair("rate 1mbit"));
    let get = endpoint.get(&host.key, 0, case.buffer(&worker, MIB));
    let requests = every_request::post(case, &worker, &endpoint, &host.key, MIB);
    eventually("packets are held", || slow[1].holds_packets().then_some(()));
    host.kill();
    let failure = get.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::PeerLost, "{failure}");
    let buffer = pattern::fill(failure.into_buffer().unwrap(), 3);
    for posted in requests {
        if let Err(error) = (posted.wait)() {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        }
    }
    slow.into_iter().for_each(|link| link.drain());
    pattern::check(&buffer, 3, 0);
    drop((buffer, endpoint, worker));
    resources.assert_released();
}

/// Every kind of transfer at once. Only the put may fail, and its error is returned.
fn round(from: &Party, to: &Party, window: &Window, seed: u64) -> Result<(), Error> {
    const LEN: usize = MIB / 2;
    let (endpoint, key) = (&from.endpoint, window.key());
    window.write(LEN, &pattern::bytes(LEN, !seed)).unwrap();
    let put = endpoint.put(&key, 0, from.filled(LEN, seed));
    let get = endpoint.get(&key, LEN, from.filled(LEN, 0));
    endpoint.tag_send(1, from.filled(LEN, seed)).detach();
    endpoint.tag_send(1, pattern::bytes(100, seed)).detach();
    endpoint.stream_send(pattern::bytes(LEN / 4, seed)).detach();
    for len in [LEN, 100] {
        assert!(to.endpoint.tag_recv(1).wait().unwrap()[..] == pattern::bytes(len, seed));
    }
    pattern::check(&to.endpoint.stream_recv_exact(vec![0; LEN / 4]).wait().unwrap().0, seed, 0);
    pattern::check(&get.wait().unwrap(), !seed, 0);
    let (put, flush) = (put.wait(), endpoint.flush().wait());
    put?;
    flush.map(|()| pattern::check(&contents(window)[..LEN], seed, 0))
}

/// A path gives up within two seconds, and resends a lost packet after a quarter of one.
fn impatient(builder: Builder) -> Builder {
    builder.peer_timeout(Duration::from_secs(2))
}
