//! Providers that are as demanding and as unreliable as any may be, which `fussy.c` stands in for.

use std::env;
use std::ffi::{CString, c_char, c_ulong};
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, waitpid};
use ucp::{ErrorKind, Shared};

use crate::harness::case::{Build, Case};
use crate::harness::exercise::exercise;
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, child, fails_as, mentions, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(messages_keep_their_order_when_completions_do_not),
        each_worker!(every_demand_of_a_provider_is_met),
        each_worker!(a_send_that_fails_ends_only_its_endpoint),
        case!(a_damaged_segment_harms_only_its_endpoint),
        case!(a_forked_child_is_told_that_it_cannot_use_its_parents_devices),
        case!(a_message_that_is_lost_ends_its_endpoint),
        case!(a_peer_has_so_many_sends_that_have_not_completed),
    ]
}

/// Has the layer do these things, here and in later children. It must not have been loaded yet.
pub fn demand(behaviours: &[&str]) {
    // SAFETY: no other thread of this process uses the environment.
    unsafe { env::set_var("FUSSY", behaviours.join(",")) };
}

/// Checks that the layer has done each of them.
#[track_caller]
pub fn assert_demanded(behaviours: &[&str]) {
    behaviours.iter().for_each(|name| assert!(count(name) > 0, "no {name}"));
}

fn count(behaviour: &str) -> c_ulong {
    // SAFETY: the layer is loaded already, and that is its function's type.
    let count: unsafe extern "C" fn(*const c_char) -> c_ulong = unsafe {
        let layer = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let count = libc::dlsym(layer, c"fussy_count".as_ptr());
        assert!(!count.is_null(), "tools/test-fabric puts the layer in libfabric's place");
        std::mem::transmute(count)
    };
    // SAFETY: it takes any string.
    unsafe { count(CString::new(behaviour).unwrap().as_ptr()) }
}

/// T2, S1. There are more messages than segments have numbers.
fn messages_keep_their_order_when_completions_do_not<M: Build>(case: &Case) {
    const LENS: [usize; 5] = [1, 1500, 40, 20_000, 2100];
    demand(&["reorder", "small"]);
    let (worker, host) = (case.worker::<M>(), Host::start(case, 0));
    let endpoint = host.connect(&worker);
    let message = |number: usize| pattern::bytes(LENS[number % LENS.len()], number as u64);
    for first in (0..30_000).step_by(500) {
        (first..first + 500).for_each(|number| endpoint.tag_send(1, message(number)).detach());
        for number in first..first + 500 {
            assert!(endpoint.tag_recv(1).wait().unwrap()[..] == message(number), "{number}");
        }
    }
    let counters = worker.transport_counters();
    assert!(counters.iter().any(|it| it.name == "work_requests" && it.value > 1 << 16));
    endpoint.close().wait().unwrap();
    assert_demanded(&["reorder"]);
}

fn every_demand_of_a_provider_is_met<M: Build>(case: &Case) {
    let all = ["reorder", "context", "local", "keys", "endpoint", "small", "again", "sleepless"];
    demand(&all);
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Shared>();
        exercise(case, &worker, &accept_parent(&worker));
        child::await_parent();
    });
    exercise(case, &worker, &endpoint);
    endpoint.close().wait().unwrap();
    child.finish();
    assert_demanded(&all);
}

/// P3.2, C14.
fn a_send_that_fails_ends_only_its_endpoint<M: Build>(case: &Case) {
    demand(&["fail"]);
    let (worker, host) = (case.worker::<M>(), Host::start(case, 0));
    let [doomed, other] = [(); 2].map(|()| host.connect(&worker));
    doomed.tag_send(1, b"FUSSY-FAIL".repeat(100)).detach();
    let error = doomed.closed().wait();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    mentions(error, &["fabric", "Input/output error"]);
    ping(&other);
    assert_demanded(&["fail"]);
}

/// P8.3. One bit of the frame's lead word is wrong, or of the segment's numbers.
fn a_damaged_segment_harms_only_its_endpoint(case: &Case) {
    demand(&["garble"]);
    let (worker, host) = (case.worker::<Shared>(), Host::start(case, 0));
    let (other, mut ended) = (host.connect(&worker), 0);
    for _ in 0..150 {
        let endpoint = host.connect(&worker);
        endpoint.tag_send(1, b"FUSSY-GARBLE".repeat(9)).detach();
        // Some bits do no harm, and others leave the peer waiting for bytes that never come.
        let flushed = endpoint.flush().timeout(Duration::from_millis(50)).wait();
        ended += usize::from(flushed.is_err_and(|error| error.kind() == ErrorKind::PeerLost));
        endpoint.force_close();
        ping(&other);
    }
    assert!(ended > 0, "the peer never noticed");
    assert_demanded(&["garble"]);
}

/// P9.3.
fn a_forked_child_is_told_that_it_cannot_use_its_parents_devices(case: &Case) {
    demand(&["local"]);
    drop(case.builder().build_local().unwrap());
    // SAFETY: no other thread of this process holds a lock.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        mentions(fails_as(case.builder().build(), ErrorKind::Incompatible), &["forked process"]);
        // SAFETY: it has no requirements.
        unsafe { libc::_exit(0) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

/// P3.1, P5.1, C14. A provider may connect again in silence, after its connection was reset.
fn a_message_that_is_lost_ends_its_endpoint(case: &Case) {
    demand(&["lose"]);
    let worker = case.builder().peer_timeout(Duration::from_secs(2)).build().unwrap();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&case.worker::<Shared>());
        for text in ["first", "FUSSY-LOSE", "third"] {
            endpoint.tag_send(1, text).wait().unwrap();
        }
        child::await_parent();
    });
    assert_eq!(endpoint.tag_recv(1).wait().unwrap()[..], *b"first");
    mentions(endpoint.tag_recv(1).wait().unwrap_err(), &["lost a message"]);
    child.finish();
}

/// N14. The second provider's queue has eight places, of which half may be taken.
fn a_peer_has_so_many_sends_that_have_not_completed(case: &Case) {
    for (behaviours, most) in [("slow", 16), ("slow,small", 4)] {
        let child = child::Child::spawn(case, |case| {
            demand(&[&child::hear::<String>()]);
            let (worker, host) = (case.worker::<ucp::Local>(), Host::start(case, 20_000));
            let endpoint = host.connect(&worker);
            for _ in 0..1000 {
                endpoint.try_put(&host.key, 0, &[7; 20_000]).unwrap();
                worker.progress();
            }
            endpoint.close().wait().unwrap();
            child::tell(count("slow"));
        });
        child.tell(behaviours);
        assert_eq!(child.hear::<u64>(), most, "{behaviours}");
        child.finish();
    }
}
