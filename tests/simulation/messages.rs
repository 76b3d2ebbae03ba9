//! Tagged and active messages: each arrives whole, at most once, and as its sender was told.

use ucp::{ActiveMessage, EndpointId, ErrorKind, Failure, Local, Outcome, Received, TagPattern};
use ucp_sim::TRAITS;

use crate::bytes::{List, joined, payload};
use crate::links::End;
use crate::same::assert_same;
use crate::tasks::{Ending, Temper, Verdict};
use crate::windows::Place;
use crate::world::World;

pub struct Message {
    pub from: End,
    pub len: usize,
    /// How many flushes came before it.
    epoch: usize,
    told: Told,
    consumed: bool,
    /// It was consumed, and not by truncation.
    delivered: bool,
    rejected: bool,
    /// The put whose notice it is.
    pub announces: Option<(Place, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Told {
    Nothing,
    Sent,
    Withdrawn,
}

/// A tag is the message's number, and then a channel in three bits. The receives of this channel
/// are never interrupted, so its order can be checked.
const ORDERED: u64 = 4;
const ACTIVE_ID: u64 = 9;

/// A liar may have changed the header.
fn number_of(message: &ActiveMessage<Local>) -> usize {
    message.header().try_into().map_or(usize::MAX, usize::from_le_bytes)
}

impl World {
    /// Returns its number and its tag.
    pub fn new_message(&mut self, from: End, len: usize) -> (usize, u64) {
        let (number, epoch) = (self.messages.len(), self[from].flushes);
        self.messages.push(Message {
            from,
            len,
            epoch,
            told: Told::Nothing,
            consumed: false,
            delivered: false,
            rejected: false,
            announces: None,
        });
        (number, (number as u64) << 3 | self.random.u64(..=ORDERED))
    }

    pub fn tell_sender(&mut self, number: usize, result: &impl Verdict) {
        self.messages[number].told = match result.error().map(ucp::Error::outcome) {
            None => Told::Sent,
            Some(Outcome::Withdrawn) => Told::Withdrawn,
            Some(_) => Told::Nothing,
        };
    }

    pub fn try_send_message(&mut self) {
        let (from, len) = (self.some_end(), self.some_len(TRAITS.eager));
        let (number, tag) = self.new_message(from, len);
        let result = self[from].endpoint.try_tag_send(tag, payload(number, len));
        self.trace(format_args!("try of message {number} from {from:?}: {result:?}"));
        self.explain(from, &result, &[]);
        self.messages[number].told =
            if let Ok(true) = result { Told::Sent } else { Told::Withdrawn };
    }

    pub fn send_message(&mut self) {
        let (from, len) = (self.some_end(), self.some_len(self.max_len));
        let (host, (number, tag)) = (self[from].host, self.new_message(from, len));
        let (source, kind) = (self.list(host, payload(number, len)), self.random.u8(..6));
        let endpoint = &self[from].endpoint;
        let request = match kind {
            0 => endpoint.tag_send_sync(tag, source),
            1 | 2 => endpoint.am_send(ACTIVE_ID, &number.to_le_bytes(), source),
            _ => endpoint.tag_send(tag, source),
        };
        let label = format!("message {number} (kind {kind}, channel {}, {len} bytes)", tag & 7);
        self.watch(
            (format!("{label} from {from:?}"), host, Temper::Send),
            request,
            move |world, it| {
                let Ending::Result(result) = it else { return };
                let rejected = world.messages[number].rejected;
                world.explain(from, &result, &[(ErrorKind::Rejected, rejected)]);
                world.tell_sender(number, &result);
                world.reuse_either(result);
            },
        );
    }

    pub fn has_rejected(&self, from: End) -> bool {
        self.messages.iter().any(|message| message.from == from && message.rejected)
    }

    pub fn deliver(&mut self, number: usize, bytes: &[u8]) {
        assert_same(bytes, payload(number, bytes.len()));
        self.messages[number].delivered = true;
    }

    pub fn consume(&mut self, number: usize, receiver: (usize, EndpointId), len: usize) {
        self.check_message(number, receiver, len);
        let message = &mut self.messages[number];
        assert!(!std::mem::replace(&mut message.consumed, true), "message {number} came twice");
        if let Some((place, put)) = message.announces {
            self.assert_landed(place, put);
        }
    }

    pub fn check_message(&self, number: usize, receiver: (usize, EndpointId), len: usize) {
        let message = &self.messages[number];
        let to = &self[message.from.far()];
        let expected = ((to.host, to.endpoint.id()), message.len);
        assert_eq!((receiver, len), expected, "message {number}");
    }

    /// Returns the message's tag. An active one's `number` is known before.
    fn take(
        &mut self,
        host: usize,
        number: Option<usize>,
        result: Result<Received<List>, Failure<List>>,
    ) -> Option<u64> {
        let (tag, len, sender, list) = match result {
            Ok(Received { buffer, len, tag, sender, .. }) => {
                let number = number.unwrap_or(tag as usize >> 3);
                self.deliver(number, &joined(&buffer)[..len]);
                (tag, len, sender, buffer)
            }
            Err(failure) => {
                let (outcome, list) = (failure.outcome(), failure.into_buffer().unwrap());
                let Outcome::Consumed(it) = outcome else {
                    self.reuse(list);
                    return None;
                };
                assert!(it.len > joined(&list).len(), "a message that fitted was truncated");
                (it.tag, it.len, it.sender, list)
            }
        };
        self.consume(number.unwrap_or(tag as usize >> 3), (host, sender), len);
        self.reuse(list);
        Some(tag)
    }

    pub fn explain_receive(&self, at: Option<End>, result: &impl Verdict) {
        let possible = [(ErrorKind::Truncated, true), (ErrorKind::AbortedByPeer, true)];
        match (at, result.error()) {
            (Some(end), _) => self.explain(end, result, &possible),
            (None, Some(error)) => {
                let kind = error.kind();
                let explained =
                    possible.contains(&(kind, true)) || crate::tasks::is_asked_for(kind);
                assert!(explained, "P3.4: {error:?}");
            }
            (None, None) => {}
        }
    }

    fn some_room(&mut self, host: usize) -> List {
        let len = if self.random.u8(..3) == 0 { self.some_len(self.max_len) } else { self.max_len };
        self.blank(host, len)
    }

    pub fn receive_tagged(&mut self) {
        let (end, id) = (self.some_end(), self.new_id());
        let (host, (pattern, wanted, mask)) = (self[end].host, self.some_pattern());
        let room = self.some_room(host);
        let (worker, endpoint) = (&self.hosts[host].worker, &self[end].endpoint);
        let (request, bound) = match id % 3 {
            0 => (worker.tag_recv_into(pattern, room), None),
            1 => (endpoint.tag_recv_into(pattern, room), Some(end)),
            _ => match endpoint.try_tag_claim(pattern) {
                Some(claim) if id % 5 > 0 => (claim.recv_into(room), Some(end)),
                _ => return,
            },
        };
        let label = format!("receive {id} ({wanted} under {mask}) at {bound:?}");
        self.watch((label, host, Temper::Receive), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain_receive(bound, &result);
            if let Some(tag) = world.take(host, None, result) {
                let from = world.messages[tag as usize >> 3].from;
                assert!(
                    (tag ^ wanted) & mask == 0 && bound.is_none_or(|it| it == from.far()),
                    "T1"
                );
            }
        });
    }

    pub fn receive_in_order(&mut self) {
        if self.tasks.iter().filter(|task| task.temper == Temper::Patient).count() >= 8 {
            return;
        }
        let (end, id) = (self.some_end(), self.new_id());
        let (host, pattern) = (self[end].host, TagPattern::masked(ORDERED, ORDERED));
        let room = self.some_room(host);
        let request = self[end].endpoint.tag_recv_into(pattern, room);
        let label = format!("ordered receive {id} at {end:?}");
        self.watch((label, host, Temper::Patient), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain_receive(Some(end), &result);
            if let Some(tag) = world.take(host, None, result) {
                world[end].in_order.insert(id, tag as usize >> 3);
                assert!(world[end].in_order.values().is_sorted(), "T2");
            }
        });
    }

    pub fn receive_active(&mut self) {
        let host = self.random.usize(..self.hosts.len());
        let Some(message) = self.hosts[host].worker.am_recv(ACTIVE_ID).test() else { return };
        let message = message.unwrap();
        let number = number_of(&message);
        if self.random.u8(..8) == 0 && number < self.messages.len() {
            self.trace(format_args!("message {number} is rejected"));
            return self.messages[number].rejected = true;
        }
        let room = self.some_room(host);
        self.receive_parts((host, Temper::Receive), message, room);
    }

    fn receive_parts(
        &mut self,
        (host, temper): (usize, Temper),
        it: ActiveMessage<Local>,
        room: List,
    ) {
        let (number, label) = (number_of(&it), format!("receive of message {}", number_of(&it)));
        self.watch((label, host, temper), it.recv_into(room), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain_receive(Some(world.messages[number].from), &result);
            world.take(host, Some(number), result);
        });
    }

    /// Receives the messages that are waiting, and returns whether there was one.
    pub fn drain_messages(&mut self) -> bool {
        let before = self.tasks.len();
        for host in 0..self.hosts.len() {
            while let Some(message) = self.hosts[host].worker.am_recv(ACTIVE_ID).test() {
                let message = message.unwrap();
                let room = self.blank(host, message.total_len().min(self.max_len));
                self.receive_parts((host, Temper::Watched), message, room);
            }
            while let Some(claim) = self.hosts[host].worker.try_tag_claim(TagPattern::ANY) {
                self.receive_claim((host, Temper::Watched), claim);
            }
        }
        self.tasks.len() > before
    }

    pub fn audit_messages(&self) {
        for (number, it) in self.messages.iter().enumerate() {
            assert!(
                !(it.told == Told::Withdrawn && it.delivered),
                "withdrawn message {number} came"
            );
            let is_owed = it.told == Told::Sent && it.epoch < self[it.from].confirmed;
            assert!(!is_owed || it.consumed || it.rejected, "message {number} was lost");
        }
    }
}
