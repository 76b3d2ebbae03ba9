//! Long runs between workers that sleep whenever they can. A missed wake-up is a hang.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use futures_lite::future::block_on;
use tokio::runtime;
use ucp::op::Operation;
use ucp::{Builder, Endpoint, GenericWorker, Key, Mode, Request, Worker};

use crate::harness::case::{Build, Case, MIB, Transport};
use crate::harness::host::Host;
use crate::harness::{Test, child, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        case!(a_socket_that_a_user_accepts_behind_the_sleeping_threads_back_is_watched),
        case!(a_request_that_ended_after_it_was_looked_at_forbids_sleep),
        case!(progress_by_another_task_wakes_the_one_that_armed),
        case!(the_descriptor_of_a_worker_with_a_thread_goes_quiet),
        case!(a_wake_up_for_which_the_kernel_had_no_memory_is_sent_again).only(Transport::is_shm),
        each_worker!(one_blocked_thread_is_always_woken),
        case!(threads_that_share_a_worker_are_always_woken),
        case!(threads_that_share_a_worker_with_no_thread_are_always_woken)
            .only(Transport::uses_epoll),
        case!(an_armed_local_worker_is_always_woken),
        case!(an_armed_worker_is_woken_by_what_other_threads_post).only(Transport::uses_epoll),
        case!(tasks_on_one_thread_are_always_woken),
        case!(tasks_on_many_threads_are_always_woken),
        case!(tasks_that_drive_a_worker_with_no_thread_all_finish).only(Transport::uses_epoll),
        case!(a_sleeping_thread_is_woken_by_an_abort_a_deadline_or_a_close),
    ]
}

/// P3.1, P9.2.
fn one_blocked_thread_is_always_woken<M: Build>(case: &Case) {
    let (host, worker) = (Host::start(case, MIB), M::build(sleepy(case)).unwrap());
    block_on(Talker::new(&host, host.connect(&worker), Style::Blocks).talk(1));
}

/// P3.1, P9.2.
fn threads_that_share_a_worker_are_always_woken(case: &Case) {
    talk_on_threads(&Host::start(case, MIB), &sleepy(case).build().unwrap(), Style::Blocks);
}

/// P3.1, P9.2.
fn threads_that_share_a_worker_with_no_thread_are_always_woken(case: &Case) {
    let worker = sleepy(case).thread(false).build().unwrap();
    talk_on_threads(&Host::start(case, MIB), &worker, Style::Blocks);
}

/// P3.1, P9.2.
fn an_armed_local_worker_is_always_woken(case: &Case) {
    let (host, worker) = (Host::start(case, MIB), sleepy(case).build_local().unwrap());
    drive(&worker, Talker::new(&host, host.connect(&worker), Style::Awaits).talk(1));
}

/// P3.1, P9.2.
fn an_armed_worker_is_woken_by_what_other_threads_post(case: &Case) {
    let (host, worker) = (Host::start(case, MIB), sleepy(case).thread(false).build().unwrap());
    let until_aborted = worker.tag_recv(u64::MAX);
    let stop = until_aborted.abort_handle();
    thread::scope(|scope| {
        scope.spawn(|| drive(&worker, until_aborted).unwrap_err());
        talk_on_threads(&host, &worker, Style::Awaits);
        talk_on_threads(&host, &worker, Style::Blocks);
        stop.abort();
    });
}

/// P3.1, P9.2.
fn tasks_on_one_thread_are_always_woken(case: &Case) {
    talk_in_tasks(case, sleepy(case), runtime::Builder::new_current_thread());
}

/// P3.1, P9.2.
fn tasks_on_many_threads_are_always_woken(case: &Case) {
    talk_in_tasks(case, sleepy(case), runtime::Builder::new_multi_thread());
    talk_in_tasks(case, case.builder(), runtime::Builder::new_multi_thread());
}

/// P3.1.
fn tasks_that_drive_a_worker_with_no_thread_all_finish(case: &Case) {
    talk_in_tasks(case, sleepy(case).thread(false), runtime::Builder::new_current_thread());
}

/// P2.1, P2.2, C5.
fn a_sleeping_thread_is_woken_by_an_abort_a_deadline_or_a_close(case: &Case) {
    use ucp::ErrorKind::{Aborted, TimedOut};
    let host = Host::start(case, 0);
    for has_thread in [true, !case.transport().uses_epoll()] {
        let worker = sleepy(case).thread(has_thread).build().unwrap();
        for _ in 0..case.scaled(30, 8) {
            let endpoint = host.connect(&worker);
            let receives = [endpoint.tag_recv(1), endpoint.tag_recv(2)];
            let abort = receives[0].abort_handle();
            thread::scope(|scope| {
                let [first, second] = receives.map(|it| scope.spawn(|| it.wait().unwrap_err()));
                let brief = Duration::from_micros(fastrand::u64(..1000));
                assert_eq!(endpoint.closed().timeout(brief).wait().kind(), TimedOut);
                abort.abort();
                assert_eq!(first.join().unwrap().kind(), Aborted);
                endpoint.force_close();
                assert_eq!(second.join().unwrap().kind(), Aborted);
            });
        }
    }
}

fn sleepy(case: &Case) -> Builder {
    case.builder().spin(Duration::ZERO)
}

fn talk_on_threads(host: &Host, worker: &Worker, style: Style) {
    const THREADS: usize = 4;
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| block_on(Talker::new(host, host.connect(worker), style).talk(THREADS)));
        }
    });
}

fn talk_in_tasks(case: &Case, builder: Builder, mut runtime: runtime::Builder) {
    // More than the worker remembers as relying on the one task that drives it.
    const TASKS: u64 = 100;
    let (host, worker) = (Host::start(case, MIB), builder.build().unwrap());
    let endpoint = host.connect(&worker);
    let runtime = runtime.worker_threads(4).build().unwrap();
    let talker = || Talker::new(&host, endpoint.clone(), Style::Awaits);
    let mut tasks = vec![runtime.spawn(talker().talk(4))];
    for tag in 1..=TASKS {
        let talker = talker();
        tasks.push(
            runtime.spawn(async move { talker.ping_pong(tag, talker.case.scaled(30, 2)).await }),
        );
    }
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
}

/// The loop that the documentation of `arm` gives, around one task.
fn drive<M: Mode, F: Future>(worker: &GenericWorker<M>, task: F) -> F::Output {
    struct Flag(AtomicBool, std::io::PipeWriter);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            if !self.0.swap(true, SeqCst) {
                // The task may have ended, and its reader with it.
                let _ = rustix::io::write(&self.1, &[0]);
            }
        }
    }
    let (reader, writer) = std::io::pipe().unwrap();
    let flag = Arc::new(Flag(AtomicBool::new(false), writer));
    let (waker, mut task) = (Waker::from(flag.clone()), pin!(task));
    waker.wake_by_ref();
    loop {
        while worker.progress() {}
        if child::is_readable(&reader, Duration::ZERO) {
            rustix::io::read(&reader, &mut [0]).unwrap();
            flag.0.store(false, SeqCst);
            if let Poll::Ready(output) = task.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
        }
        if worker.arm() {
            use rustix::event::{PollFd, PollFlags, poll};
            let mut fds = [PollFd::new(worker, PollFlags::IN), PollFd::new(&reader, PollFlags::IN)];
            // io_uring interrupts the thread that submitted to it.
            rustix::io::retry_on_intr(|| poll(&mut fds, None)).unwrap();
        }
    }
}

#[derive(Clone, Copy)]
enum Style {
    Blocks,
    Awaits,
}

struct Talker<M: Mode> {
    endpoint: Endpoint<M>,
    key: Key,
    case: Case,
    style: Style,
}

impl<M: Mode> Talker<M> {
    fn new(host: &Host, endpoint: Endpoint<M>, style: Style) -> Self {
        Self { endpoint, key: host.key, case: host.case, style }
    }

    /// Does one in `share` parts of a run.
    async fn talk(self, share: usize) {
        let share = share * self.case.scaled(1, 20);
        self.ping_pong(0, 3000 / share).await;
        let endpoint = &self.endpoint;
        // The sends outrun the lane and their credit, and the echo outruns the reading.
        let sends: Vec<_> = (0..2000 / share).map(|_| endpoint.tag_send(0, &[7; 4000])).collect();
        let stream = endpoint.stream_send(pattern::bytes(20 * MIB / share, 2));
        let count = sends.len();
        for send in sends {
            self.end(send).await.unwrap();
        }
        for _ in 0..count {
            assert_eq!(self.end(endpoint.tag_recv(0)).await.unwrap()[..], [7; 4000]);
        }
        let (mut buffer, mut done) = (vec![0; 32 << 10], 0);
        while done < 20 * MIB / share {
            let (filled, len) = self.end(endpoint.stream_recv(buffer)).await.unwrap();
            assert_ne!(len, 0);
            pattern::check(&filled[..len], 2, done);
            (buffer, done) = (filled, done + len);
        }
        self.end(stream).await.unwrap();
    }

    async fn ping_pong(&self, tag: u64, rounds: usize) {
        let endpoint = &self.endpoint;
        for round in 0..rounds {
            let len = if round % 64 == 63 { 100_000 } else { 8 };
            self.end(endpoint.tag_send(tag, vec![round as u8; len])).await.unwrap();
            assert!(self.end(endpoint.tag_recv(tag)).await.unwrap()[..] == vec![round as u8; len]);
            if round % 8 == 0 {
                self.end(endpoint.put(&self.key, 0, vec![0; len])).await.unwrap();
                self.end(endpoint.flush()).await.unwrap();
                self.end(endpoint.get(&self.key, 0, vec![0; len])).await.unwrap();
            }
        }
    }

    async fn end<O: Operation>(&self, request: Request<O, M>) -> O::Output<M> {
        match self.style {
            Style::Blocks => request.wait(),
            Style::Awaits => request.await,
        }
    }
}

/// P3.1: the owner would otherwise sleep on a result that is there.
fn a_request_that_ended_after_it_was_looked_at_forbids_sleep(case: &Case) {
    let worker = case.worker::<ucp::Local>();
    let receive = worker.tag_recv(1);
    arm(&worker);
    worker.progress();
    receive.abort();
    assert!(!worker.arm());
}

/// P3.1: that turn may have taken the event for which the sleeper is waiting.
fn progress_by_another_task_wakes_the_one_that_armed(case: &Case) {
    let worker = case.worker::<ucp::Local>();
    arm(&worker);
    worker.progress();
    assert!(child::is_readable(&worker, Duration::ZERO));
}

/// P9.2.
fn the_descriptor_of_a_worker_with_a_thread_goes_quiet(case: &Case) {
    let (owner, worker) = (case.worker::<ucp::Shared>(), case.worker::<ucp::Shared>());
    let window = owner.expose(vec![0; 8], ucp::Access::Read).unwrap();
    let receive = worker.tag_recv_into(1, window.range(0, 8).unwrap());
    drop(window);
    receive.wait().unwrap_err();
    arm(&worker);
}

/// C1: only the progress thread may have io_uring watch a socket, so it must hear of each new one.
fn a_socket_that_a_user_accepts_behind_the_sleeping_threads_back_is_watched(case: &Case) {
    const HOUR: Duration = Duration::from_secs(3600);
    let server = case.builder().spin(Duration::ZERO).handshake_timeout(2 * HOUR).build().unwrap();
    let client = case.peer().builder().spin(Duration::ZERO).build().unwrap();
    let listener = server.listen(crate::harness::case::ANY_PORT).unwrap();
    // An earlier deadline keeps those of the handshakes from waking the thread. Neither is reached.
    let _timer = server.tag_recv(1).timeout(HOUR);
    let mut endpoints = Vec::new();
    for _ in 0..case.scaled(150, 20) {
        // The thread takes over from a blocked waiter, and then sleeps.
        server.tag_recv(2).timeout(Duration::from_millis(1)).wait().unwrap_err();
        let (mut accept, connect) = (listener.accept(), client.connect(listener.local_addr()));
        let accepted = std::iter::repeat_with(|| accept.test()).flatten().next().unwrap();
        endpoints.push((accepted.unwrap(), connect.wait().unwrap()));
    }
}

/// P3.1. Only the thread that posts is short of memory.
fn a_wake_up_for_which_the_kernel_had_no_memory_is_sent_again(case: &Case) {
    let (sleeper, sender) = (sleepy(case).build_local().unwrap(), sleepy(case).build().unwrap());
    let listener = sleeper.listen(crate::harness::case::ANY_PORT).unwrap();
    let connect = sender.connect(listener.local_addr());
    let _accepted = listener.accept().wait().unwrap();
    let endpoint = drive(&sleeper, connect).unwrap();
    drive(&sleeper, endpoint.flush()).unwrap();
    let receive = sleeper.tag_recv(1);
    arm(&sleeper);
    let sending = thread::spawn(move || {
        crate::seccomp::fail(&[libc::SYS_sendmsg], libc::ENOBUFS);
        endpoint.tag_send(1, b"up").detach();
        endpoint
    });
    let _endpoint = sending.join().unwrap();
    assert!(child::is_readable(&sleeper, Duration::from_secs(10)));
    assert_eq!(receive.wait().unwrap()[..], *b"up");
}

/// Returns once the worker is armed and its descriptor is quiet.
fn arm<M: ucp::Mode>(worker: &ucp::GenericWorker<M>) {
    crate::harness::eventually("the worker is armed", || {
        worker.progress();
        (worker.arm() && !child::is_readable(worker, Duration::ZERO)).then_some(())
    });
}
