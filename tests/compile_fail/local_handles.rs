//! A `LocalWorker` has no lock, so none of its handles may reach another thread.
//!
//! A `Send` bound that fails names the private types in the way. This asks without failing, and
//! then fails on the answers, which are all `false` for the local handles.

use std::marker::PhantomData;

use ucp::{AbortHandle, ConnectionRequest, Endpoint, Listener, Local, LocalWorker};
use ucp::{Request, Window, Worker, op};

struct Probe<T>(PhantomData<T>);

trait Otherwise {
    const SEND: bool = false;
    const SYNC: bool = false;
}

impl<T> Otherwise for Probe<T> {}

impl<T: Send> Probe<T> {
    const SEND: bool = true;
}

impl<T: Sync> Probe<T> {
    const SYNC: bool = true;
}

struct CrossesThreads<const YES: bool>;

macro_rules! probe {
    ($handle:ty) => {
        CrossesThreads::<{ Probe::<$handle>::SEND || Probe::<$handle>::SYNC }>
    };
}

fn main() {
    let _: CrossesThreads<true> = probe!(Worker);
    let local: [CrossesThreads<false>; 7] = [
        probe!(LocalWorker),
        probe!(Endpoint<Local>),
        probe!(Listener<Local>),
        probe!(ConnectionRequest<Local>),
        probe!(Window<Local>),
        probe!(Request<op::Done, Local>),
        probe!(AbortHandle<Local>),
    ];
    let _: [CrossesThreads<true>; 7] = local;
}
