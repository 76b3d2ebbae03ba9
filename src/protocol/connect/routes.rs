//! A worker's transports.

use std::net::SocketAddr;

use ucp_transport::{Driver, Network, Transport};

use crate::PassedOver;

pub(crate) struct Routes {
    pub network: Box<dyn Network>,
    pub transports: Vec<Box<dyn Transport>>,
    /// The names of those that may carry an endpoint, best first. The network's may be among them.
    pub order: Vec<&'static str>,
    /// Those that this worker has and does not use.
    pub unused: Vec<PassedOver>,
    /// The worker's own port is the first of these that can be bound.
    pub bind: Vec<SocketAddr>,
}

impl Routes {
    pub fn drivers(&mut self) -> impl Iterator<Item = &mut dyn Driver> {
        let transports =
            self.transports.iter_mut().map(|transport| &mut **transport as &mut dyn Driver);
        transports.chain([&mut *self.network as &mut dyn Driver])
    }

    pub fn settle(&mut self) {
        self.drivers().for_each(Driver::settle);
    }

    /// None for the network, whose lane is a second socket.
    pub(super) fn transport(&mut self, name: &str) -> Option<&mut Box<dyn Transport>> {
        self.transports.iter_mut().find(|transport| transport.name() == name)
    }

    pub(super) fn introduction(&self) -> Vec<u8> {
        [self.order.join(",").as_bytes(), &[0], self.network.identity()].concat()
    }

    /// The transports that a peer with `theirs` shares, in the order of the side that chooses.
    /// Each is there as often as it may be tried.
    pub(super) fn in_common(
        &self,
        theirs: &[u8],
        peer_chooses: bool,
        passed_over: &mut Vec<PassedOver>,
    ) -> Vec<&'static str> {
        let rank =
            |name: &str| theirs.split(|byte| *byte == b',').position(|it| it == name.as_bytes());
        let (mut common, lacking): (Vec<&'static str>, _) =
            self.order.iter().partition(|name| rank(name).is_some());
        if peer_chooses {
            common.sort_by_key(|name| rank(name));
        }
        passed_over.extend(self.unused.iter().cloned());
        passed_over
            .extend(lacking.iter().map(|name| PassedOver::new(name, "the peer does not use it")));
        let attempts = |name: &str| {
            self.transports.iter().find(|it| it.name() == name).map_or(1, |it| it.attempts())
        };
        common.into_iter().flat_map(|name| std::iter::repeat_n(name, attempts(name))).collect()
    }
}
