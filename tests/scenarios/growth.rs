//! Ten times the work takes no more than ten times the memory. `benches/growth.rs` has the times.

use ucp::{Local, Shared, TagPattern};

use crate::harness::case::{Case, MIB};
use crate::harness::host::{Host, ping};
use crate::harness::{Test, heap, pattern};

pub fn tests() -> Vec<Test> {
    let tests = [case!(with_endpoints), case!(with_queue_depth), case!(with_message_size)];
    let mut tests = Vec::from(tests.map(|test| test.only(|it| !it.is_rdma() && !it.is_fabric())));
    tests.push(case!(very_many_messages_are_given_back_in_any_order).once());
    tests.push(case!(requests_that_have_ended_leave_nothing).once());
    tests
}

/// P8.1.
fn with_endpoints(case: &Case) {
    assert_linear(100, |count| {
        let worker = case.worker::<Shared>();
        let address = worker.address().unwrap();
        let endpoints: Vec<_> =
            (0..count / 2).map(|_| worker.connect(&address).wait().unwrap()).collect();
        endpoints.iter().for_each(|endpoint| endpoint.tag_send(1, "hello").detach());
        endpoints.iter().for_each(|_| drop(worker.tag_recv(1).wait().unwrap()));
        assert_eq!(worker.usage().open_endpoints, count);
    });
}

/// T7, B2.
fn with_queue_depth(case: &Case) {
    let host = Host::start(case, 8);
    assert_linear(2000, |depth| {
        let endpoint = host.connect(&case.worker::<Shared>());
        let post = |tag| {
            let receive = endpoint.tag_recv(TagPattern::masked(tag, u32::MAX.into()));
            (receive, endpoint.get(&host.key, 0, vec![0; 8]))
        };
        let requests: Vec<_> = (0..depth as u64).map(post).collect();
        (0..depth as u64).rev().for_each(|tag| endpoint.tag_send(tag, "").detach());
        for (receive, get) in requests {
            receive.wait().unwrap();
            get.wait().unwrap();
        }
    });
}

/// P8.1. The bytes are the caller's, so the library needs no more for a longer message.
fn with_message_size(case: &Case) {
    let host = Host::start(case, 0);
    let endpoint = host.connect(&case.worker::<Shared>());
    let (source, room) = (pattern::bytes(160 * MIB, 1), vec![0; 160 * MIB]);
    heap::within(4 * MIB, || {
        let (send, receive) = (endpoint.tag_send(1, source), endpoint.tag_recv_into(1, room));
        pattern::check(&receive.wait().unwrap().buffer, 1, 0);
        drop(send.wait().unwrap());
    });
    ping(&endpoint);
}

/// A2, T7. If each had to search for its place, this would not end before the watchdog does.
fn very_many_messages_are_given_back_in_any_order(case: &Case) {
    const COUNT: u64 = 600_000;
    let worker = case.worker::<Local>();
    let near = worker.connect(worker.address().unwrap()).wait().unwrap();
    let mut receives: Vec<_> = (0..COUNT).map(|_| worker.tag_recv(TagPattern::ANY)).collect();
    (0..COUNT).for_each(|tag| _ = near.tag_send(tag, "").wait().unwrap());
    near.flush().wait().unwrap();
    fastrand::Rng::with_seed(0).shuffle(&mut receives);
    for receive in receives {
        drop(receive);
        worker.try_tag_probe(TagPattern::ANY).unwrap();
    }
    assert!((0..COUNT).all(|tag| worker.tag_recv(TagPattern::ANY).wait().unwrap().tag() == tag));
}

/// P8.1. An endpoint's list of requests has one at its front that never ends.
fn requests_that_have_ended_leave_nothing(case: &Case) {
    let worker = case.worker::<Local>();
    let endpoint = worker.connect(worker.address().unwrap()).wait().unwrap();
    let _oldest = endpoint.tag_recv(0);
    heap::within(64 << 10, || (1..100_000).for_each(|tag| drop(endpoint.tag_recv(tag))));
}

/// Tables double as they grow, so one may be up to twice as full as another.
#[track_caller]
fn assert_linear(usual: usize, work: impl Fn(usize)) {
    let [small, large] = [usual, 10 * usual].map(|size| heap::growth(|| work(size)));
    assert!(large < 20 * small, "the heap grew by {small} bytes, and then by {large}");
}
