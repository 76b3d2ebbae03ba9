//! Pending requests, the ways to end them early, and the errors that those explain.

use std::hash::Hash;
use std::time::Duration;

use ucp::op::Operation;
use ucp::{Error, ErrorKind, Failure, Local, Request};
use ucp_sim::Wiring;

use crate::Peers;
use crate::world::World;

/// What a request may be put through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    /// Anything.
    Send,
    /// Anything but being dropped or detached, so its result is always seen.
    Watched,
    /// Anything but being detached. It may wait for ever.
    Receive,
    /// Nothing. It may wait for ever.
    Patient,
}

/// How a request left the table.
pub enum Ending<T> {
    Result(T),
    Dropped,
    Detached,
}

pub struct Task {
    pub label: String,
    pub temper: Temper,
    pub host: usize,
    /// The kinds of error that have been asked for.
    excuses: Vec<ErrorKind>,
    /// Nothing touches it until the faults stop, which is all that a worker sees of `mem::forget`.
    pub is_forgotten: bool,
    request: Box<dyn Pending>,
}

trait Pending {
    fn is_finished(&self) -> bool;
    fn abort(&self, if_unmatched: bool);
    fn limit(self: Box<Self>, time: Duration) -> Box<dyn Pending>;
    /// Takes the result, or with `leave` does without.
    fn end(self: Box<Self>, world: &mut World, leave: Option<Ending<()>>, task: Excuses<'_>);
}

type Excuses<'a> = (&'a str, usize, &'a [ErrorKind]);
type Check<O> = Box<dyn FnOnce(&mut World, Ending<<O as ucp::op::Yields>::Output<Local>>)>;
struct Checked<O: Operation>(Request<O, Local>, Check<O>);

impl<O: Operation<Output<Local>: Verdict> + 'static> Pending for Checked<O> {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn abort(&self, if_unmatched: bool) {
        if if_unmatched { self.0.abort_if_unmatched() } else { self.0.abort() }
    }

    fn limit(self: Box<Self>, time: Duration) -> Box<dyn Pending> {
        Box::new(Self(self.0.timeout(time), self.1))
    }

    fn end(self: Box<Self>, world: &mut World, leave: Option<Ending<()>>, task: Excuses<'_>) {
        let (Self(request, check), (label, host, excuses)) = (*self, task);
        world.hosts[host].has_detached |= leave.is_some();
        let ending = match leave {
            Some(Ending::Detached) => {
                request.detach();
                Ending::Detached
            }
            Some(_) => {
                drop(request);
                Ending::Dropped
            }
            None => {
                let result = request.wait();
                let kind = result.error().map(Error::kind);
                world.trace(format_args!("{label} ends: {:?}", result.error()));
                (label, format!("{kind:?}"), world.elapsed()).hash(&mut world.digest);
                if let Some(kind) = kind.filter(|kind| is_asked_for(*kind)) {
                    // An endpoint that is closed by force ends its requests so.
                    let is_forced =
                        world.ends().any(|end| world[end].host == host && world[end].closes);
                    let reports = label.starts_with("flush") || label.starts_with("close");
                    let is_reported = reports && world.hosts[host].has_detached;
                    assert!(
                        world.peers == Peers::Lying
                            || is_forced
                            || is_reported
                            || excuses.contains(&kind),
                        "nobody asked for {kind:?} of {label}"
                    );
                }
                Ending::Result(result)
            }
        };
        if world.peers == Peers::Honest {
            check(world, ending);
        }
    }
}

pub fn is_asked_for(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Aborted | ErrorKind::TimedOut)
}

pub trait Verdict {
    fn error(&self) -> Option<&Error>;
}

impl<T> Verdict for Result<T, Error> {
    fn error(&self) -> Option<&Error> {
        self.as_ref().err()
    }
}

impl<T, B> Verdict for Result<T, Failure<B>> {
    fn error(&self) -> Option<&Error> {
        self.as_ref().err().map(Failure::error)
    }
}

impl World {
    /// Keeps a request until it ends, and then has `check` look at that.
    pub fn watch<O: Operation<Output<Local>: Verdict> + 'static>(
        &mut self,
        (label, host, temper): (String, usize, Temper),
        request: Request<O, Local>,
        check: impl FnOnce(&mut World, Ending<O::Output<Local>>) + 'static,
    ) {
        self.trace(format_args!("host {host} posts {label}"));
        let request = Box::new(Checked(request, Box::new(check)));
        self.tasks.push(Task {
            label,
            temper,
            host,
            excuses: Vec::new(),
            is_forgotten: false,
            request,
        });
    }

    /// Takes each result that is there, with a chance of one in `odds`.
    pub fn reap(&mut self, odds: u8) {
        for at in (0..self.tasks.len()).rev() {
            let task = &self.tasks[at];
            if self.random.u8(..odds) == 0 && !task.is_forgotten && task.request.is_finished() {
                self.end_task(at, None);
            }
        }
    }

    pub fn end_task(&mut self, at: usize, leave: Option<Ending<()>>) {
        let Task { label, host, excuses, request, .. } = self.tasks.remove(at);
        request.end(self, leave, (&label, host, &excuses));
    }

    /// Ends some request early, in some way.
    pub fn interrupt(&mut self) {
        let Some(at) = self.random.choice(0..self.tasks.len()) else { return };
        // Most requests are young when they can still be caught.
        let at = if self.random.bool() { at } else { self.tasks.len() - 1 };
        let ways: &[&str] = match self.tasks[at].temper {
            _ if self.tasks[at].is_forgotten => return,
            _ if self.random.u8(..50) == 0 => &["forget"],
            Temper::Send => &["abort", "await", "time", "recall", "drop", "detach"],
            Temper::Receive => &["abort", "await", "time", "recall", "drop"],
            Temper::Watched => &["abort", "await", "time"],
            Temper::Patient => return,
        };
        let way = *self.random.choice(ways).unwrap();
        self.trace(format_args!("{way} {}", self.tasks[at].label));
        if self.tasks[at].temper == Temper::Receive {
            self.hosts[self.tasks[at].host].budget += 2 * self.max_len;
        }
        match way {
            "drop" => self.end_task(at, Some(Ending::Dropped)),
            "detach" => self.end_task(at, Some(Ending::Detached)),
            "forget" => self.tasks[at].is_forgotten = true,
            "time" => {
                let mut task = self.tasks.remove(at);
                task.excuses.push(ErrorKind::TimedOut);
                task.request = task.request.limit(Duration::from_micros(self.random.u64(..500)));
                self.tasks.insert(at, task);
            }
            _ => {
                self.tasks[at].excuses.push(ErrorKind::Aborted);
                self.tasks[at].request.abort(way == "recall");
                if way == "await" {
                    self.await_abort(at);
                }
            }
        }
    }

    /// P2.1: it needs nothing of any other worker, nor of the network.
    fn await_abort(&mut self, at: usize) {
        let (start, task) = (self.sim.now(), &self.tasks[at]);
        while !task.request.is_finished() {
            assert!(matches!(self.wiring, Wiring::Rails { .. }), "{} goes on", task.label);
            let waited = self.sim.now() - start;
            assert!(waited < Duration::from_secs(2), "{} does not drain", task.label);
            self.sim.advance((waited / 8).min(Duration::from_millis(5)));
            self.hosts[task.host].worker.progress();
        }
        self.end_task(at, None);
    }
}
