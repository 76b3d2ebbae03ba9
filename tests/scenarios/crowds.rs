//! Hundreds of endpoints at once.

use std::net::SocketAddr;

use ucp::{Endpoint, GenericWorker, Listener, Mode, Shared, WorkerAddress};

use crate::harness::case::{ANY_PORT, Build, Case};
use crate::harness::child::{self, Child};
use crate::harness::{Test, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(clients_write_before_the_server_accepts).each_memory(),
        each_worker!(two_workers_open_hundreds_of_endpoints_to_each_other_at_once),
        each_worker!(two_workers_do_so_by_their_addresses).only(|it| !it.is_rdma()),
    ]
}

/// C1, S1, P5.2.
fn clients_write_before_the_server_accepts<M: Build>(case: &Case) {
    fn each(case: &Case) -> u64 {
        case.scaled(100, 70)
    }
    let worker = case.worker::<M>();
    let listener = worker.listen(ANY_PORT).unwrap();
    let start = |process| {
        let child = Child::spawn(case, |case| {
            let (worker, first) = (case.worker::<Shared>(), child::hear::<u64>());
            let clients = introduce(case, &worker, child::hear(), first..first + each(case));
            child::tell("all have written");
            clients.iter().for_each(await_greeting);
        });
        child.tell(process * each(case));
        child.tell(listener.local_addr());
        child
    };
    let children = [0, 1, 2].map(start);
    children.iter().for_each(|child| drop(child.hear::<String>()));
    for endpoint in greet_all(&listener, 3 * each(case)) {
        endpoint.closed().wait();
    }
    children.into_iter().for_each(Child::finish);
}

/// C1, S1.
fn two_workers_open_hundreds_of_endpoints_to_each_other_at_once<M: Build>(case: &Case) {
    fn mingle<M: Build>(case: &Case, swap: impl FnOnce(SocketAddr) -> SocketAddr) {
        let worker = case.worker::<M>();
        let listener = worker.listen(ANY_PORT).unwrap();
        let count = case.scaled(500, 100);
        let clients = introduce(case, &worker, swap(listener.local_addr()), 0..count);
        let servers = greet_all(&listener, count);
        clients.iter().for_each(await_greeting);
        drop(servers);
    }
    let child = Child::spawn(case, |case| {
        mingle::<M>(case, |own| {
            child::tell(own);
            child::hear()
        });
    });
    mingle::<M>(case, |own| {
        child.tell(own);
        child.hear()
    });
    child.finish();
}

/// C7, C9.
fn two_workers_do_so_by_their_addresses<M: Build>(case: &Case) {
    fn mingle<M: Build>(case: &Case, swap: impl FnOnce(WorkerAddress) -> WorkerAddress) {
        const COUNT: u64 = 500;
        let worker = M::build(case.builder().bind(ANY_PORT)).unwrap();
        let address = swap(worker.address().unwrap());
        let open = |name: u64| {
            let endpoint = worker.connect(&address).endpoint().unwrap();
            endpoint.tag_send(COUNT, name.to_le_bytes().to_vec()).detach();
            endpoint.stream_send(pattern::bytes(100, name)).detach();
            (name, endpoint)
        };
        let clients: Vec<_> = (0..COUNT).map(open).collect();
        for _ in 0..COUNT {
            let message = worker.tag_recv(COUNT).wait().unwrap();
            let name = u64::from_le_bytes(message[..].try_into().unwrap());
            let endpoint = worker.endpoint(message.sender()).unwrap();
            pattern::check(&endpoint.stream_recv_exact(vec![0; 100]).wait().unwrap().0, name, 0);
            endpoint.tag_send(name, "welcome").wait().unwrap();
        }
        clients.iter().for_each(await_greeting);
    }
    let child = Child::spawn(case, |case| {
        mingle::<M>(case, |own| {
            child::tell(own);
            child::hear()
        });
    });
    mingle::<M>(case, |own| {
        child.tell(own);
        child.hear()
    });
    child.finish();
}

/// Opens an endpoint for each name, and writes on it while it is still connecting.
fn introduce<M: Mode>(
    case: &Case,
    worker: &GenericWorker<M>,
    address: SocketAddr,
    names: std::ops::Range<u64>,
) -> Vec<(u64, Endpoint<M>)> {
    let open = |name: u64| {
        let endpoint = worker.connect(address).endpoint().unwrap();
        endpoint.stream_send(name.to_le_bytes().to_vec()).detach();
        endpoint.stream_send(case.filled(worker, length(name), name)).detach();
        endpoint.tag_send(name, case.filled(worker, length(name), !name)).detach();
        (name, endpoint)
    };
    names.map(open).collect()
}

/// Accepts every client before it posts any receive, and then answers each by its name.
fn greet_all<M: Mode>(listener: &Listener<M>, count: u64) -> Vec<Endpoint<M>> {
    let endpoints: Vec<_> = (0..count).map(|_| listener.accept().wait().unwrap()).collect();
    let greet = |endpoint: &Endpoint<M>| {
        let read = |len| endpoint.stream_recv_exact(vec![0; len]).wait().unwrap().0;
        let name = u64::from_le_bytes(read(8).try_into().unwrap());
        pattern::check(&read(length(name)), name, 0);
        let message = endpoint.tag_recv(ucp::TagPattern::ANY).wait().unwrap();
        assert_eq!((message.tag(), message.len()), (name, length(name)));
        pattern::check(&message, !name, 0);
        endpoint.tag_send(name, "welcome").wait().unwrap();
        name
    };
    let mut names: Vec<_> = endpoints.iter().rev().map(greet).collect();
    names.sort_unstable();
    assert!(names.into_iter().eq(0..count));
    endpoints
}

fn await_greeting<M: Mode>((name, endpoint): &(u64, Endpoint<M>)) {
    assert_eq!(endpoint.tag_recv(ucp::TagPattern::ANY).wait().unwrap().tag(), *name);
}

/// Most are short, and some are over the eager limits and a stream's first credit.
fn length(name: u64) -> usize {
    name as usize + if name.is_multiple_of(20) { 200_000 } else { 1 }
}
