//! `-T`: threads that each run the whole test, on a worker of their own.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use anyhow::{Context as _, Result};
use ucp::{Builder, Context};

/// One thread of a side.
pub struct Member {
    pub index: usize,
    team: Arc<Team>,
}

struct Team {
    context: Context,
    barrier: Barrier,
    values: Vec<AtomicU64>,
}

/// Has `count` threads do `work`, and returns their results in any order.
///
/// It returns at the first failure. The others may be waiting for the thread that failed, so they
/// are left to end with the process.
pub fn run<T: Send + 'static>(
    count: usize,
    work: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    let values = (0..count).map(|_| AtomicU64::new(0)).collect();
    let team = Arc::new(Team { context: Context::new(), barrier: Barrier::new(count), values });
    // Allocations and system calls cost more in a process that has a second thread.
    if count == 1 {
        return Ok(vec![work(&Member { index: 0, team })?]);
    }
    let (work, (sender, results)) = (Arc::new(work), mpsc::channel());
    for index in 0..count {
        let (member, work, sender) =
            (Member { index, team: team.clone() }, work.clone(), sender.clone());
        let body = move || {
            let _ = sender.send(panic::catch_unwind(AssertUnwindSafe(|| work(&member))));
        };
        thread::Builder::new().spawn(body).context("cannot start a thread")?;
    }
    let results = results.iter().take(count);
    results.map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic))).collect()
}

impl Member {
    /// For this thread's worker. As in ucx_perftest, a side's workers share a context.
    pub fn builder(&self) -> Builder {
        Builder::new().context(&self.team.context)
    }

    /// Waits until every thread has got here.
    pub fn meet(&self) {
        self.team.barrier.wait();
    }

    /// Gives every thread the values of all, in the order of their indices.
    pub fn exchange(&self, value: u64) -> Vec<u64> {
        self.team.values[self.index].store(value, Ordering::Relaxed);
        self.meet();
        let values = self.team.values.iter().map(|it| it.load(Ordering::Relaxed)).collect();
        self.meet();
        values
    }
}
