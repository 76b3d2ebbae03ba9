//! Transfers that are released in flight, whatever the peer is doing.

use std::thread;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use ucp::{
    Access, Buffer, Endpoint, ErrorKind, Failure, Outcome, Request, Shared, WindowRange, op,
};

use crate::harness::case::{Build, Case, MIB};
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, child, eventually, fails_as, pattern, until_caught};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(an_aborted_read_gives_back_quiet_buffers).each_memory(),
        each_worker!(a_dropped_read_leaves_its_memory_alone).each_memory(),
        case!(a_read_is_aborted_from_another_thread).each_memory(),
        case!(a_read_is_dropped_on_another_thread).each_memory(),
        each_worker!(a_deadline_ends_a_read_from_a_stopped_peer),
        each_worker!(a_message_aborted_mid_transfer_never_has_later_bytes).each_memory(),
        each_worker!(a_stream_send_aborted_mid_transfer_never_has_later_bytes).each_memory(),
    ]
}

type Get<M> = Request<op::Transfer<Buffer>, M>;
type Got = Result<Buffer, Failure<Buffer>>;

/// P2.1, P2.3, P2.4, A5.
fn an_aborted_read_gives_back_quiet_buffers<M: Build>(case: &Case) {
    release_a_read::<M>(case, |gets| {
        gets.iter().rev().for_each(Request::abort);
        // A device has to give up the pieces that it has, which needs nothing of the peer.
        assert!(case.transport().is_rdma() || gets.iter().all(Request::is_finished));
        gets.into_iter().map(Request::wait).collect()
    });
}

/// P1.1, P1.2, A5.
fn a_dropped_read_leaves_its_memory_alone<M: Build>(case: &Case) {
    release_a_read::<M>(case, |_| Vec::new());
}

/// P2.1, P2.3.
fn a_read_is_aborted_from_another_thread(case: &Case) {
    release_a_read::<Shared>(case, |gets| {
        let handles: Vec<_> = gets.iter().map(Request::abort_handle).collect();
        thread::scope(|scope| {
            scope.spawn(|| handles.iter().rev().for_each(|handle| handle.abort()));
            gets.into_iter().map(Request::wait).collect()
        })
    });
}

/// P1.1, P4.1.
fn a_read_is_dropped_on_another_thread(case: &Case) {
    release_a_read::<Shared>(case, |gets| {
        thread::spawn(|| gets.into_iter().rev().for_each(drop)).join().unwrap();
        Vec::new()
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Running,
    Stopped,
    Killed,
}

/// Starts a read of 64 MiB, or less on verbs, in 64 pieces, and has `release` end it once the first has landed.
/// `release` returns the results of the others, or nothing if it dropped them.
fn release_a_read<M: Build>(case: &Case, release: impl Fn(Vec<Get<M>>) -> Vec<Got>) {
    let (worker, mut peer, len) = (case.worker::<M>(), None, case.scaled(MIB, MIB / 8));
    for fate in [Fate::Running, Fate::Stopped, Fate::Killed] {
        until_caught(&format!("the read in flight with the peer {fate:?}"), || {
            let host = peer.get_or_insert_with(|| Host::start(case, 64 * len));
            let (endpoint, key) = (host.connect(&worker), host.key);
            let mut whole = case.buffer(&worker, 64 * len);
            // Nothing can land before all the pieces are posted.
            host.stop();
            let get = |piece| endpoint.get(&key, piece * len, whole.split_to(len).unwrap());
            let mut gets: Vec<_> = (0..64).map(get).collect();
            drop(whole);
            host.resume();
            pattern::check(&gets.remove(0).wait().unwrap(), Host::SEED, 0);
            match fate {
                Fate::Running => {}
                Fate::Stopped => host.stop(),
                Fate::Killed => host.signal(Signal::KILL),
            }
            let in_flight = !gets.iter().all(Request::is_finished);
            let results = release(gets);
            let caught = in_flight && (results.is_empty() || results.iter().any(Result::is_err));

            let mut buffers: Vec<_> =
                results.into_iter().zip(1..).map(piece_of(fate, len)).collect();
            if buffers.is_empty() {
                // The allocator is likely to hand out the memory that was just freed.
                buffers.push(case.buffer(&worker, 64 * len));
            }
            let buffers: Vec<_> = buffers.into_iter().map(|it| pattern::fill(it, LATER)).collect();
            if fate == Fate::Killed {
                assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
                peer = None;
            } else {
                host.resume();
                let again = endpoint.get(&key, 5, case.buffer(&worker, 2 * MIB)).wait();
                pattern::check(&again.unwrap(), Host::SEED, 5);
                ping(&endpoint);
            }
            buffers.iter().for_each(|buffer| pattern::check(buffer, LATER, 0));
            caught
        });
    }
}

/// Checks the result of a numbered piece, and returns its buffer.
fn piece_of(fate: Fate, len: usize) -> impl Fn((Got, usize)) -> Buffer {
    move |(result, piece)| {
        let result = result.inspect(|got| pattern::check(got, Host::SEED, piece * len));
        let buffer = result.unwrap_or_else(|failure| {
            let lost = fate == Fate::Killed && failure.kind() == ErrorKind::PeerLost;
            assert!(lost || failure.kind() == ErrorKind::Aborted, "{failure}");
            failure.into_buffer().unwrap()
        });
        assert_eq!(buffer.len(), len);
        buffer
    }
}

/// P2.2, P2.3, P2.4.
fn a_deadline_ends_a_read_from_a_stopped_peer<M: Build>(case: &Case) {
    let (worker, host) = (case.worker::<M>(), Host::start(case, 8 * MIB));
    let endpoint = host.connect(&worker);
    host.stop();
    let get = endpoint.get(&host.key, 0, vec![0; 8 * MIB]).timeout(Duration::from_millis(20));
    let (error, buffer) = get.wait().unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    let buffer = pattern::fill(buffer.unwrap(), LATER);
    host.resume();
    let again = endpoint.get(&host.key, 0, vec![0; 8 * MIB]).wait().unwrap();
    pattern::check(&again, Host::SEED, 0);
    pattern::check(&buffer, LATER, 0);
}

/// P2.3, P5.1, A1. The worker that varies is the receiver's.
fn a_message_aborted_mid_transfer_never_has_later_bytes<M: Build>(case: &Case) {
    let receiver = |case: &Case| {
        receive_with_a_stop::<M>(case, |endpoint, range, stop| {
            let receive = endpoint.tag_recv_into(DATA, range);
            stop();
            receive.wait().map(|received| received.len).unwrap_or_else(|failure| {
                assert_eq!(failure.kind(), ErrorKind::AbortedByPeer, "{failure}");
                0
            })
        });
    };
    abort_a_send(case, receiver, |endpoint, source| endpoint.tag_send(DATA, source));
}

/// P2.3, A3. The worker that varies is the receiver's.
fn a_stream_send_aborted_mid_transfer_never_has_later_bytes<M: Build>(case: &Case) {
    let receiver = |case: &Case| {
        receive_with_a_stop::<M>(case, |endpoint, range, stop| {
            let receive = endpoint.stream_recv_exact(range);
            stop();
            match receive.wait() {
                Ok((_, len)) => len,
                failed => match fails_as(failed, ErrorKind::AbortedByPeer).outcome() {
                    Outcome::Partial(len) => len,
                    _ => 0,
                },
            }
        });
    };
    abort_a_send(case, receiver, Endpoint::stream_send);
}

fn abort_a_send(case: &Case, receiver: child::Role, send: fn(&Endpoint, Buffer) -> Get<Shared>) {
    let (worker, len) = (case.worker::<Shared>(), sent(case));
    until_caught("the send in flight", || {
        let (child, endpoint) = connect_child(case, &worker, receiver);
        let send = send(&endpoint, case.filled(&worker, len, EARLIER));
        child.await_stop();
        send.abort();
        let (outcome, source) = match send.wait() {
            Ok(source) => (Outcome::Partial(len), source),
            Err(failure) => (failure.outcome(), failure.into_buffer().unwrap()),
        };
        let _source = pattern::fill(source, LATER);
        child.resume();
        let delivered: usize = child.hear();
        match outcome {
            Outcome::Withdrawn => assert_eq!(delivered, 0),
            Outcome::Partial(sent) => assert_eq!(delivered, sent),
            _ => assert!(delivered == 0 || delivered == len),
        }
        endpoint.tag_send(DATA, "the endpoint survives").wait().unwrap();
        child.finish();
        delivered < len
    });
}

/// `receive` is given a function that stops this process once bytes are landing, and returns how many
/// were delivered. With a progress thread, the stop is likely to come in the middle of a copy.
fn receive_with_a_stop<M: Build>(
    case: &Case,
    receive: impl FnOnce(&Endpoint<M>, WindowRange, &dyn Fn()) -> usize,
) {
    let worker = case.worker::<M>();
    let window = worker.expose(case.buffer(&worker, sent(case)), Access::Write).unwrap();
    let endpoint = accept_parent(&worker);
    let stop = || {
        eventually("bytes land", || {
            let mut byte = [0];
            window.read(2 * MIB, &mut byte).unwrap();
            if !M::HAS_THREAD {
                worker.progress();
            }
            (byte != [0]).then_some(())
        });
        kill_process(getpid(), Signal::STOP).unwrap();
    };
    let delivered = receive(&endpoint, window.range(0, sent(case)).unwrap(), &stop);
    pattern::check(&window.revoke().wait().unwrap()[..delivered], EARLIER, 0);
    child::tell(delivered);
    assert_eq!(&endpoint.tag_recv(DATA).wait().unwrap()[..], b"the endpoint survives");
}

fn sent(case: &Case) -> usize {
    case.scaled(32, 10) * MIB
}

const DATA: u64 = 1;
/// The patterns of a buffer before and after it has come back.
const EARLIER: u64 = 2;
const LATER: u64 = 3;
