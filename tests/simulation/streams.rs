//! Streams: what is read is what the sends were said to have sent, in their order.

use ucp::{ErrorKind, Outcome};
use ucp_sim::TRAITS;

use crate::bytes::{joined, payload};
use crate::links::End;
use crate::same::assert_same;
use crate::tasks::{Ending, Temper, is_asked_for};
use crate::world::World;

/// One direction.
#[derive(Default)]
pub struct Stream {
    sends: Vec<Send>,
    read: Vec<u8>,
    /// A read that drains it has met the end, or an error.
    is_over: bool,
    is_draining: bool,
    is_shut: bool,
}

struct Send {
    bytes: &'static [u8],
    epoch: usize,
    /// With no count, none of it or all of it was sent, unless the stream failed.
    count: Option<usize>,
}

impl Stream {
    /// If so, the sends behind the cut fail.
    pub fn may_be_cut(&self) -> bool {
        self.is_shut
            || self.sends.iter().rev().skip(1).any(|send| send.count != Some(send.bytes.len()))
    }
}

impl World {
    pub fn send_stream(&mut self) {
        // A send whose fate is not known is recognised by its first bytes.
        let (from, id, len) = (self.some_end(), self.new_id(), self.some_len(self.max_len).max(8));
        let (host, epoch, bytes) = (self[from].host, self[from].flushes, payload(id, len));
        let (source, at) = (self.list(host, bytes), self[from].stream.sends.len());
        self[from].stream.sends.push(Send { bytes, epoch, count: None });
        let request = self[from].endpoint.stream_send(source);
        let label = format!("stream send {at} ({len} bytes) from {from:?}");
        self.watch((label, host, Temper::Send), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain(from, &result, &[(ErrorKind::Closed, world[from].stream.may_be_cut())]);
            let stream = &mut world[from].stream;
            stream.sends[at].count = match result.as_ref().map_err(|it| (it.kind(), it.outcome())) {
                Ok(_) => Some(len),
                Err((_, Outcome::Withdrawn)) => Some(0),
                Err((kind, Outcome::Partial(count))) if is_asked_for(kind) => Some(count),
                Err(_) => None,
            };
            world.reuse_either(result);
        });
    }

    pub fn try_send_stream(&mut self) {
        let (from, id, len) = (self.some_end(), self.new_id(), self.some_len(TRAITS.eager).max(8));
        let (epoch, bytes) = (self[from].flushes, payload(id, len));
        let result = self[from].endpoint.try_stream_send(bytes);
        self.trace(format_args!("try of {len} stream bytes from {from:?}: {result:?}"));
        let count = Some(if let Ok(true) = result { len } else { 0 });
        self[from].stream.sends.push(Send { bytes, epoch, count });
        self.explain(from, &result, &[(ErrorKind::Closed, self[from].stream.may_be_cut())]);
    }

    pub fn shut_stream(&mut self) {
        let from = self.some_end();
        self[from].stream.is_shut = true;
        let task = (format!("shutdown of {from:?}"), self[from].host, Temper::Send);
        self.watch(task, self[from].endpoint.stream_shutdown(), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain(from, &result, &[(ErrorKind::Closed, true)]);
        });
    }

    pub fn receive_stream(&mut self) {
        let (end, len, exact) = (self.some_end(), self.some_len(self.max_len), self.random.bool());
        self.read(end, len.max(1), exact);
    }

    fn read(&mut self, end: End, len: usize, exact: bool) {
        let (host, id) = (self[end].host, self.new_id());
        let (room, endpoint) = (self.blank(host, len), &self[end].endpoint);
        let request =
            if exact { endpoint.stream_recv_exact(room) } else { endpoint.stream_recv(room) };
        let label = format!("read {id} ({len} bytes, exact: {exact}) at {end:?}");
        self.watch((label, host, Temper::Receive), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            let may_end = world.links[end.0].ended || world[end.far()].stream.is_shut;
            let possible = [(ErrorKind::AbortedByPeer, true), (ErrorKind::UnexpectedEof, may_end)];
            world.explain(end, &result, &possible);
            let (list, count, is_over) = match result {
                Ok((list, count)) => {
                    assert!(!exact || count == len, "S2");
                    assert!(count > 0 || may_end, "S4");
                    (list, count, count == 0)
                }
                Err(failure) => {
                    let count = if let Outcome::Partial(it) = failure.outcome() { it } else { 0 };
                    (failure.into_buffer().unwrap(), count, true)
                }
            };
            let stream = &mut world[end.far()].stream;
            stream.read.extend(&joined(&list)[..count]);
            stream.is_over |= is_over && std::mem::take(&mut stream.is_draining);
            stream.is_draining = false;
            world.reuse(list);
        });
    }

    /// Keeps a read posted on each stream until it is over, and returns whether it posted one.
    pub fn drain_streams(&mut self) -> bool {
        let before = self.tasks.len();
        for end in self.ends() {
            let stream = &mut self[end.far()].stream;
            if !stream.is_over && !std::mem::replace(&mut stream.is_draining, true) {
                self.read(end, self.max_len, false);
            }
        }
        self.tasks.len() > before
    }

    pub fn audit_streams(&self) {
        for end in self.ends() {
            let mut rest = &self[end].stream.read[..];
            for (at, &Send { bytes, epoch, count }) in self[end].stream.sends.iter().enumerate() {
                let here = count.unwrap_or(bytes.len()).min(rest.len());
                if count.is_none() && rest[..here] != bytes[..here] {
                    continue;
                }
                assert_same(rest.split_off(..here).unwrap(), &bytes[..here]);
                let is_owed = epoch < self[end].confirmed;
                assert!(!is_owed || count.is_none_or(|it| it == here), "{end:?} lost send {at}");
            }
            assert!(rest.is_empty(), "{} bytes came from nowhere to {:?}", rest.len(), end.far());
        }
    }
}
