//! What has been done with one peer.

use super::{Id, Protocol, Verb};
use crate::{Counters, Usage};

#[derive(Clone, Default)]
pub(super) struct Counts {
    /// The operations and their bytes, by verb. Messages that arrive count as tagged receives.
    done: [(u64, u64); Verb::StreamReceive as usize + 1],
    pub failed: u64,
}

impl Counts {
    #[inline(always)]
    pub fn add(&mut self, verb: Verb, len: usize) {
        let (count, bytes) = &mut self.done[verb as usize];
        (*count, *bytes) = (count.wrapping_add(1), bytes.wrapping_add(len as u64));
    }

    pub fn merge(&mut self, other: &Self) {
        for (own, other) in self.done.iter_mut().zip(other.done) {
            *own = (own.0.wrapping_add(other.0), own.1.wrapping_add(other.1));
        }
        self.failed += other.failed;
    }

    fn publish(&self) -> Counters {
        let [tagged, active, stream, _, put, get, atomic, messages, bytes] = self.done;
        Counters {
            messages_sent: tagged.0.wrapping_add(active.0),
            message_bytes_sent: tagged.1.wrapping_add(active.1),
            messages_received: messages.0,
            message_bytes_received: messages.1,
            stream_bytes_sent: stream.1,
            stream_bytes_received: bytes.1,
            puts: put.0,
            put_bytes: put.1,
            gets: get.0,
            get_bytes: get.1,
            atomics: atomic.0,
            failures: self.failed,
        }
    }
}

impl Protocol {
    pub fn peer_counters(&self, peer: Id) -> Counters {
        self.peers[peer].counts.publish()
    }

    pub fn counters(&self) -> Counters {
        let mut all = self.retired_counts.clone();
        self.peers.iter().for_each(|(_, peer)| all.merge(&peer.counts));
        all.publish()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            open_endpoints: self.open_peers().count(),
            requests: self.requests.count(),
            unexpected_messages: self.matching.count_unexpected(),
            budget_used: self.budget.used_bytes(),
        }
    }
}
