//! Two workers on this thread, which move only when the test lets them.

use std::time::Duration;

use ucp::op::Operation;
use ucp::{Builder, Endpoint, Local, LocalWorker, Request};
use ucp_sim::{Sim, Wiring};

use crate::harness::case::{ANY_PORT, Case};
use crate::harness::eventually;

pub struct Pair {
    pub near: Endpoint<Local>,
    pub far: Endpoint<Local>,
    pub workers: [LocalWorker; 2],
}

impl Pair {
    pub fn new(case: &Case) -> Self {
        Self::of([case.builder(), case.peer().builder()])
    }

    /// Only the far worker has these settings.
    pub fn simulated(wiring: Wiring, settings: fn(Builder) -> Builder) -> (Self, Sim) {
        let sim = Sim::with_wiring(0, wiring).unwrap();
        let [near, far] = [(); 2].map(|()| Builder::new().network(sim.host()));
        (Self::of([near, settings(far)]), sim)
    }

    fn of(builders: [Builder; 2]) -> Self {
        let workers = builders.map(|it| it.build_local().unwrap());
        let listener = workers[1].listen(ANY_PORT).unwrap();
        let connect = workers[0].connect(listener.local_addr());
        let far = finish(&workers, listener.accept()).unwrap();
        let pair = Self { near: finish(&workers, connect).unwrap(), far, workers };
        // Each side then has its first credit.
        for (from, to) in [(&pair.near, &pair.far), (&pair.far, &pair.near)] {
            from.tag_send(0, "").detach();
            pair.finish(to.tag_recv(0)).unwrap();
        }
        pair
    }

    #[track_caller]
    pub fn finish<O: Operation>(&self, request: Request<O, Local>) -> O::Output<Local> {
        finish(&self.workers, request)
    }

    /// Drives simulated workers until nothing is on its way.
    pub fn settle(&self) {
        while (0..500).any(|_| turn(&self.workers)) {}
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        [&self.near, &self.far].into_iter().for_each(Endpoint::force_close);
    }
}

#[track_caller]
pub fn finish<O: Operation>(
    workers: &[LocalWorker],
    request: Request<O, Local>,
) -> O::Output<Local> {
    eventually("the request ends", || (turn(workers), request.is_finished()).1.then_some(()));
    request.wait()
}

fn turn(workers: &[LocalWorker]) -> bool {
    workers.iter().fold(false, |busy, worker| worker.progress() | busy)
}

/// Asserts that simulated workers take this long until `done`, give or take a hundredth or 2 ms.
#[track_caller]
pub fn assert_takes(time: Duration, sim: &Sim, workers: &[LocalWorker], done: impl Fn() -> bool) {
    let (start, slack) = (sim.now(), (time / 100).max(Duration::from_millis(2)));
    while !done() {
        assert!(sim.now() - start < time + slack, "it takes longer than {time:?}");
        if !(0..10).any(|_| turn(workers)) {
            sim.advance(slack / 100);
        }
    }
    assert!(sim.now() - start > time - slack, "it took only {:?}", sim.now() - start);
}
