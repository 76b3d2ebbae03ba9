//! Both ends of a connection in one process, on different devices, so that a test sees both.

use ucp::{Access, Buffer, Builder, Endpoint, Key, Mode, Window, Worker};

use super::link::{self, MTU};
use crate::harness::case::{ANY_PORT, Case, MIB};
use crate::harness::devices::Side;
use crate::harness::until_caught;

pub struct Party {
    pub endpoint: Endpoint,
    pub worker: Worker,
    case: Case,
}

/// The near party and the far one.
pub fn connect(case: &Case) -> [Party; 2] {
    connect_with(case, |builder| builder)
}

pub fn connect_with(case: &Case, settings: impl Fn(Builder) -> Builder) -> [Party; 2] {
    let [near, far] = [*case, case.peer()].map(|it| settings(it.builder()).build().unwrap());
    let listener = far.listen(ANY_PORT).unwrap();
    let connect = near.connect(listener.local_addr());
    let far = Party { endpoint: listener.accept().wait().unwrap(), worker: far, case: case.peer() };
    [Party { endpoint: connect.wait().unwrap(), worker: near, case: *case }, far]
}

impl Party {
    /// A registered buffer, which the devices use where it lies.
    pub fn filled(&self, len: usize, seed: u64) -> Buffer {
        self.worker.register(self.case.filled(&self.worker, len, seed)).wait().unwrap()
    }

    pub fn expose(&self, len: usize, seed: u64) -> Window {
        self.worker.expose(self.case.filled(&self.worker, len, seed), Access::ReadWrite).unwrap()
    }

    pub fn open_rails(&self, key: &Key) {
        open_rails(self.case.side, &self.endpoint, key);
    }
}

/// Reads from a window of at least 1 MiB until both links carry that. It needs the links to itself.
pub fn open_rails<M: Mode>(side: Side, endpoint: &Endpoint<M>, key: &Key) {
    let ports: Vec<_> = side.devices().iter().map(|device| format!("{device}:1")).collect();
    assert_eq!(endpoint.rails(), ports);
    until_caught("both rails in use", || {
        let get = || drop(endpoint.get(key, 0, vec![0; MIB]).wait().unwrap());
        link::packets_to(side, get).iter().all(|packets| packets * MTU >= MIB / 4)
    });
}

pub fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.len()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

pub fn counter(worker: &Worker, name: &str) -> u64 {
    worker.transport_counters().iter().find(|counter| counter.name == name).unwrap().value
}
