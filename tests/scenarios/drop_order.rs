//! Dropping and forgetting handles, at any stage and in any order.

use std::any::Any;
use std::sync::Barrier;
use std::time::Duration;
use std::{mem, thread};

use ucp::{
    Access, Buffer, Context, Endpoint, ErrorKind, GenericWorker, Key, Listener, Mode, Piece,
    Request, Shared, Window, WindowRange, op,
};

use crate::every_request;
use crate::harness::case::{ANY_PORT, Build, Case, MIB};
use crate::harness::census::{self, Census};
use crate::harness::child::{self, Child};
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, eventually, fails_as, heap, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(every_request_is_dropped_at_every_stage).each_memory(),
        each_worker!(every_request_is_forgotten_at_every_stage).each_memory(),
        each_worker!(handles_are_dropped_in_every_order),
        case!(handles_are_dropped_on_racing_threads).each_memory(),
        each_worker!(memory_stays_flat_as_windows_and_leases_come_and_go),
        each_worker!(dropping_a_listener_leaves_its_endpoints_working),
    ]
}

/// P1.1, P4.2.
fn every_request_is_dropped_at_every_stage<M: Build>(case: &Case) {
    let before = Census::take();
    abandon_requests::<M>(case, drop);
    before.assert_restored();
}

/// P1.4.
fn every_request_is_forgotten_at_every_stage<M: Build>(case: &Case) {
    abandon_requests::<M>(case, mem::forget);
    child::exit_unchecked();
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Connecting,
    PeerStopped,
    /// After this many of the requests have ended, the others being under way or ended and untaken.
    Moving(usize),
    Closing,
    PeerKilled,
}

fn abandon_requests<M: Build>(case: &Case, abandon: fn(Box<dyn Any>)) {
    use Stage::{Closing, Connecting, Moving, PeerKilled, PeerStopped};
    let len = case.scaled(3 * MIB / 2, 300 << 10);
    let mut host = Host::start(case, len);
    let moving = [0, 1, 3, 6].map(Moving);
    for stage in [&[Connecting, PeerStopped][..], &moving, &[Closing, PeerKilled]].concat() {
        // A stopped peer confirms nothing, which would hold the drop up for the whole linger.
        let worker = M::build(case.builder().linger(Duration::from_millis(10))).unwrap();
        let (listener, bystander) = (worker.listen(ANY_PORT).unwrap(), host.connect(&worker));
        let open = host.connect(&worker);
        let post_others = every_request::prepare_others(case, &worker, &open);
        host.stop();
        let connect = worker.connect(host.address);
        let endpoint = if stage == Connecting { connect.endpoint().unwrap() } else { open };
        let mut requests = every_request::post(case, &worker, &endpoint, &host.key, len);
        let window = worker.expose(case.buffer(&worker, len), Access::ReadWrite).unwrap();
        let into_window = worker.tag_recv_into(3, window.range(0, len).unwrap());
        endpoint.tag_send(3, case.buffer(&worker, len)).detach();
        let others = post_others();
        match stage {
            Connecting | PeerStopped => {}
            Moving(ended) => {
                host.resume();
                requests.drain(..ended).for_each(|posted| (posted.wait)().unwrap());
            }
            Closing => requests.push(every_request::plain("close", endpoint.close())),
            PeerKilled => host.kill(),
        }
        worker.progress();
        let waits = (connect, listener.accept(), listener.incoming(), worker.tag_recv(4));
        abandon(Box::new((requests, into_window, window.revoke(), waits, others)));

        // What was freed is probably handed out again, where a late write would show.
        let reused: Vec<_> = (0..8).map(|_| case.filled(&worker, len, 2)).collect();
        if stage != PeerKilled {
            host.resume();
            ping(&bystander);
        }
        drop((endpoint, bystander, listener, worker));
        reused.iter().for_each(|buffer| pattern::check(buffer, 2, 0));
    }
}

type Handles<M> = (
    Context,
    GenericWorker<M>,
    Listener<M>,
    Endpoint<M>,
    Window<M>,
    Request<op::ReceiveInto<WindowRange>, M>,
);

/// Each kind of handle, with traffic running in both directions.
fn busy_handles<M: Build>(case: &Case, host: &Host) -> Handles<M> {
    let context = Context::new();
    let worker = M::build(case.builder().context(&context).spin(Duration::ZERO)).unwrap();
    let listener = worker.listen(ANY_PORT).unwrap();
    let endpoint = worker.connect(host.address).wait().unwrap();
    let window = worker.expose(case.buffer(&worker, TRAFFIC), Access::ReadWrite).unwrap();
    let request = endpoint.tag_recv_into(1, window.range(0, TRAFFIC).unwrap());
    let buffer = || -> Buffer { case.buffer(&worker, TRAFFIC) };
    endpoint.tag_send(1, buffer()).detach();
    endpoint.stream_send(buffer()).detach();
    endpoint.get(&host.key, 0, buffer()).detach();
    (context, worker, listener, endpoint, window, request)
}

macro_rules! boxed {
    ($handles:expr, $any:ty) => {{
        let (a, b, c, d, e, f) = $handles;
        let all: [Box<$any>; 6] =
            [Box::new(a), Box::new(b), Box::new(c), Box::new(d), Box::new(e), Box::new(f)];
        Vec::from(all)
    }};
}

/// P4.1, P4.2.
fn handles_are_dropped_in_every_order<M: Build>(case: &Case) {
    let host = Host::start(case, TRAFFIC);
    let before = Census::take();
    // The step shares no factor with the number of orders, so each handle goes first and last.
    for mut order in (0..(1..=6).product::<usize>()).step_by(case.churn(1, 43)) {
        let mut handles = boxed!(busy_handles::<M>(case, &host), dyn Any);
        while let left @ 1.. = handles.len() {
            drop(handles.remove(order % left));
            order /= left;
        }
    }
    before.assert_restored();
}

/// P4.1, P4.2.
fn handles_are_dropped_on_racing_threads(case: &Case) {
    let host = Host::start(case, TRAFFIC);
    let before = Census::take();
    for _ in 0..case.churn(60, 5) {
        let mut handles = boxed!(busy_handles::<Shared>(case, &host), dyn Send);
        fastrand::shuffle(&mut handles);
        let start = &Barrier::new(handles.len());
        thread::scope(|scope| {
            for handle in handles {
                scope.spawn(move || drop((start.wait(), handle)));
            }
        });
        before.assert_restored();
    }
}

/// P1.2, P8.1, E3. The sanitizer keeps freed memory, so this counts live allocations and shared pages.
fn memory_stays_flat_as_windows_and_leases_come_and_go<M: Build>(case: &Case) {
    // On a busy machine, a waiter that spins can lose a time slice in each round.
    let worker = M::build(case.builder().spin(Duration::ZERO)).unwrap();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&M::build(case.builder().spin(Duration::ZERO)).unwrap());
        let round = || {
            let keys = endpoint.tag_recv(1).wait().unwrap();
            let piece = |key| Piece::new(&Key::from_bytes(key).unwrap(), 0, 4096);
            let batch = keys.chunks(Key::ENCODED_LEN).take(2).map(piece).collect();
            endpoint.get_batch(&batch, vec![0; 2 * 4096]).wait().unwrap();
            endpoint.tag_send(1, "").wait().unwrap();
        };
        if case.transport().is_rdma() {
            // An emulator has no time to fill this side's cache of 4,096 keys.
            (0..2 * rounds(case)).for_each(|_| round());
        } else {
            assert_flat(case, round);
        }
    });
    let pool = worker.expose(worker.alloc(8192).unwrap(), Access::Read).unwrap();
    let lasting = pool.lease([0..1, 2..3], Access::Read).unwrap();
    assert_flat(case, || {
        let window = worker.expose(worker.alloc(4096).unwrap(), Access::Read).unwrap();
        let start = fastrand::usize(..4096);
        let lease = pool.lease([start..start + 4000, 0..96], Access::Read).unwrap();
        lease.expire_after(Duration::from_secs(3600));
        drop((lease.ended(), lasting.ended()));
        // With the padding, the first run touches every page of a shm ring.
        endpoint
            .tag_send(1, [window.key().to_bytes(), lease.key().to_bytes(), vec![0; 256]])
            .wait()
            .unwrap();
        endpoint.tag_recv(1).wait().unwrap();
        window.revoke().wait().unwrap();
    });
    endpoint.closed().wait();
    child.finish();
}

/// A multiple of the keys that an endpoint remembers, so that it has as many after each run.
fn rounds(case: &Case) -> usize {
    case.scaled(4096, 100)
}

/// Under 16 bytes may stay behind from each round, after enough rounds to fill every cache.
fn assert_flat(case: &Case, mut round: impl FnMut()) {
    let rounds = rounds(case);
    let mut run = || {
        (0..rounds).for_each(|_| round());
        heap::live_bytes() + census::memory("RssShmem")
    };
    let (before, after) = (run(), run());
    assert!(after < before + 16 * rounds, "it grew from {before} to {after} bytes");
}

/// P4.4.
fn dropping_a_listener_leaves_its_endpoints_working<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let listener = worker.listen(ANY_PORT).unwrap();
    let client = Child::spawn(case, |case| {
        let (worker, address) = (case.worker::<Shared>(), child::hear::<String>());
        let endpoint = worker.connect(&address).wait().unwrap();
        let send = endpoint.stream_send(case.filled(&worker, case.scaled(16, 10) * MIB, 2));
        fails_as(worker.connect(&address).wait(), ErrorKind::Rejected);
        send.wait().unwrap();
    });
    client.tell(listener.local_addr());
    let endpoint = listener.accept().wait().unwrap();
    let receive = endpoint.stream_recv_exact(vec![0; case.scaled(16, 10) * MIB]);
    leave_one_waiting(&worker, &listener);
    drop((listener, worker));
    pattern::check(&receive.wait().unwrap().0, 2, 0);
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::Closed);
    client.finish();
}

/// Returns once a connection is waiting to be accepted (A10).
fn leave_one_waiting<M: Mode>(worker: &GenericWorker<M>, listener: &Listener<M>) {
    let accept = listener.accept();
    eventually("a connection waits", || {
        worker.progress();
        accept.is_finished().then_some(())
    });
}

/// Over every transport's eager limit.
const TRAFFIC: usize = 65 << 10;
