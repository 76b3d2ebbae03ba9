//! A link between two network namespaces that goes silent.

use std::time::{Duration, Instant};

use ucp::{Access, Builder, ErrorKind, Shared};

use crate::harness::case::{Case, MIB, Transport};
use crate::harness::child::{self, Child};
use crate::harness::exercise::exercise;
use crate::harness::network::{ip, join, leave_the_host};
use crate::harness::{Test, eventually, fails_as, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        case!(a_partition_ends_only_the_endpoints_whose_patience_it_outlasts)
            .only(Transport::is_tcp),
    ]
}

/// P2.1, P3.2, P3.3, N36. One hasty endpoint is idle, and the other has bytes on their way.
fn a_partition_ends_only_the_endpoints_whose_patience_it_outlasts(case: &Case) {
    const HASTE: Duration = Duration::from_secs(2);
    fn patient(case: &Case) -> Builder {
        case.builder().peer_timeout(Duration::from_secs(600))
    }
    leave_the_host();
    let child = Child::spawn(case, |case| {
        leave_the_host();
        child::tell("apart");
        child::await_parent();
        ip("address add 192.0.2.2/24 dev wire");
        ip("link set wire up");
        let worker = patient(case).build().unwrap();
        let window = worker.expose(pattern::bytes(8 * MIB, 1), Access::ReadWrite).unwrap();
        let listener = worker.listen("192.0.2.2:7000").unwrap();
        child::tell_key(window.key());
        let [survivor, _idle, _busy] = [(); 3].map(|()| listener.accept().wait().unwrap());
        for change in ["add blackhole 192.0.2.1", "delete 192.0.2.1"] {
            child::await_parent();
            ip(&format!("route {change}"));
            child::tell("changed");
        }
        pattern::check(&survivor.tag_recv(9).wait().unwrap(), 9, 0);
        exercise(case, &worker, &survivor);
        survivor.close().wait().unwrap();
    });
    join(&child);
    ip("address add 192.0.2.1/24 dev wire");
    ip("link set wire up");
    let (key, worker) = (child.hear_key(), patient(case).build().unwrap());
    let hasty = case.builder().peer_timeout(HASTE).build().unwrap();
    let connect = |worker: &ucp::GenericWorker<Shared>| {
        eventually("the link is up", || worker.connect("192.0.2.2:7000").wait().ok())
    };
    let [survivor, idle, busy] = [&worker, &hasty, &hasty].map(connect);
    let change = || {
        child.tell("change");
        child.hear::<String>();
    };

    let start = Instant::now();
    change();
    let (send, get) =
        (survivor.tag_send(9, pattern::bytes(MIB, 9)), survivor.get(&key, 0, vec![0; MIB]));
    let (put, flush) = (busy.put(&key, MIB, vec![0; 7 * MIB]), busy.flush());
    let aborted = survivor.get(&key, 0, vec![0; MIB]);
    aborted.abort();
    assert!(aborted.is_finished());
    let quiet = pattern::fill(aborted.wait().unwrap_err().into_buffer().unwrap(), 5);
    fails_as(idle.tag_recv(1).wait(), ErrorKind::PeerLost);
    fails_as(flush.wait(), ErrorKind::PeerLost);
    assert!(put.is_finished());
    // The default is twenty seconds.
    assert!((HASTE / 4..HASTE * 8).contains(&start.elapsed()), "{:?}", start.elapsed());

    assert!(!survivor.is_closed() && !get.is_finished());
    change();
    pattern::check(&get.wait().unwrap(), 1, 0);
    send.wait().unwrap();
    exercise(case, &worker, &survivor);
    pattern::check(&quiet, 5, 0);
    survivor.close().wait().unwrap();
    child.finish();
}
