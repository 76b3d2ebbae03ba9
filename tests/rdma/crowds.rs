//! Many endpoints that share a worker's receive queues.

use std::net::SocketAddr;
use std::time::Duration;

use ucp::{Endpoint, GenericWorker, Local, Mode, Shared, TagPattern};

use crate::harness::case::{ANY_PORT, Case};
use crate::harness::child::{self, Child};
use crate::harness::devices::Side;
use crate::harness::{Test, census, eventually, pattern};
use crate::lab::resources::Resources;
use crate::lab::{link, on_devices, on_links};

pub fn tests() -> Vec<Test> {
    let mut tests = on_links([case!(a_flooded_receiver_is_never_found_unready)]);
    tests.extend(on_devices([case!(hundreds_of_idle_endpoints_take_little_memory)]));
    tests
}

/// N12, P8.1, T2. There are so many endpoints that the later ones have windows narrower than a frame.
fn a_flooded_receiver_is_never_found_unready(case: &Case) {
    const ENDPOINTS: usize = 40;
    /// Each endpoint's, while the receiver is stopped and again while it is slow.
    const SIZES: [usize; 12] = [32 << 10, 1, 0, 9000, 8, 8, 8, 8, 8, 32 << 10, 8, 8];
    let retries = || ["rcvd_rnr_err", "send_rnr_err"].map(link::counter);
    let before = retries();
    let receiver = Child::spawn(case, |case| {
        let worker = case.worker::<Local>();
        let endpoints = accept_all(&worker, ENDPOINTS);
        for endpoint in endpoints.iter().chain(&endpoints) {
            // Nothing takes the device's buffers meanwhile.
            std::thread::sleep(Duration::from_millis(2));
            for (tag, len) in (0..).zip(SIZES) {
                let message = endpoint.tag_recv(TagPattern::ANY).wait().unwrap();
                assert_eq!((message.tag(), message.len()), (tag, len));
                pattern::check(&message, tag, 0);
            }
        }
        child::tell("received");
        child::await_parent();
    });
    let (address, workers) = (receiver.hear(), [(); 2].map(|()| case.worker::<Shared>()));
    let endpoints: Vec<_> =
        workers.iter().flat_map(|worker| connect_all(worker, address, ENDPOINTS / 2)).collect();
    let flood = || {
        for (tag, len) in (0..).zip(SIZES) {
            endpoints.iter().for_each(|it| it.tag_send(tag, pattern::bytes(len, tag)).detach());
        }
    };
    receiver.stop();
    let [packets, _] = link::packets_to(Side::Far, || {
        flood();
        eventually("the senders have used all their credit", || {
            (link::packets_to(Side::Far, || {}) == [0, 0]).then_some(())
        });
    });
    let all = ENDPOINTS * SIZES.iter().map(|len| len / link::MTU).sum::<usize>();
    assert!((ENDPOINTS..all).contains(&packets), "{packets} packets reached a stopped receiver");
    receiver.resume();
    flood();
    receiver.hear::<String>();
    assert_eq!(retries(), before);
    endpoints.iter().for_each(Endpoint::force_close);
    receiver.finish();
}

/// P8.1, P4.2. They are more than one completion queue serves.
fn hundreds_of_idle_endpoints_take_little_memory(case: &Case) {
    const FEW: usize = 20;
    const MORE: usize = 300;
    let server = Child::spawn(case, |case| {
        let endpoints = accept_all(&case.worker::<Local>(), FEW + MORE);
        for endpoint in &endpoints {
            let message = endpoint.tag_recv(1).wait().unwrap();
            endpoint.tag_send(1, message.into_buffer()).wait().unwrap();
        }
        endpoints.iter().for_each(|endpoint| drop(endpoint.closed().wait()));
    });
    let (worker, address) = (case.worker::<Local>(), server.hear());
    let usage = || ["VmRSS", "VmPin"].map(census::memory);
    let mut endpoints = connect_all(&worker, address, FEW);
    let before = usage();
    endpoints.extend(connect_all(&worker, address, MORE));
    let [resident, pinned] = [0, 1].map(|it| usage()[it].saturating_sub(before[it]) / MORE);
    println!("an idle endpoint takes {resident} resident bytes, and pins {pinned}");
    assert!(resident < 256 << 10 && (1..64 << 10).contains(&pinned));
    let resources = Resources::watch();
    assert_eq!(resources.queue_pairs(), FEW + MORE);

    for (name, endpoint) in (0..).zip(&endpoints) {
        endpoint.tag_send(1, pattern::bytes(100, name)).detach();
    }
    for (name, endpoint) in (0..).zip(&endpoints) {
        assert_eq!(endpoint.tag_recv(1).wait().unwrap()[..], pattern::bytes(100, name));
    }
    drop((endpoints, worker));
    server.finish();
    resources.assert_released();
}

fn accept_all<M: Mode>(worker: &GenericWorker<M>, count: usize) -> Vec<Endpoint<M>> {
    let listener = worker.listen(ANY_PORT).unwrap();
    child::tell(listener.local_addr());
    (0..count).map(|_| listener.accept().wait().unwrap()).collect()
}

fn connect_all<M: Mode>(
    worker: &GenericWorker<M>,
    to: SocketAddr,
    count: usize,
) -> Vec<Endpoint<M>> {
    const AT_ONCE: usize = 20;
    let batch = |_| [(); AT_ONCE].map(|()| worker.connect(to)).map(|it| it.wait().unwrap());
    (0..count / AT_ONCE).flat_map(batch).collect()
}
