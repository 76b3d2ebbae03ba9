//! Letting the receiver read an announced message where it lies.

use std::task::Poll;

use ucp_transport::{Grant, Registrations, Span, Ticket};

use crate::memory::Held;
use crate::protocol::outlet::Lender;
use crate::protocol::peer::Peer;
use crate::protocol::rails::{ONE_OFF, Reaches, is_worth_registering};

/// With no grant, the message must go in frames.
#[derive(Default)]
pub(super) struct Offer {
    pub grant: Option<Box<dyn Grant>>,
    pub reaches: Reaches,
}

impl Offer {
    pub fn ticket(&self) -> Ticket {
        self.grant.as_ref().map_or_else(Ticket::default, |grant| grant.ticket())
    }
}

impl Peer {
    /// What can go with the announcement. Only a memory handle is registered this early, so that
    /// messages which are never matched pin nothing else.
    pub(super) fn offer(&mut self, data: &Held, lender: Lender<'_>) -> Offer {
        let Some(bytes) = data.whole() else { return Offer::default() };
        if self.out.traits.direct.is_some() {
            return self.lend(bytes, lender);
        }
        let reach = |handle: &Registrations| {
            let worth_it = is_worth_registering(Some(handle), bytes.len());
            worth_it.then(|| self.rails.reaches(handle, bytes, lender.context.registrar()))
        };
        match self.rails.exist().then(|| data.with_registrations(reach)) {
            Some(Some(Some(Poll::Ready(reaches)))) => self.guard(reaches),
            _ => Offer::default(),
        }
    }

    /// What can be offered in place of frames for the buffer at `offset`, once that has been fetched.
    pub(super) fn offer_late(
        &mut self,
        seq: u64,
        data: &Held,
        offset: usize,
        lender: Lender<'_>,
    ) -> Poll<Offer> {
        let (part, bytes) = (data.part_at(offset).1, data.span_at(offset, usize::MAX));
        if self.out.traits.direct.is_some() {
            return Poll::Ready(self.lend(bytes, lender));
        }
        // The handle of a plain buffer had its chance with the announcement.
        let reused = || part.with_registrations(Registrations::is_reused) == Some(true);
        if bytes.len() < ONE_OFF && !(data.is_list() && reused()) {
            return Poll::Ready(Offer::default());
        }
        let reach = |it: &Registrations| self.rails.reaches(it, bytes, lender.context.registrar());
        let reaches = part.with_registrations(reach).unwrap_or_else(|| {
            let new = || Box::new(Registrations::new(bytes, false, true, true));
            reach(self.messages_out.one_offs.entry(seq).or_insert_with(new))
        });
        reaches.map(|reaches| self.guard(reaches))
    }

    fn lend(&mut self, bytes: Span<'_>, lender: Lender<'_>) -> Offer {
        let grant = self.out.lend(bytes, lender);
        Offer { grant, reaches: Reaches::default() }
    }

    fn guard(&mut self, reaches: Reaches) -> Offer {
        let grant = (!reaches.is_empty()).then(|| self.out.lane.guard()).flatten();
        grant.map_or_else(Offer::default, |grant| Offer { grant: Some(grant), reaches })
    }
}
