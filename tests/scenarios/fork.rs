//! A fork harms neither side.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, waitpid};
use ucp::{Access, Atomic, ErrorKind, Key, Shared};

use crate::harness::case::{ANY_PORT, Build, Case, MIB};
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, child, fails_as, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(inherited_handles_fail_and_dropping_them_harms_nothing).each_memory(),
        each_worker!(a_forked_child_can_start_a_worker_of_its_own)
            .only(|it| !it.has_provider("verbs")),
        each_worker!(a_forked_child_does_not_hide_its_parents_death),
        each_worker!(a_forked_child_does_not_keep_a_closed_endpoint_open),
    ]
}

/// P9.3.
fn inherited_handles_fail_and_dropping_them_harms_nothing<M: Build>(case: &Case) {
    let (worker, host) = (case.worker::<M>(), Host::start(case, 8));
    let (endpoint, listener) = (host.connect(&worker), worker.listen(ANY_PORT).unwrap());
    let window = worker.expose(case.filled(&worker, MIB, 2), Access::ReadWrite).unwrap();
    let connect = worker.connect(listener.local_addr());
    let (far, near) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    near.get(&window.key(), 0, vec![0; 8]).wait().unwrap();
    let lease = window.lease([8..16, 16..32], Access::ReadWrite).unwrap();
    near.get(&lease.key(), 0, vec![0; 8]).wait().unwrap();
    let claims = [(); 2].map(|()| {
        near.tag_send(2, case.filled(&worker, MIB, 4)).detach();
        far.tag_claim(2).wait().unwrap()
    });
    let arrived = [MIB, 8].map(|len| near.tag_send(3, case.filled(&worker, len, 5)));
    let claimed = [(); 2].map(|()| far.tag_claim(3).wait().unwrap());
    // Given back, they wait in library memory, and their next receives end at once.
    let receives = claimed.map(|claim| claim.recv());
    arrived.into_iter().for_each(|send| drop(send.wait().unwrap()));
    receives.into_iter().rev().for_each(drop);
    let at_once = (far.tag_recv(3), far.tag_recv_into(3, vec![0; 8]));
    let send = near.tag_send(1, case.filled(&worker, MIB, 3));
    let receive = endpoint.tag_recv(1);
    // So large that freeing it gives its pages back to the system.
    let mut spare = worker.alloc(300 * MIB).unwrap();
    spare[0] = 7;
    // A worker that nobody drives keeps this revoke from ending.
    let idle = case.worker::<ucp::Local>();
    let stuck = worker.expose(vec![0; 8], Access::Read).unwrap();
    let _in_the_way = idle.tag_recv_into(1, stuck.range(0, 8).unwrap());
    let revoke = stuck.revoke();
    revoke.abort();
    let reclaim = revoke.wait().unwrap_err().into_buffer().unwrap_err();

    let Some(pid) = fork() else {
        let forked = |result: ucp::Result<()>| drop(fails_as(result, ErrorKind::Forked));
        forked(receive.wait().map(drop));
        forked(at_once.0.wait().map(drop));
        forked(at_once.1.wait().map(drop).map_err(Into::into));
        forked(reclaim.wait().map(drop));
        forked(endpoint.flush().wait());
        forked(endpoint.close().wait());
        forked(endpoint.try_tag_send(1, b"").map(drop));
        forked(listener.accept().wait().map(drop));
        forked(worker.listen(ANY_PORT).map(drop));
        forked(worker.connect(host.address).wait().map(drop));
        forked(worker.alloc(1).map(drop));
        forked(worker.expose(vec![0], Access::Read).map(drop).map_err(Into::into));
        forked(case.builder().context(worker.context()).build().map(drop));
        forked(window.write(0, &[0]));
        forked(window.lease([0..1, 2..3], Access::Read).map(drop));
        forked(lease.revoke().wait());
        forked(lease.ended().wait());
        assert!(!lease.is_live());
        lease.expire_after(Duration::ZERO);
        let [received, claim] = claims;
        forked(received.recv().wait().map(drop));
        forked(near.fetch_atomic(&window.key(), 0, Atomic::Add(1_u64)).wait().map(drop));
        forked(worker.flush().wait());
        let (error, buffer) = endpoint.put(&host.key, 0, vec![7]).wait().unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer.unwrap()), (ErrorKind::Forked, vec![7]));
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:"));
        near.force_close();
        send.abort();
        drop((lease, claim, send, spare, window, near, far, listener, endpoint, worker));
        child::exit_unchecked();
    };
    reap(pid);

    assert_eq!(spare[0], 7);
    pattern::check(&at_once.0.wait().unwrap(), 5, 0);
    pattern::check(at_once.1.wait().unwrap().bytes(), 5, 0);
    assert!(far.tag_recv(1).wait().unwrap()[..] == send.wait().unwrap()[..]);
    pattern::check(&near.get(&window.key(), 0, vec![0; MIB]).wait().unwrap(), 2, 0);
    pattern::check(&near.get(&lease.key(), 0, vec![0; 24]).wait().unwrap(), 2, 8);
    claims.into_iter().for_each(|claim| pattern::check(&claim.recv().wait().unwrap(), 4, 0));
    endpoint.tag_send(1, "echo").wait().unwrap();
    assert_eq!(&receive.wait().unwrap()[..], b"echo");
    let connect = worker.connect(listener.local_addr());
    let _accepted = listener.accept().wait().unwrap();
    connect.wait().unwrap();
}

/// P9.3.
fn a_forked_child_can_start_a_worker_of_its_own<M: Build>(case: &Case) {
    // With no other thread, no lock of the allocator's or the runtime's can be inherited held.
    let (worker, host) = (case.worker::<ucp::Local>(), Host::start(case, MIB));
    let endpoint = host.connect(&worker);
    let Some(pid) = fork() else {
        let own = case.worker::<M>();
        let connected = host.connect(&own);
        let buffer = case.buffer(&own, MIB);
        drop((endpoint, worker));
        pattern::check(&connected.get(&host.key, 0, buffer).wait().unwrap(), Host::SEED, 0);
        child::exit_unchecked();
    };
    reap(pid);
    ping(&endpoint);
}

/// P9.3, P3.3.
fn a_forked_child_does_not_hide_its_parents_death<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let window = worker.expose(case.buffer(&worker, 8), Access::Write).unwrap();
    let (mut parent, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&case.worker::<Shared>());
        let key = Key::from_bytes(&endpoint.tag_recv(1).wait().unwrap()).unwrap();
        endpoint.put(&key, 0, "8 bytes.").wait().unwrap();
        leave_a_child_behind();
        endpoint.tag_send(1, "forked").wait().unwrap();
        endpoint.closed().wait();
    });
    endpoint.tag_send(1, window.key().to_bytes()).wait().unwrap();
    endpoint.tag_recv(1).wait().unwrap();
    parent.kill();
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    assert_eq!(&window.revoke().wait().unwrap()[..], b"8 bytes.");
    assert_child_lives(&parent);
}

/// P9.3, C5.
fn a_forked_child_does_not_keep_a_closed_endpoint_open<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let (parent, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&case.worker::<Shared>());
        endpoint.tag_recv(1).wait().unwrap();
        leave_a_child_behind();
        endpoint.force_close();
        loop {
            std::thread::park();
        }
    });
    endpoint.tag_send(1, "connected").wait().unwrap();
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    assert_child_lives(&parent);
}

/// Forks a child that holds all this process's descriptors until the test sends a note or ends.
fn leave_a_child_behind() {
    // SAFETY: the child only reads, writes and exits, none of which needs a lock.
    unsafe {
        if libc::fork() == 0 {
            let mut note = [0_u8];
            if libc::read(0, note.as_mut_ptr().cast(), 1) == 1 {
                libc::write(0, note.as_ptr().cast(), 1);
            }
            libc::_exit(0);
        }
    }
}

fn assert_child_lives(parent: &child::Child) {
    parent.tell('?');
    assert_eq!(parent.hear::<char>(), '?');
}

/// None in the child, which dies with this thread.
fn fork() -> Option<Pid> {
    // SAFETY: the only other thread is the library's, and what it may leave locked is under test.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        let kill = Some(rustix::process::Signal::KILL);
        rustix::process::set_parent_process_death_signal(kill).unwrap();
    }
    Pid::from_raw(pid)
}

fn reap(pid: Pid) {
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the forked child ended with {status:?}");
}
