//! Ending requests early, in each way and at each stage.

use std::time::Duration;

use ucp::op::Operation;
use ucp::{Buffer, ErrorKind, Failure, Mode, Outcome, Request};

use super::{KIB, Lab, REUSED, STORES, Side, Store, failed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    Abort,
    AbortHandle,
    Timeout,
    Deadline,
    Drop,
}

impl How {
    pub const ALL: [Self; 5] =
        [Self::Abort, Self::AbortHandle, Self::Timeout, Self::Deadline, Self::Drop];
    /// Those after which there is a result.
    pub const OBSERVED: [Self; 4] = [Self::Abort, Self::AbortHandle, Self::Timeout, Self::Deadline];

    pub fn kind(self) -> ErrorKind {
        match self {
            Self::Timeout | Self::Deadline => ErrorKind::TimedOut,
            Self::Abort | Self::AbortHandle | Self::Drop => ErrorKind::Aborted,
        }
    }
}

/// One point of a [sweep](Lab::sweep).
#[derive(Debug)]
pub struct Case {
    pub len: usize,
    pub store: Store,
    pub how: How,
    /// How many turns the workers get before the request is interrupted.
    pub turns: usize,
    /// Differs from case to case, so that one case's bytes cannot pass for another's.
    pub seed: usize,
}

/// Says which case a panic happened in.
impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {self:?}");
        }
    }
}

impl<M: Mode> Lab<M> {
    /// Ends a request with no help from any other worker, and returns its result if it has one.
    #[track_caller]
    pub fn interrupt<O: Operation>(
        &self,
        request: Request<O, M>,
        how: How,
    ) -> Option<O::Output<M>> {
        let mut request = match how {
            How::Drop => return None,
            How::Timeout => request.timeout(Duration::ZERO),
            How::Deadline => request.deadline(self.now()),
            How::Abort | How::AbortHandle => {
                if how == How::Abort {
                    request.abort()
                } else {
                    request.abort_handle().abort()
                }
                let at_once = request.is_finished() || self.fabric().is_rdma();
                assert!(at_once, "an abort ends a request at once");
                request
            }
        };
        let mut output = None;
        self.watch(&mut || {
            output = request.test();
            output.is_none().then_some(false)
        });
        output
    }

    /// Interrupts a request that cannot have ended, and returns its error if it has one.
    #[track_caller]
    pub fn cancel<O, T, E: super::Fault>(&self, request: Request<O, M>, how: How) -> Option<E>
    where
        O: Operation<Output<M> = Result<T, E>>,
    {
        Some(failed(self.interrupt(request, how)?, how.kind()))
    }

    /// Runs `trial` for each size, store and interruption, with more and more turns until it says
    /// that the request had ended first. That takes the request through all of its stages, whatever
    /// they are on this transport.
    pub fn sweep(&self, eager: usize, trial: &mut dyn FnMut(&Case) -> bool) {
        let brief = [How::Abort, How::Drop];
        // More than one rail has in flight, which is all that soft-RoCE has time for.
        let large = if self.fabric().is_rdma() { 2560 * KIB + 13 } else { self.large() };
        let plans = [
            (40, &How::ALL[..]),
            (eager + 1, &How::ALL),
            (eager + 300 * KIB, &[How::Timeout, How::Drop]),
            (large, &brief),
        ];
        // A device works between the turns, so most of those find nothing new.
        let step = |turns: usize| 1 + if self.fabric().is_rdma() { 2 * turns } else { turns / 2 };
        let mut seed = 0;
        for (len, hows) in plans {
            for (store, &how) in STORES.iter().flat_map(|it| hows.iter().map(|how| (*it, how))) {
                for turns in std::iter::successors(Some(0), |turns| Some(turns + step(*turns))) {
                    seed += 1;
                    assert!(turns < 1 << 28, "a request of {len} bytes never ends");
                    if trial(&Case { len, store, how, turns, seed }) {
                        break;
                    }
                }
            }
        }
    }
}

impl Case {
    /// Gives the two sides their turns, one after the other, and returns whether the request ended.
    pub fn advance<O: Operation, M: Mode>(
        &self,
        request: &Request<O, M>,
        sides: [&Side<M>; 2],
    ) -> bool {
        for side in sides.iter().cycle().take(self.turns).take_while(|_| !request.is_finished()) {
            side.worker.progress();
        }
        request.is_finished()
    }
}

/// Takes a failed request's buffer, and overwrites it as its next user would.
#[track_caller]
pub fn reuse(failure: Failure<Buffer>) -> Buffer {
    overwrite(failure.into_buffer().expect("only a revoke keeps its buffer"))
}

pub fn overwrite(mut buffer: Buffer) -> Buffer {
    buffer.fill(REUSED);
    buffer
}

/// The stream bytes that an outcome counts.
#[track_caller]
pub fn stream_count(outcome: Outcome) -> usize {
    match outcome {
        Outcome::Withdrawn => 0,
        Outcome::Partial(count) => count,
        other => panic!("{other:?} is not the outcome of a stream's request"),
    }
}
