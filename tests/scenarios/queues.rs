//! What a completion queue costs once it has warmed up.

use std::time::Duration;

use ucp::{CompletionQueue, Endpoint, Mode, Queued};

use crate::harness::case::{ANY_PORT, Build, Case};
use crate::harness::{Test, heap};

pub fn tests() -> Vec<Test> {
    vec![each_worker!(only_a_mixed_queue_allocates_for_a_request).only(|it| !it.is_rdma())]
}

/// Q1. Every token is new, and one turn ends many requests.
fn only_a_mixed_queue_allocates_for_a_request<M: Build>(case: &Case) {
    let worker = M::build(case.builder().spin(Duration::from_secs(1))).unwrap();
    let listener = worker.listen(ANY_PORT).unwrap();
    let connect = worker.connect(listener.local_addr());
    let (far, near) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    let mut tokens = 0..;

    let mut plain = CompletionQueue::new(&worker).unwrap();
    let push = |queue: &mut CompletionQueue<_, M>, buffer| {
        queue.push(tokens.next().unwrap(), far.tag_recv_into(1, buffer)).unwrap();
    };
    assert_allocations(0, &near, &mut plain, push, |result| result.unwrap().buffer);

    let mut mixed = CompletionQueue::new(&worker).unwrap();
    let push = |queue: &mut CompletionQueue<_, M>, buffer| {
        let receive = far.tag_recv_into(1, buffer);
        queue.push_with(tokens.next().unwrap(), receive, |it| it.unwrap().buffer).unwrap();
    };
    assert_allocations(REQUESTS, &near, &mut mixed, push, |buffer| buffer);
}

/// Some rounds in a row must each make just that many, on all threads. The first grow the tables.
fn assert_allocations<O: Queued, M: Mode>(
    expected: usize,
    sender: &Endpoint<M>,
    queue: &mut CompletionQueue<O, M>,
    mut push: impl FnMut(&mut CompletionQueue<O, M>, Vec<u8>),
    buffer: impl Fn(O::Output<M>) -> Vec<u8>,
) {
    let mut buffers = vec![vec![0; 8]; REQUESTS];
    let round = |_| {
        let before = heap::allocations();
        buffers.drain(..).for_each(|buffer| push(queue, buffer));
        (0..REQUESTS).for_each(|_| sender.tag_send(1, b"message").detach());
        buffers.extend(std::iter::from_fn(|| queue.wait()).map(|(_, result)| buffer(result)));
        heap::allocations() - before
    };
    let counts: Vec<_> = (0..100).map(round).collect();
    assert!(counts.windows(10).any(|rounds| rounds == [expected; 10]), "{counts:?}");
}

const REQUESTS: usize = 100;
