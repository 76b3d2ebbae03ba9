//! Reads, on a provider that passes for Slingshot's. Unlike a device it stalls when the peer is
//! stopped, which makes that the same as a network that has failed.

use ucp::{Access, ErrorKind, GenericWorker, Key, Mode, Shared};

use crate::fussy::{assert_demanded, demand};
use crate::harness::case::{ANY_PORT, Build, Case, MIB};
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, child, eventually, fails_as, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(long_transfers_are_read_and_not_copied).each_memory(),
        each_worker!(a_read_that_stalls_is_stopped_and_disturbs_no_other).each_memory(),
        each_worker!(a_stale_key_fails_only_its_own_get),
        case!(nothing_is_read_while_libfabric_may_cache_registrations),
        case!(a_get_from_a_revoked_lease_fails_although_its_bytes_were_read),
    ]
}

const SLINGSHOT: [&str; 5] = ["device", "context", "endpoint", "reorder", "again"];

fn count<M: Mode>(worker: &GenericWorker<M>, name: &str) -> usize {
    worker.transport_counters().iter().filter(|it| it.name == name).map(|it| it.value).sum::<u64>()
        as _
}

fn long_transfers_are_read_and_not_copied<M: Build>(case: &Case) {
    const LEN: usize = 3 * MIB + 1;
    demand(&SLINGSHOT);
    let (worker, host) = (case.worker::<M>(), Host::start(case, LEN));
    let endpoint = host.connect(&worker);
    assert_eq!(endpoint.rails().len(), 1);
    let buffer = endpoint.get(&host.key, 0, case.buffer(&worker, LEN)).wait().unwrap();
    pattern::check(&buffer, Host::SEED, 0);
    let send = endpoint.tag_send(1, pattern::fill(buffer, 2));
    pattern::check(&endpoint.tag_recv(1).wait().unwrap(), 2, 0);
    send.wait().unwrap();
    assert_eq!(count(&worker, "zero_copy_bytes"), 2 * LEN);
    assert!(count(&worker, "copied_bytes") < 4096);
    assert_demanded(&["device", "context", "endpoint"]);
}

/// N34, P2.1, P2.3, P2.4, C14.
fn a_read_that_stalls_is_stopped_and_disturbs_no_other<M: Build>(case: &Case) {
    const LEN: usize = 8 * MIB;
    demand(&SLINGSHOT);
    let (worker, mut hosts) = (case.worker::<M>(), [(); 2].map(|()| Host::start(case, LEN)));
    let [stalled, other] = hosts.each_ref().map(|host| host.connect(&worker));
    let keys = hosts.each_ref().map(|host| host.key);
    let get = |endpoint: &ucp::Endpoint<M>, key| endpoint.get(key, 0, case.buffer(&worker, LEN));
    for is_killed in [false, true] {
        pattern::check(&get(&stalled, &keys[0]).wait().unwrap(), Host::SEED, 0);
        hosts[0].stop();
        let before = count(&worker, "zero_copy_bytes");
        let stuck = get(&stalled, &keys[0]);
        eventually("a read is in flight", || {
            worker.progress();
            (count(&worker, "zero_copy_bytes") > before).then_some(())
        });
        let others = [(); 3].map(|()| get(&other, &keys[1]));
        let kind = if is_killed { ErrorKind::PeerLost } else { ErrorKind::Aborted };
        if is_killed {
            hosts[0].kill()
        } else {
            stuck.abort()
        }
        let failure = stuck.wait().unwrap_err();
        assert_eq!(failure.kind(), kind);
        let quiet = pattern::fill(failure.into_buffer().unwrap(), 9);
        others.into_iter().for_each(|it| pattern::check(&it.wait().unwrap(), Host::SEED, 0));
        if !is_killed {
            hosts[0].resume();
            ping(&stalled);
            pattern::check(&get(&stalled, &keys[0]).wait().unwrap(), Host::SEED, 0);
        }
        pattern::check(&quiet, 9, 0);
    }
}

/// R6, P6.3.
fn a_stale_key_fails_only_its_own_get<M: Build>(case: &Case) {
    demand(&SLINGSHOT);
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Shared>();
        let endpoint = accept_parent(&worker);
        let [doomed, _kept] = [1, 2].map(|seed| {
            let window = worker.expose(case.filled(&worker, MIB, seed), Access::Read).unwrap();
            child::tell_key(window.key());
            window
        });
        endpoint.tag_recv(1).wait().unwrap();
        let _buffer = doomed.revoke().wait().unwrap();
        endpoint.tag_send(1, "revoked").wait().unwrap();
        child::await_parent();
    });
    let [stale, good] = [(); 2].map(|()| child.hear_key());
    let get = |key: &Key| endpoint.get(key, 0, vec![0; MIB]);
    [get(&stale), get(&good)].into_iter().for_each(|it| _ = it.wait().unwrap());
    endpoint.tag_send(1, "revoke").wait().unwrap();
    endpoint.tag_recv(1).wait().unwrap();
    let [before, refused, after] = [&good, &stale, &good].map(get);
    fails_as(refused.wait(), ErrorKind::InvalidKey);
    [before, after].into_iter().for_each(|it| pattern::check(&it.wait().unwrap(), 2, 0));
    endpoint.close().wait().unwrap();
    child.finish();
}

/// P1.2. Its cache would not notice that the pool has given pages back.
fn nothing_is_read_while_libfabric_may_cache_registrations(case: &Case) {
    demand(&["device", "local"]);
    let host = Host::start(case, MIB);
    // SAFETY: no other thread of this process uses the environment.
    unsafe { std::env::set_var("FI_MR_CACHE_MONITOR", "memhooks") };
    let endpoint = host.connect(&case.worker::<Shared>());
    assert!(endpoint.rails().is_empty());
    pattern::check(&endpoint.get(&host.key, 0, vec![0; MIB]).wait().unwrap(), Host::SEED, 0);
}

/// P6.2, E3.
fn a_get_from_a_revoked_lease_fails_although_its_bytes_were_read(case: &Case) {
    demand(&SLINGSHOT);
    let [owner, reader] = [(); 2].map(|()| case.worker::<Shared>());
    let listener = owner.listen(ANY_PORT).unwrap();
    let connect = reader.connect(listener.local_addr());
    let (_near, endpoint) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    let window = owner.expose(case.filled(&owner, MIB, 1), Access::Read).unwrap();
    let lease = owner.lease(window.range(0, MIB), Access::Read).unwrap();
    let key = lease.key();
    pattern::check(&endpoint.get(&key, 0, vec![0; MIB]).wait().unwrap(), 1, 0);
    lease.revoke().wait().unwrap();
    fails_as(endpoint.get(&key, 0, vec![0; MIB]).wait(), ErrorKind::InvalidKey);
    assert_eq!(count(&reader, "zero_copy_bytes"), 2 * MIB);
}
