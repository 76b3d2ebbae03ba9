//! User code that the library runs: wakers, and the owners of buffers.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use ucp::transport::{Driver, Opening, Transport, Turn};
use ucp::{Access, Buffer, Endpoint, ErrorKind, GenericWorker, Local, Mode, Request, Shared, op};

use crate::harness::case::{ANY_PORT, Case};
use crate::harness::census::Census;
use crate::harness::child::{self, Child};
use crate::harness::host::{Host, ping};
use crate::harness::{Test, eventually, fails_as};

pub fn tests() -> Vec<Test> {
    vec![
        case!(user_code_on_the_progress_thread_may_call_the_library),
        case!(user_code_on_the_progress_thread_may_wait_for_a_request),
        case!(user_code_on_the_progress_thread_may_panic),
        case!(user_code_on_the_progress_thread_may_drop_the_last_handle),
        case!(user_code_on_the_progress_thread_may_wait_for_the_thread_that_drops_the_worker),
        case!(a_panic_under_the_lock_aborts).once(),
        case!(user_code_of_a_local_worker_may_call_the_library_and_panic),
        case!(user_code_that_a_close_runs_may_close_again),
    ]
}

/// P7.1.
fn user_code_on_the_progress_thread_may_call_the_library(case: &Case) {
    on_the_progress_thread(case, |worker, endpoint| call_everything(&worker, &endpoint), true);
}

/// P7.1.
fn user_code_on_the_progress_thread_may_wait_for_a_request(case: &Case) {
    on_the_progress_thread(case, |_, endpoint| (0..20).for_each(|_| ping(&endpoint)), true);
}

/// P7.2.
fn user_code_on_the_progress_thread_may_panic(case: &Case) {
    on_the_progress_thread(case, |_, _| panic_quietly(), true);
}

/// P7.1, P4.2.
fn user_code_on_the_progress_thread_may_drop_the_last_handle(case: &Case) {
    let leave = |_, endpoint: Endpoint| endpoint.tag_send(2, vec![0; 100_000]).detach();
    on_the_progress_thread(case, leave, false);
}

/// P4.2, P7.1.
fn user_code_on_the_progress_thread_may_wait_for_the_thread_that_drops_the_worker(case: &Case) {
    let worker = case.worker::<Shared>();
    let ((entered, has_entered), (dropped, has_dropped)) = (mpsc::channel(), mpsc::channel::<()>());
    let main = thread::current().id();
    let owner = OnDrop::new(move || {
        let elsewhere = thread::current().id() != main;
        entered.send(elsewhere).unwrap();
        if elsewhere {
            has_dropped.recv().unwrap_err();
        }
    });
    worker.tag_recv_into(1, Buffer::adopt(owner)).detach();
    let listener = worker.listen(ANY_PORT).unwrap();
    let peer = case.peer().worker::<Shared>();
    let connect = peer.connect(listener.local_addr());
    let endpoint = listener.accept().wait().unwrap();
    connect.wait().unwrap().tag_send(1, b"").detach();
    assert!(has_entered.recv().unwrap(), "the progress thread drops a detached receive's buffer");
    drop((endpoint, listener, worker));
    drop(dropped);
}

/// P7.2: unwinding could free a buffer whose address the worker still has.
fn a_panic_under_the_lock_aborts(case: &Case) {
    struct Faulty;

    impl Driver for Faulty {
        fn name(&self) -> &'static str {
            "faulty"
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            None
        }

        fn poll(&mut self, _: Turn, _: &mut Vec<ucp::transport::Wake>) {
            panic_quietly();
        }
    }

    impl Transport for Faulty {
        fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn answer(&mut self, _: &[u8], _: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
            self.offer()
        }
    }

    let mut command = Child::command(case, |_| {
        let worker = ucp::Builder::new().add_transport(Faulty).build_local().unwrap();
        catch_unwind(AssertUnwindSafe(|| worker.progress())).unwrap_err();
        child::exit_unchecked();
    });
    assert_eq!(command.status().unwrap().signal(), Some(libc::SIGABRT));
}

/// P7.1, P7.2.
fn user_code_of_a_local_worker_may_call_the_library_and_panic(case: &Case) {
    thread_local! {
        static HANDLES: RefCell<Option<(GenericWorker<Local>, Endpoint<Local>)>> = const { RefCell::new(None) };
    }
    let worker = case.builder().spin(Duration::ZERO).build_local().unwrap();
    let host = Host::start(case, 0);
    let endpoint = host.connect(&worker);
    _ = worker.arm();
    for hook in [Hook::Waker, Hook::Owner] {
        HANDLES.set(Some((worker.clone(), endpoint.clone())));
        let _request = hook.set(&endpoint, || {
            let (worker, endpoint) = HANDLES.take().unwrap();
            call_everything(&worker, &endpoint);
            ping(&endpoint);
            panic_quietly();
        });
        endpoint.tag_send(TRIGGER, "").wait().unwrap();
        // Its echo comes after the trigger's.
        ping(&endpoint);
        assert!(HANDLES.take().is_none());
    }
}

/// P7.1, P7.3.
fn user_code_that_a_close_runs_may_close_again(case: &Case) {
    let worker = case.builder().spin(Duration::ZERO).build().unwrap();
    let host = Host::start(case, 0);
    for hook in [Hook::Waker, Hook::Owner] {
        let (endpoint, (done, is_done)) = (host.connect(&worker), mpsc::channel());
        let twin = endpoint.clone();
        let _request = hook.set(&endpoint, move || {
            twin.force_close();
            fails_as(twin.close().wait(), ErrorKind::Aborted);
            done.send(twin.closed().wait().kind()).unwrap();
        });
        endpoint.force_close();
        assert_eq!(is_done.recv(), Ok(ErrorKind::Aborted));
    }
}

/// Unless `keep` is set, `action` is given the worker's last handles.
fn on_the_progress_thread(case: &Case, action: fn(GenericWorker<Shared>, Endpoint), keep: bool) {
    let host = Host::start(case, 0);
    let before = Census::take();
    for hook in [Hook::Waker, Hook::Owner] {
        let worker = case.builder().spin(Duration::ZERO).build().unwrap();
        let endpoint = host.connect(&worker);
        let kept = keep.then(|| endpoint.clone());
        let ((give, take), (done, is_done)) = (mpsc::channel(), mpsc::channel());
        let request = hook.set(&endpoint, move || {
            done.send(thread::current().name().map(String::from)).unwrap();
            let (worker, endpoint, request) = take.recv().unwrap();
            drop(request);
            action(worker, endpoint);
        });
        // The echo must find this thread outside the library.
        host.stop();
        endpoint.tag_send(TRIGGER, "").detach();
        give.send((worker, endpoint, request)).unwrap();
        host.resume();
        assert_eq!(is_done.recv().unwrap().as_deref(), Some("ucp-progress"));
        // The channel closes when the action has ended.
        is_done.recv().unwrap_err();
        if let Some(endpoint) = kept {
            // Asking drives no progress, so this shows that the thread still does.
            let echo = endpoint.tag_recv(2);
            endpoint.tag_send(2, "").detach();
            eventually("the progress thread delivers", || echo.is_finished().then_some(()));
        }
        before.assert_restored();
    }
}

/// Blocks on nothing.
fn call_everything<M: Mode>(worker: &GenericWorker<M>, endpoint: &Endpoint<M>) {
    worker.progress();
    let mut receive = endpoint.tag_recv_into(3, worker.alloc(8).unwrap());
    assert!(receive.test().is_none());
    receive.abort();
    fails_as(receive.wait(), ErrorKind::Aborted);
    endpoint.clone().stream_send("bytes").detach();
    endpoint.flush().detach();
    drop(worker.expose(vec![0; 8], Access::Read).unwrap());
    drop(worker.listen(ANY_PORT).unwrap());
}

/// Passes by the panic hook, which would end the process. Its payload panics when it is dropped.
fn panic_quietly() {
    let payload: Box<dyn Any + Send> = Box::new(OnDrop::new(|| resume_unwind(Box::new(()))));
    resume_unwind(payload);
}

#[derive(Clone, Copy)]
enum Hook {
    Waker,
    Owner,
}

impl Hook {
    /// Has `action` run when a receive for `TRIGGER` ends. What is returned must be kept till then.
    fn set<M: Mode>(
        self,
        endpoint: &Endpoint<M>,
        action: impl FnOnce() + Send + 'static,
    ) -> Option<Request<op::Receive, M>> {
        if let Self::Owner = self {
            let owner = OnDrop::new(action);
            endpoint.tag_recv_into(TRIGGER, Buffer::adopt(owner)).detach();
            return None;
        }
        let (mut request, state) = (endpoint.tag_recv(TRIGGER), Arc::new(OnWake::default()));
        // A task that is driving progress wakes itself, until it hands that over.
        eventually("the task sleeps", || {
            let waker = Waker::from(state.clone());
            assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&waker)).is_pending());
            (!state.woken.swap(false, SeqCst)).then_some(())
        });
        *state.action.lock().unwrap() = Some(Box::new(action));
        Some(request)
    }
}

type Action = Option<Box<dyn FnOnce() + Send>>;

#[derive(Default)]
struct OnWake {
    woken: AtomicBool,
    action: std::sync::Mutex<Action>,
}

impl Wake for OnWake {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, SeqCst);
        let action = self.action.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }
}

struct OnDrop(Action, [u8; 8]);

impl OnDrop {
    fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(action)), [0; 8])
    }
}

impl AsMut<[u8]> for OnDrop {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.1
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}

const TRIGGER: u64 = 1;
