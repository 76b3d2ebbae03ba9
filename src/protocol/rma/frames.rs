//! Puts and gets that go in frames.

use bytes::BufMut;

use super::replies::Awaited;
use super::transfer::Way;
use super::{Direction, LISTED, Run, Transfer};
use crate::memory::Held;
use crate::protocol::jobs::{COPY_CHUNK, Job, PIECE_COST, Progress};
use crate::protocol::outlet::{MAX_SPANS, Outlet};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol};

impl Outlet {
    /// Sends the first bytes of a run, of a put whose last byte is before `end`. Returns their number.
    pub fn send_put(
        &mut self,
        (name, end, epoch): (u128, usize, u64),
        data: &Held,
        run: Run,
    ) -> Option<usize> {
        let spans = data.spans(run.local..run.local + run.len.min(self.traits.chunk));
        let frame = Frame::Put { name, offset: run.remote, end, epoch };
        self.send_spans(frame, spans.take(MAX_SPANS)).inspect(|_| self.count_write())
    }
}

impl Protocol {
    pub(super) fn use_frames(&mut self, peer: Id, id: Id) {
        let (slot, initiator) = (&mut self.requests[id], &mut self.peers[peer].initiator);
        let (scattered, mut queue) = (slot.is_scattered(), &mut initiator.asking);
        if let Op::Transfer(transfer) = &mut slot.op {
            transfer.way = Way::Frames;
            if transfer.direction == Direction::Put {
                let len = transfer.len;
                return self.add_send_job(peer, len, Job::Put(id));
            }
            transfer.done = 0;
            if scattered && transfer.len > 0 {
                (transfer.way, queue) = (Way::Listed(0), &mut initiator.listing);
            }
        }
        enqueue(queue, id, |id| self.requests.is_pending(*id));
    }

    pub(in crate::protocol) fn send_put(&mut self, peer: Id, id: Id) -> Progress {
        let Some(slot) = self.requests.pending(id) else { return Progress::Done(0) };
        let Op::Transfer(transfer @ Transfer { len, done, confirms, .. }) = slot.op else {
            return Progress::Done(0);
        };
        let (put, run) = (transfer.label(slot.epoch), slot.run(done..len));
        let Some(moved) = self.peers[peer].out.send_put(put, &slot.data, run) else {
            return Progress::Blocked;
        };
        self.transfer_of(id).done += moved;
        if done + moved < len {
            return Progress::More(moved + PIECE_COST);
        }
        if confirms {
            self.check_put(peer, id)
        } else {
            self.finish_when_gone(peer, id)
        }
        Progress::Done(moved)
    }

    /// Asks the target whether it has taken all the frames of a put. A key never becomes good again,
    /// so it has if the key is good after them.
    pub(super) fn check_put(&mut self, peer: Id, id: Id) {
        self.transfer_of(id).way = Way::Checking;
        enqueue(&mut self.peers[peer].initiator.asking, id, |id| self.requests.is_pending(*id));
        self.activate(peer);
    }

    /// Sends a request's one frame, and returns whether there was a slot and room.
    pub(super) fn send_question(&mut self, peer: Id, id: Id) -> bool {
        let Some(request) = self.requests.pending(id) else { return true };
        let Op::Transfer(transfer) = &mut request.op else { return self.send_atomic(peer, id) };
        let Peer { initiator, out, .. } = &mut *self.peers[peer];
        let Transfer { name, offset, end, len, .. } = *transfer;
        if transfer.direction == Direction::Put {
            let check = |slot| Frame::Check { slot, name, end };
            return initiator.ask(out, Awaited::Check(id), check, &[]).is_some();
        }
        let awaited = Awaited::Bytes { request: id, start: 0, len, done: 0, ranges: 0 };
        let slot = initiator.ask(out, awaited, |slot| Frame::Get { slot, name, offset, len }, &[]);
        slot.map(|slot| transfer.way = Way::Asked(slot)).is_some()
    }

    /// Asks for the ranges of a get, many to a frame, and returns whether all have been asked for.
    pub(super) fn send_lists(&mut self, peer: Id, id: Id) -> bool {
        let Peer { initiator, out, .. } = &mut *self.peers[peer];
        while let Some(request) = self.requests.pending(id)
            && let Op::Transfer(Transfer { name, len: whole, done: start, .. }) = request.op
            && start < whole
        {
            if initiator.listed + PER_LIST > LISTED {
                return false;
            }
            let (mut list, mut len, mut ranges) = ([0; 16 * PER_LIST], 0, 0);
            let mut rest = &mut list[..];
            for run in request.runs(start..whole).take(PER_LIST.min(out.traits.eager / 16)) {
                rest.put_u64_le(run.remote as u64);
                rest.put_u64_le(run.len as u64);
                (len, ranges) = (len + run.len, ranges + 1);
                // So that the target starts while the rest is being asked for.
                if len >= COPY_CHUNK {
                    break;
                }
            }
            let awaited = Awaited::Bytes { request: id, start, len, done: 0, ranges };
            let frame = |slot| Frame::GetList { slot, name };
            if initiator.ask(out, awaited, frame, &list[..16 * ranges]).is_none() {
                return false;
            }
            initiator.listed += ranges;
            if let Op::Transfer(transfer) = &mut request.op {
                transfer.done += len;
            }
        }
        true
    }

    /// Tells the target to stop answering gets.
    pub(super) fn cancel_slots(&mut self, peer: Id, slots: Vec<usize>) {
        if self.peers[peer].is_open() {
            slots.into_iter().for_each(|slot| self.queue_control(peer, Frame::GetCancel { slot }));
        }
    }
}

const PER_LIST: usize = 128;
