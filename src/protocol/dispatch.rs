//! Giving each frame of an open endpoint to its handler.

use ucp_transport::Incoming;

use super::messages::Loan;
use super::rails::Reaches;
use super::rma::Gate;
use super::service::Step;
use super::wire::Frame;
use super::{Id, Protocol};
use crate::Error;

impl Protocol {
    #[inline]
    pub(super) fn dispatch(&mut self, id: Id, incoming: &Incoming) -> Result<Step, Error> {
        match Frame::decode(&incoming.header) {
            Some(Frame::Eager { tag }) => self.on_eager(id, tag, incoming.len, None),
            Some(Frame::Stream {}) => self.on_stream(id, incoming),
            Some(Frame::Put { name, offset, end, epoch }) => {
                Ok(self.on_put(id, name, offset..end, epoch, incoming))
            }
            Some(Frame::Data { seq, attempt, offset }) => {
                self.on_data(id, seq, attempt, offset, incoming)
            }
            Some(Frame::GetData { slot, offset }) => self.on_get_data(id, slot, offset, incoming),
            Some(frame) => self.dispatch_rarer(id, frame, incoming.len),
            None => Err(bad_frame(incoming.header.kind)),
        }
    }

    #[inline(never)]
    fn dispatch_rarer(&mut self, id: Id, frame: Frame, payload: usize) -> Result<Step, Error> {
        let peer = &mut *self.peers[id];
        let reaches = match frame {
            Frame::Sync { seq, tag } => return self.on_eager(id, tag, payload, Some(seq)),
            Frame::Active { id: queue, shape } => return self.on_active(id, queue, shape, payload),
            Frame::Head { offset, shape } => return self.on_head(id, offset, shape, payload),
            Frame::GetList { slot, name } => return self.on_get_list(id, slot, name, payload),
            Frame::Extents { slot } => return self.on_extents(id, slot, payload),
            Frame::StreamLent { from, len, ticket } if payload == 0 => {
                return self.on_stream_lent(id, from, len, ticket);
            }
            _ if payload == 0 => {
                peer.out.lane.skip();
                None
            }
            Frame::Announce { .. }
            | Frame::Lent { .. }
            | Frame::Resolved { .. }
            | Frame::Gate { .. } => {
                Some(Box::new(Reaches::read(&mut *peer.out.lane, payload, peer.rails.count())?))
            }
            _ => return Err(bad_frame(frame.encode().kind)),
        };
        self.dispatch_control(id, frame, reaches).map(|()| Step::Took(0))
    }

    fn dispatch_control(
        &mut self,
        id: Id,
        frame: Frame,
        reaches: Option<Box<Reaches>>,
    ) -> Result<(), Error> {
        match frame {
            Frame::Credit { class, amount, dry } => self.on_credit(id, class, amount, dry),
            Frame::Flush {} => self.on_flush(id),
            Frame::Flushed { count, refusal, first, last } => {
                self.on_flushed(id, count, refusal.map(|refusal| (refusal, first..=last)))?;
            }
            Frame::Close {} => self.on_close(id),
            Frame::Announce { seq, tag, len, ticket, kind } => {
                self.on_announce(id, seq, (tag, kind), len, Loan::new(ticket, reaches, len))?;
            }
            Frame::Lent { seq, attempt, len, ticket } => {
                self.on_lent(id, (seq, attempt), Loan::new(ticket, reaches, len))?;
            }
            Frame::Withdraw { seq } => self.on_withdraw(id, seq),
            Frame::Recall { seq } => self.on_recall(id, seq),
            Frame::Fetch { seq, attempt, from, lend } => {
                self.on_fetch(id, (seq, attempt), from, lend)?
            }
            Frame::Stop { seq } => self.on_stop(id, seq),
            Frame::Done { seq, verdict } => self.on_done(id, seq, verdict),
            Frame::Hasten { below } => self.on_hasten(id, below),
            Frame::StreamTaken { pieces, unreadable } => {
                self.on_stream_taken(id, pieces, unreadable)?
            }
            Frame::StreamEnd { cut } => self.on_stream_end(id, cut),
            Frame::Get { slot, name, offset, len } => self.on_get(id, slot, name, offset, len)?,
            Frame::GetCancel { slot } => self.on_get_cancel(id, slot),
            Frame::Check { slot, name, end } => self.on_check(id, slot, name, end)?,
            Frame::Update { name, offset, update, epoch } => {
                self.on_update(id, (name, offset), &update, epoch)
            }
            Frame::FetchUpdate { slot, name, offset, update } => {
                self.on_try_update(id, slot, (name, offset), &update)?;
            }
            Frame::Fetched { slot, old } => self.on_fetched(id, slot, old)?,
            Frame::Resolve { slot, name } => self.on_resolve(id, slot, name)?,
            Frame::Gate { slot, writable, ticket } => {
                self.on_gate(id, slot, Gate::new(ticket, writable, reaches))?
            }
            Frame::Resolved { slot, len, access, writable, ticket } => {
                self.on_resolved(id, slot, (len, access), Gate::new(ticket, writable, reaches))?;
            }
            Frame::Refused { slot, refusal } => self.on_refused(id, slot, refusal)?,
            Frame::RailOpen { rail, card } => self.on_rail_open(id, rail, card)?,
            Frame::RailOpened { rail, served, card } => {
                self.on_rail_opened(id, rail, served.then_some(card))?;
            }
            Frame::RailShut { rail } => self.on_rail_shut(id, rail)?,
            _ => return Err(Error::protocol("a handshake frame on an open endpoint")),
        }
        Ok(())
    }
}

#[cold]
fn bad_frame(kind: u8) -> Error {
    Error::protocol(format_args!("a bad frame of kind {kind}"))
}
