//! Two workers of one thread, and an endpoint between them.

use std::time::Duration;

use ucp::op::Operation;
use ucp::{Builder, Endpoint, GenericWorker, Local, Mode, Request};

pub struct Pair<M: Mode = Local> {
    pub near: Endpoint<M>,
    pub far: Endpoint<M>,
    pub workers: [GenericWorker<M>; 2],
}

impl<M: Mode> Pair<M> {
    pub fn new(transport: &str, build: fn(Builder) -> ucp::Result<GenericWorker<M>>) -> Self {
        let builder = || Builder::new().transports([transport]).bind("127.0.0.1:0").thread(false);
        let workers = [(); 2].map(|()| build(builder().linger(Duration::ZERO)).unwrap());
        let near = finish(&workers, workers[0].connect(workers[1].address().unwrap())).unwrap();
        Self { near, far: workers[1].endpoints().remove(0), workers }
    }

    pub fn finish<O: Operation>(&self, request: Request<O, M>) -> O::Output<M> {
        finish(&self.workers, request)
    }
}

fn finish<O: Operation, M: Mode>(
    workers: &[GenericWorker<M>],
    request: Request<O, M>,
) -> O::Output<M> {
    while !request.is_finished() {
        if !workers.iter().fold(false, |busy, worker| worker.progress() | busy) {
            // The next turn then looks at the sockets, and does not wait for a tick.
            workers.iter().for_each(|worker| _ = worker.arm());
        }
    }
    request.wait()
}
