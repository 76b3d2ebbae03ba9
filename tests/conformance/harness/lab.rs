//! One test's workers, and waiting on them.

use std::cell::RefCell;
use std::fmt::Debug;
use std::panic::Location;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

use ucp::op::Operation;
use ucp::{Buffer, Builder, EndpointId, Error, ErrorKind, Failure, GenericWorker, Mode, Request};
use ucp_sim::Sim;

use super::setup::{Fabric, Setup, Whereabouts};

/// Makes workers for one set-up, and drives those with no thread whenever the test waits.
pub struct Lab<M: Mode> {
    setup: Setup<M>,
    seed: u64,
    sim: Option<Sim>,
    whereabouts: Whereabouts,
    members: RefCell<Vec<Member<M>>>,
    /// Declared after the workers, so that it outlives them.
    raw_blocks: RefCell<Vec<Vec<u8>>>,
}

struct Member<M: Mode> {
    worker: GenericWorker<M>,
    has_thread: bool,
    frozen: bool,
    endpoints: Vec<EndpointId>,
}

/// Making workers.
impl<M: Mode> Lab<M> {
    pub(super) fn new(setup: Setup<M>, seed: u64, whereabouts: Whereabouts) -> Self {
        let sim = setup.fabric.wiring().map(|wiring| Sim::with_wiring(seed, wiring).unwrap());
        Self { setup, seed, sim, whereabouts, members: <_>::default(), raw_blocks: <_>::default() }
    }

    pub fn worker(&self) -> GenericWorker<M> {
        self.worker_with(|it| it)
    }

    pub fn worker_with(&self, settings: impl FnOnce(Builder) -> Builder) -> GenericWorker<M> {
        self.enlist(settings(self.builder(self.setup.fabric)), self.setup.thread)
    }

    /// A worker that has no thread on any set-up, and so can be [frozen](Self::freeze).
    pub fn manual(&self) -> GenericWorker<M> {
        self.manual_with(|it| it)
    }

    pub fn manual_with(&self, settings: impl FnOnce(Builder) -> Builder) -> GenericWorker<M> {
        let Setup { fabric, thread, .. } = self.setup;
        let fabric = if thread { fabric.threadless() } else { fabric };
        self.enlist(settings(self.builder(fabric)), false)
    }

    /// Stops driving a manual worker until the guard is dropped.
    #[must_use]
    pub fn freeze(&self, worker: &GenericWorker<M>) -> Frozen<'_, M> {
        self.with_member(worker, |member| {
            assert!(!member.has_thread, "only a manual worker can be frozen");
            member.frozen = true;
        });
        Frozen { lab: self, worker: worker.clone() }
    }

    /// Gives up the lab's own handle, so that the test's are the last.
    pub fn release(&self, worker: &GenericWorker<M>) {
        self.members.borrow_mut().retain(|member| member.worker.id() != worker.id());
    }

    /// Has the endpoint closed by force when the test ends, so that its worker does not linger.
    pub fn track(&self, worker: &GenericWorker<M>, endpoint: EndpointId) {
        self.with_member(worker, |member| member.endpoints.push(endpoint));
    }

    fn builder(&self, fabric: Fabric) -> Builder {
        let builder = fabric
            .builder(self.members.borrow().is_empty())
            .linger(PATIENCE / 2)
            .handshake_timeout(PATIENCE);
        let Some(sim) = &self.sim else { return builder };
        builder.network(sim.host())
    }

    fn enlist(&self, builder: Builder, has_thread: bool) -> GenericWorker<M> {
        let worker = (self.setup.build)(builder.thread(has_thread)).unwrap();
        let member =
            Member { worker: worker.clone(), has_thread, frozen: false, endpoints: vec![] };
        self.members.borrow_mut().push(member);
        worker
    }

    fn with_member(&self, worker: &GenericWorker<M>, edit: impl FnOnce(&mut Member<M>)) {
        let mut members = self.members.borrow_mut();
        edit(members.iter_mut().find(|it| it.worker.id() == worker.id()).expect("a lab's worker"));
    }
}

/// What the set-up is like.
impl<M: Mode> Lab<M> {
    pub fn fabric(&self) -> Fabric {
        self.setup.fabric
    }

    /// Whether workers that are not manual move by themselves.
    pub fn has_threads(&self) -> bool {
        self.setup.thread
    }

    pub fn sim(&self) -> Option<&Sim> {
        self.sim.as_ref()
    }

    /// The time on the workers' clock.
    pub fn now(&self) -> Instant {
        self.sim.as_ref().map_or_else(Instant::now, Sim::now)
    }

    /// A generator that replays for this set-up, seed and `round`.
    pub fn random(&self, round: u64) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed << 32 | (self.fabric() as u64) << 16 | round)
    }

    /// A copy of `bytes` that has no memory handle. It must not outlive the test.
    pub fn raw(&self, bytes: &[u8]) -> Buffer {
        let mut block = bytes.to_vec();
        let start = NonNull::new(block.as_mut_ptr()).unwrap();
        self.raw_blocks.borrow_mut().push(block);
        // SAFETY: the block is not touched again until the test and its workers have ended.
        unsafe { Buffer::from_raw_parts(start, bytes.len()) }
    }
}

/// Waiting.
impl<M: Mode> Lab<M> {
    /// Gives one turn to each worker that the lab drives, and returns whether anything moved.
    pub fn turn(&self) -> bool {
        let members = self.members.borrow();
        let driven = members.iter().filter(|it| !it.has_thread && !it.frozen);
        driven.fold(false, |busy, member| member.worker.progress() | busy)
    }

    /// Drives the workers until `done`, and fails the test if that takes too long.
    #[track_caller]
    pub fn until(&self, mut done: impl FnMut() -> bool) {
        self.watch(&mut || if done() { None } else { Some(self.turn()) });
    }

    /// Repeats `step`, which says whether anything moved, until it returns None.
    #[track_caller]
    pub fn watch(&self, step: &mut dyn FnMut() -> Option<bool>) {
        self.note_wait();
        let (start, mut idle) = (self.now(), 0_u32);
        while let Some(busy) = step() {
            idle = if busy { 0 } else { idle + 1 };
            match &self.sim {
                // Every frame has arrived by now, so only a timer can be left.
                Some(sim) if idle > 1000 => sim.advance(Duration::from_millis(1)),
                None if idle > 0 => thread::yield_now(),
                _ => {}
            }
            assert!(self.now() - start < PATIENCE, "this wait did not end in {PATIENCE:?}");
        }
    }

    /// The request's result. It blocks if every worker has a thread, and otherwise leaves a worker
    /// with one to itself, so both ways of making progress are tested.
    #[track_caller]
    pub fn finish<O: Operation>(&self, request: Request<O, M>) -> O::Output<M> {
        self.note_wait();
        if !self.members.borrow().iter().all(|member| member.has_thread) {
            self.until(|| request.is_finished());
        }
        request.wait()
    }

    #[track_caller]
    pub fn ok<O, T, E: Debug>(&self, request: Request<O, M>) -> T
    where
        O: Operation<Output<M> = Result<T, E>>,
    {
        self.finish(request).unwrap()
    }

    #[track_caller]
    pub fn fails<O, T, E: Fault>(&self, request: Request<O, M>, kind: ErrorKind) -> E
    where
        O: Operation<Output<M> = Result<T, E>>,
    {
        failed(self.finish(request), kind)
    }

    #[track_caller]
    fn note_wait(&self) {
        *self.whereabouts.lock().unwrap() = Location::caller();
    }
}

impl<M: Mode> Drop for Lab<M> {
    fn drop(&mut self) {
        for Member { worker, endpoints, .. } in self.members.get_mut() {
            for endpoint in endpoints.iter().filter_map(|id| worker.endpoint(*id)) {
                endpoint.force_close();
            }
        }
    }
}

/// Keeps a worker from being driven.
pub struct Frozen<'a, M: Mode> {
    lab: &'a Lab<M>,
    worker: GenericWorker<M>,
}

impl<M: Mode> Drop for Frozen<'_, M> {
    fn drop(&mut self) {
        self.lab.with_member(&self.worker, |member| member.frozen = false);
    }
}

/// An error, with or without a buffer.
pub trait Fault {
    fn cause(&self) -> &Error;
}

impl Fault for Error {
    fn cause(&self) -> &Error {
        self
    }
}

impl<B> Fault for Failure<B> {
    fn cause(&self) -> &Error {
        self.error()
    }
}

#[track_caller]
pub fn failed<T, E: Fault>(result: Result<T, E>, kind: ErrorKind) -> E {
    let Err(fault) = result else { panic!("it succeeded, and should have failed as {kind:?}") };
    assert_eq!(fault.cause().kind(), kind, "{:?}", fault.cause());
    fault
}

/// How long one wait may take, on the workers' clock.
const PATIENCE: Duration = Duration::from_secs(40);
