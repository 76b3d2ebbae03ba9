//! An unprivileged container, whose seccomp profile denies the calls that make things fast.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use libc::{SYS_io_uring_setup, SYS_membarrier, SYS_pidfd_open, SYS_process_vm_readv, c_long};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use ucp::transport::{Incoming, Network, Token};
use ucp::{Builder, ErrorKind, Local, Shared, TcpDriver};
use ucp_tcp::Tcp;

use crate::harness::case::{ANY_PORT, Build, Case, MIB, Transport};
use crate::harness::child::{self, Child};
use crate::harness::exercise::exercise;
use crate::harness::host::{accept_parent, connect_child};
use crate::harness::{Test, eventually, fails_as, mentions, pattern, skip};
use crate::seccomp;

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(everything_works_with_calls_denied)
            .each_memory()
            .only(|it| it.uses_epoll() && !it.is_verbs() && !it.is_fabric()),
        case!(asking_for_io_uring_where_it_is_denied_is_an_error).once(),
        case!(a_process_that_locks_down_after_connecting_loses_no_data).only(Transport::is_shm),
        case!(a_peer_of_another_user_falls_back_to_tcp).once(),
        case!(a_peer_whose_user_cannot_be_told_falls_back_to_tcp).once(),
        case!(a_limit_on_the_size_of_files_costs_only_speed).once(),
        case!(private_library_memory_is_packed_zeroed_and_not_inherited).once(),
        case!(memory_is_shared_while_the_limit_on_files_allows_an_arena).only(Transport::is_shm),
        case!(another_machines_process_is_not_taken_for_a_local_one).once(),
    ]
}

const CALLS: [c_long; 4] =
    [SYS_process_vm_readv, SYS_membarrier, SYS_pidfd_open, SYS_io_uring_setup];

/// P9.1, P3.3. Each bit of a side's profile denies one of `CALLS`.
fn everything_works_with_calls_denied<M: Build>(case: &Case) {
    // Whether this machine has seccomp at all shows here, where the test can still skip.
    seccomp::deny(&[]);
    let both = [0, 1, 2, 4, 8, 15].map(|profile| [profile; 2]);
    for profiles in both.into_iter().chain([[15, 0], [0, 15]]) {
        let [mut server, client] = profiles.map(|profile| {
            let tenant = Child::spawn(case, tenant::<M>);
            tenant.tell(profile);
            tenant
        });
        server.tell("listen");
        client.tell(server.hear::<SocketAddr>());
        client.hear::<String>();
        server.hear::<String>();
        server.kill();
        client.finish();
    }
    child::exit_unchecked();
}

fn tenant<M: Build>(case: &Case) {
    let profile: u32 = child::hear();
    if geteuid().is_root() {
        become_nobody();
    }
    let denied = CALLS.into_iter().zip(0..).filter(|(_, bit)| profile >> bit & 1 == 1);
    seccomp::deny(&denied.map(|(call, _)| call).collect::<Vec<_>>());
    let worker = case.worker::<M>();
    let endpoint = match child::hear::<String>().as_str() {
        "listen" => accept_parent(&worker),
        address => worker.connect(address).wait().unwrap(),
    };
    exercise(case, &worker, &endpoint);
    child::tell("it works");
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    child::exit_unchecked();
}

/// P3.1.
fn asking_for_io_uring_where_it_is_denied_is_an_error(_: &Case) {
    seccomp::deny(&[SYS_io_uring_setup]);
    let error = fails_as(Builder::new().tcp_driver(TcpDriver::IoUring).build(), ErrorKind::Io);
    mentions(error, &["starting a worker", "io_uring", "not permitted", "epoll"]);
    child::exit_unchecked();
}

/// P9.1, P5.1, S1. Reading the peer's ordinary memory worked at the handshake, and stops working.
fn a_process_that_locks_down_after_connecting_loses_no_data(case: &Case) {
    seccomp::deny(&[]);
    let worker = case.worker::<Local>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Local>();
        let endpoint = accept_parent(&worker);
        seccomp::deny(&[SYS_process_vm_readv]);
        pattern::check(&endpoint.stream_recv_exact(vec![0; MIB]).wait().unwrap().0, 2, 0);
        pattern::check(&endpoint.tag_recv(1).wait().unwrap(), 3, 0);
        endpoint.close().wait().unwrap();
        child::exit_unchecked();
    });
    endpoint.stream_send(pattern::bytes(MIB, 2)).wait().unwrap();
    endpoint.tag_send(1, pattern::bytes(MIB, 3)).wait().unwrap();
    endpoint.closed().wait();
    child.finish();
    child::exit_unchecked();
}

/// C2.
fn a_peer_of_another_user_falls_back_to_tcp(case: &Case) {
    fn check(case: &Case, worker: &ucp::Worker, endpoint: &ucp::Endpoint) {
        assert_eq!(endpoint.transport(), Some("tcp"));
        mentions(&crate::harness::passed_over(endpoint)[0], &["shm", "another user"]);
        exercise(case, worker, endpoint);
    }
    if !geteuid().is_root() {
        skip("only root can start a process of another user");
    }
    let worker = Shared::build(Builder::new()).unwrap();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        become_nobody();
        let worker = Shared::build(Builder::new()).unwrap();
        let endpoint = accept_parent(&worker);
        check(case, &worker, &endpoint);
        child::await_parent();
        child::exit_unchecked();
    });
    check(case, &worker, &endpoint);
    child.finish();
}

/// C2. In a user namespace that maps nobody, all users look alike.
fn a_peer_whose_user_cannot_be_told_falls_back_to_tcp(case: &Case) {
    if !Command::new("unshare").args(["--user", "true"]).status().is_ok_and(|it| it.success()) {
        skip("user namespaces are not allowed");
    }
    let mut command = Child::command(case, |_| {
        let endpoint = accept_parent(&Shared::build(Builder::new()).unwrap());
        mentions(&crate::harness::passed_over(&endpoint)[0], &["shm", "another user"]);
        child::await_parent();
        child::exit_unchecked();
    });
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) };
    let child = Child::start(command);
    let worker = Shared::build(Builder::new()).unwrap();
    let endpoint = worker.connect(child.hear::<SocketAddr>()).wait().unwrap();
    assert_eq!(endpoint.transport(), Some("tcp"));
    child.finish();
}

/// N39, C2.
fn a_limit_on_the_size_of_files_costs_only_speed(_: &Case) {
    limit_files(MIB);
    let worker = Shared::build(Builder::new().bind(ANY_PORT)).unwrap();
    let endpoint = worker.connect(worker.address().unwrap()).wait().unwrap();
    mentions(&crate::harness::passed_over(&endpoint)[0], &["shm", "ulimit -f"]);
    let send = endpoint.tag_send(1, pattern::fill(worker.alloc(2 * MIB).unwrap(), 6));
    assert!(worker.tag_recv(1).wait().unwrap()[..] == send.wait().unwrap()[..]);
}

/// N39, P8.1, P9.3.
fn private_library_memory_is_packed_zeroed_and_not_inherited(_: &Case) {
    limit_files(MIB);
    let context = ucp::Context::new();
    let dirty = |len| {
        let mut buffer = context.alloc(len).unwrap();
        assert!(buffer[..len.min(MIB)].iter().chain(&buffer[len - 8..]).all(|byte| *byte == 0));
        buffer[..len.min(MIB)].fill(1);
        buffer[len - 8..].fill(1);
        buffer
    };
    let [before, after] = [dirty(8), dirty(8)];
    assert_eq!(before.as_ptr().addr().abs_diff(after.as_ptr().addr()), 64);
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds_it = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map_while(|it| usize::from_str_radix(it, 16).ok());
        bounds
            .next()
            .zip(bounds.next())
            .is_some_and(|(a, b)| (a..b).contains(&after.as_ptr().addr()))
    };
    let flags = maps.lines().skip_while(|it| !holds_it(it)).find(|it| it.starts_with("VmFlags"));
    assert!(flags.unwrap().contains(" dc"), "{flags:?}");

    // More than stays warm is freed, up to the middle of a page.
    let rest = dirty(64 * MIB - 128);
    let (large, last) = (dirty(300 * MIB + 64), dirty(64));
    drop(large);
    drop(dirty(300 * MIB + 64));
    assert!([before, after, rest, last].iter().all(|it| it[..8] == [1; 8]));
}

/// N39, R5. The fourth arena would otherwise be larger than the first three.
fn memory_is_shared_while_the_limit_on_files_allows_an_arena(case: &Case) {
    limit_files(100 * MIB);
    let (target, worker) = (case.worker::<Local>(), case.worker::<Shared>());
    let _held = [(); 3].map(|()| target.alloc(64 * MIB).unwrap());
    let window = target.expose(target.alloc(64 * MIB).unwrap(), ucp::Access::ReadWrite).unwrap();
    let listener = target.listen(ANY_PORT).unwrap();
    let mut connect = worker.connect(listener.local_addr());
    let _accepted = listener.accept().wait().unwrap();
    let endpoint = eventually("connected", || (target.progress(), connect.test()).1).unwrap();
    let mut first = endpoint.get(&window.key(), 0, vec![0; 8]);
    eventually("the key has been used", || (target.progress(), first.test()).1).unwrap();
    endpoint.put(&window.key(), 0, b"in").wait().unwrap();
    endpoint.flush().timeout(Duration::from_secs(10)).wait().unwrap();
}

fn limit_files(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
}

/// P3.3. A clone of this machine has its boot id, and other processes under the same ids.
fn another_machines_process_is_not_taken_for_a_local_one(case: &Case) {
    let started = |pid: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        status.rsplit(')').next().unwrap().split(' ').nth(20).unwrap().to_owned()
    };
    let mut bystander = eventually("a process that is younger than this one", || {
        Some(Child::spawn(case, |_| child::await_parent()))
            .filter(|it| started(&it.pid().to_string()) != started("self"))
    });
    let mut tcp = Tcp::new(TcpDriver::Epoll, Duration::from_secs(20)).unwrap();
    let identity = [&bystander.pid().as_raw_pid().to_le_bytes(), &tcp.identity()[4..]].concat();
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let mut socket = tcp.dial(listener.local_addr().unwrap()).unwrap();
    socket.watch(Token(0)).unwrap();
    socket.follow(&identity);
    bystander.kill();
    socket.notify(0);
    assert!(!socket.peek(&mut Incoming::default()).unwrap());
}

fn become_nobody() {
    const NOBODY: u32 = 65534;
    // SAFETY: these calls touch no memory, given an empty list of groups.
    let results = unsafe {
        [libc::setgroups(0, std::ptr::null()), libc::setgid(NOBODY), libc::setuid(NOBODY)]
    };
    assert_eq!(results, [0; 3]);
    child::die_with_parent();
    // A change of user also forbids `process_vm_readv`, which a container's processes may use.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable).unwrap();
}
