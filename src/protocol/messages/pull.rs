//! Reading an announced message from its sender's memory. It counts as received only once its grant
//! has been found standing after the last byte.

use std::ops::Range;

use ucp_transport::Ticket;

use super::serve::LENT_ABOVE;
use crate::protocol::jobs::{COPY_CHUNK, Job, PIECE_COST, Progress, Queue};
use crate::protocol::rails::{Cargo, Checked, Reaches};
use crate::protocol::{Direction, Id, Protocol};
use crate::{EndpointId, Envelope, Error};

/// The sender's leave to read a message, or one buffer of it.
pub(in crate::protocol) struct Loan {
    ticket: Ticket,
    /// None if the lane itself does the reading.
    reaches: Option<Box<Reaches>>,
    pub(super) range: Range<usize>,
}

impl Loan {
    /// For the first `len` bytes.
    pub fn new(ticket: Ticket, reaches: Option<Box<Reaches>>, len: usize) -> Option<Self> {
        (ticket.place != 0).then_some(Self { ticket, reaches, range: 0..len })
    }

    pub(super) fn is_by_rail(&self) -> bool {
        self.reaches.is_some()
    }
}

impl Protocol {
    /// The sender answers a fetch with a loan of the next bytes, instead of frames.
    pub(in crate::protocol) fn on_lent(
        &mut self,
        peer: Id,
        (seq, attempt): (u64, u64),
        loan: Option<Loan>,
    ) -> Result<(), Error> {
        let Some(&id) = self.peers[peer].messages_in.announced.get(&seq) else { return Ok(()) };
        let message = &mut self.matching.messages[id];
        let len = message.envelope.len;
        let Some(remote) = message.remote().filter(|it| it.attempt == attempt) else {
            return Ok(());
        };
        let Some(done) = remote.done else { return Ok(()) };
        // Each loan is answered, so short ones would let a peer that never reads queue endless replies.
        let asked = remote.may_borrow && remote.loan.is_none();
        let loan =
            loan.filter(|loan| asked && (LENT_ABOVE + 1..=len - done).contains(&loan.range.end));
        let loan = loan.ok_or_else(|| Error::protocol("a loan that does not fit its message"))?;
        remote.loan = Some(Loan { range: done..done + loan.range.end, ..loan });
        self.start_pull(peer, id);
        Ok(())
    }

    pub(super) fn start_pull(&mut self, peer: Id, id: Id) {
        let message = &mut self.matching.messages[id];
        let receive = message.receive;
        let Some(remote) = message.remote() else { return };
        let Some(Loan { reaches: Some(reaches), range, .. }) = &remote.loan else {
            return self.add_job(peer, Queue::Copies, Job::Pull(id));
        };
        let cargo = (Cargo::Message(id, range.start), receive.filter(|_| remote.storage.is_none()));
        let (reaches, len) = (**reaches, range.len());
        let haul = self.start_haul(peer, cargo, (Direction::Get, None), reaches, len);
        if let Some(remote) = self.matching.messages[id].remote() {
            remote.haul = Some(haul);
        }
    }

    /// Copies the next piece through the lane.
    pub(in crate::protocol) fn pull(&mut self, peer: Id, id: Id) -> Progress {
        let Some(message) = self.matching.messages.get_mut(id) else { return Progress::Done(0) };
        let whole = message.envelope.len;
        let Some((done, Some(Loan { ticket, reaches: None, range }), _, into)) =
            message.transfer(&self.requests)
        else {
            return Progress::Done(0);
        };
        let lane = &mut self.peers[peer].out.lane;
        let into = into.room_at(*done, COPY_CHUNK.min(range.end - *done));
        let (offset, moved) = ((*done - range.start) as u64, into.len());
        *done += moved;
        let last = *done == range.end;
        if lane.get(ticket, offset, into, whole).is_err()
            || (last && !lane.claim(ticket, range.len() as u64))
        {
            self.fetch_instead(id);
        } else if last {
            self.end_loan(id);
        } else {
            return Progress::More(moved + PIECE_COST);
        }
        Progress::Done(moved)
    }

    /// A message's haul has ended.
    pub(in crate::protocol) fn on_pulled(&mut self, peer: Id, id: Id, whole: bool) {
        let Some(remote) = self.matching.messages[id].remote() else { return };
        remote.haul = None;
        match (&remote.loan, remote.attempt) {
            (&Some(Loan { ticket, .. }), attempt) if whole => {
                self.validate(peer, Checked::Message(id, attempt), &ticket)
            }
            _ => self.fetch_instead(id),
        }
    }

    pub(in crate::protocol) fn on_validated(&mut self, id: Id, attempt: u64, stood: bool) {
        let remote = self.matching.messages.get_mut(id).and_then(|message| message.remote());
        if remote.is_some_and(|remote| remote.is_moving() && remote.attempt == attempt) {
            if stood { self.end_loan(id) } else { self.fetch_instead(id) }
        }
    }

    /// All that was lent is here, and was on offer throughout.
    fn end_loan(&mut self, id: Id) {
        let message = &mut self.matching.messages[id];
        let Envelope { len, sender: EndpointId(peer), .. } = message.envelope;
        let Some(remote) = message.remote() else { return };
        match remote.loan.take_if(|loan| loan.range.end < len) {
            Some(loan) => {
                let fetch = remote.fetch(loan.range.end);
                self.queue_control(peer, fetch);
            }
            None => self.arrived(id),
        }
    }

    /// Either frames will work, or the next ones tell why the sender took the bytes back.
    fn fetch_instead(&mut self, id: Id) {
        if let Some(remote) = self.matching.messages[id].remote() {
            (remote.loan, remote.may_borrow) = (None, false);
        }
        self.restart_fetch(id);
    }
}
