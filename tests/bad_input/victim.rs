//! The worker at which a faulty peer is aimed, and what must go on working beside it.

use std::net::SocketAddr;

use ucp::{Access, Builder, Endpoint, Listener, Window, Worker};

use crate::harness::case::ANY_PORT;
use crate::harness::pattern;
use crate::wire::{ACCEPT, CREDIT, JOIN, Wire};

pub struct Victim {
    pub worker: Worker,
    pub listener: Listener,
    pub window: Window,
    bystanders: [Endpoint; 2],
}

/// A peer that has shaken hands properly, and given credit for anything.
pub struct Faulty {
    pub first: Wire,
    pub lane: Wire,
    /// The victim's end.
    pub endpoint: Endpoint,
}

impl Victim {
    pub const WINDOW_LEN: usize = 1 << 20;

    pub fn new(builder: Builder) -> Self {
        let worker = builder.build().unwrap();
        let listener = worker.listen(ANY_PORT).unwrap();
        let window = worker.expose(pattern::bytes(Self::WINDOW_LEN, 1), Access::ReadWrite).unwrap();
        Self { bystanders: connect(&worker, &listener), worker, listener, window }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    pub fn admit(&self) -> Faulty {
        let (first, secret) = Wire::greet(self.address());
        let mut lane = Wire::connect(self.address());
        lane.send(&JOIN.with(&secret));
        let endpoint = self.listener.accept().wait().unwrap();
        lane.expect(ACCEPT);
        lane.send(&[0, 1, 2, 3].map(|class| CREDIT.with(&[class, 1 << 30, 0])).concat());
        Faulty { first, lane, endpoint }
    }

    /// Its other endpoints and its listener work, and no faulty connection waits on the listener.
    pub fn assert_unharmed(&self) {
        for [near, far] in [&self.bystanders, &connect(&self.worker, &self.listener)] {
            let send = near.tag_send(1, pattern::bytes(100_000, 2));
            assert!(far.tag_recv(1).wait().unwrap()[..] == send.wait().unwrap());
        }
    }

    pub fn assert_window_untouched(&self) {
        let mut bytes = vec![0; Self::WINDOW_LEN];
        self.window.read(0, &mut bytes).unwrap();
        pattern::check(&bytes, 1, 0);
    }
}

pub fn connect(worker: &Worker, listener: &Listener) -> [Endpoint; 2] {
    let connect = worker.connect(listener.local_addr());
    let far = listener.accept().wait().unwrap();
    assert_eq!(far.peer_id(), Some(worker.id()));
    [connect.wait().unwrap(), far]
}
