//! Timeouts at their defaults, mostly on virtual time.

use std::net::SocketAddr;
use std::time::Duration;

use ucp::transport::{Incoming, Network};
use ucp::{Access, Builder, ErrorKind, LocalWorker, WorkerAddress};
use ucp_sim::{Sim, Wiring};

use super::pair::{Pair, assert_takes, finish};
use crate::harness::case::{ANY_PORT, Case, MIB};
use crate::harness::{Test, fails_as, until_caught};

pub fn tests() -> Vec<Test> {
    let tests = [
        case!(a_connect_waits_so_long),
        case!(a_listener_waits_so_long_for_a_hello),
        case!(a_silent_address_has_so_long_a_head_start),
        case!(an_abort_waits_so_long_for_a_silent_rail),
        case!(a_dropped_worker_lingers_so_long),
        case!(a_waiter_spins_so_long),
    ];
    tests.map(Test::once).into()
}

/// N28.
fn a_connect_waits_so_long(_: &Case) {
    let (sim, workers) = workers::<2>();
    let listener = workers[1].listen(ANY_PORT).unwrap();
    let connect = workers[0].connect(listener.local_addr());
    assert_takes(Duration::from_secs(30), &sim, &workers, || connect.is_finished());
    fails_as(connect.wait(), ErrorKind::TimedOut);
}

/// N35.
fn a_listener_waits_so_long_for_a_hello(_: &Case) {
    let (sim, workers) = workers::<1>();
    let listener = workers[0].listen(ANY_PORT).unwrap();
    let socket = std::cell::RefCell::new(sim.host().dial(listener.local_addr()).unwrap());
    let has_news = || !matches!(socket.borrow_mut().peek(&mut Incoming::default()), Ok(false));
    assert_takes(Duration::from_secs(10), &sim, &workers, has_news);
}

/// N29.
fn a_silent_address_has_so_long_a_head_start(_: &Case) {
    let (sim, workers) = workers::<3>();
    let (silent, address) = (workers[2].listen(ANY_PORT).unwrap(), workers[1].address().unwrap());
    let SocketAddr::V4(first) = silent.local_addr() else { unreachable!() };
    let mut bytes = address.to_bytes();
    let entry = [&[2, 4][..], &first.ip().octets(), &first.port().to_le_bytes()].concat();
    bytes.splice(37..38, entry);
    let connect = workers[0].connect(WorkerAddress::from_bytes(&bytes).unwrap());
    assert_takes(Duration::from_millis(100), &sim, &workers[..2], || connect.is_finished());
    connect.wait().unwrap().force_close();
}

/// N33.
fn an_abort_waits_so_long_for_a_silent_rail(_: &Case) {
    for (beside_a_put, millis) in [(false, 50), (true, 1500)] {
        let (pair, sim) = Pair::simulated(Wiring::Rails { count: 1, enforces: true }, |it| it);
        let window = pair.workers[1].expose(vec![0; MIB], Access::ReadWrite).unwrap();
        let buffer = || finish(&pair.workers, pair.workers[0].register(vec![0; 32 << 10].into()));
        let (room, source) = (buffer().unwrap(), buffer().unwrap());
        let room = pair.finish(pair.near.get(&window.key(), 0, room)).unwrap();
        sim.stall(pair.near.local_addr().unwrap().ip(), true);
        let get = pair.near.get(&window.key(), 0, room);
        let _put = beside_a_put.then(|| pair.near.put(&window.key(), 0, source));
        pair.workers[0].progress();
        get.abort();
        assert_takes(Duration::from_millis(millis), &sim, &pair.workers, || get.is_finished());
        fails_as(get.wait(), ErrorKind::Aborted);
    }
}

/// N37.
fn a_dropped_worker_lingers_so_long(_: &Case) {
    let (sim, [near, far]) = workers();
    let connect = near.connect(far.address().unwrap());
    finish(&[near.clone(), far.clone()], connect).unwrap().tag_send(1, "unconfirmed").detach();
    let start = sim.now();
    drop(near);
    assert_eq!((sim.now() - start).as_millis() / 10, 500);
}

/// N38.
fn a_waiter_spins_so_long(case: &Case) {
    let sleeps = |spin| {
        let worker = case.builder().spin(spin).build_local().unwrap();
        let before = crate::harness::census::usage().0;
        fails_as(worker.tag_recv(1).timeout(Duration::from_millis(20)).wait(), ErrorKind::TimedOut);
        crate::harness::census::usage().0 > before
    };
    until_caught("a wait that only spins", || !sleeps(Duration::from_millis(21)));
    until_caught("a wait that goes to sleep", || sleeps(Duration::from_millis(18)));
}

fn workers<const N: usize>() -> (Sim, [LocalWorker; N]) {
    let sim = Sim::new(0);
    let workers = [(); N].map(|()| Builder::new().network(sim.host()).build_local().unwrap());
    (sim, workers)
}
