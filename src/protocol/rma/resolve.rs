//! Telling a peer how to reach what a key stands for. A lease's gates and extents go first.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::Poll;

use bytes::BufMut;
use ucp_transport::{Lane, Span, Ticket};

use crate::Context;
use crate::memory::{Entry, Grants};
use crate::protocol::Id;
use crate::protocol::jobs::{PIECE_COST, Progress};
use crate::protocol::outlet::Outlet;
use crate::protocol::rails::{Rails, Reaches};
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;

/// How far the answer to a resolve has got.
pub(super) struct Resolving {
    pub name: u128,
    gates: usize,
    extents: usize,
}

impl Resolving {
    pub fn new(name: u128) -> Self {
        Self { name, gates: 0, extents: 0 }
    }

    /// Sends the next frame. What the peer is newly granted goes into `granted`.
    pub fn send(
        &mut self,
        entry: &Entry,
        (peer, slot): (Id, usize),
        (out, rails): (&mut Outlet, &Rails),
        granted: &mut VecDeque<Weak<Grants>>,
        context: &Context,
    ) -> Progress {
        let mut gate = |window| {
            let note =
                || enqueue(granted, Arc::downgrade(entry.grants()), |it| it.strong_count() > 0);
            let lane = (&mut *out.lane as &mut dyn Lane, rails.need_guards());
            let ticket = entry.ticket((peer.serial.get(), window), lane, context.pool(), note);
            let reach = |it: &_, bytes: Span<'_>| rails.reaches(it, bytes, context.registrar());
            let reaches =
                entry.with_registrations(window, reach).unwrap_or(Poll::Ready(Reaches::default()));
            reaches.map(|reaches| (ticket.unwrap_or_default(), reaches.encode().to_vec()))
        };
        let (len, access) = (entry.key().len, entry.key().access);
        let resolved = |(ticket, writable)| Frame::Resolved { slot, len, access, writable, ticket };
        let (frame, payload) = match entry.layout() {
            None => {
                let Poll::Ready((grant, reaches)) = gate(0) else { return Progress::Registering };
                (resolved(grant), reaches)
            }
            Some((windows, _)) if self.gates < windows => match gate(self.gates) {
                Poll::Pending => return Progress::Registering,
                // One window without a ticket leaves the whole lease to frames.
                Poll::Ready((grant @ (Ticket { place: 0, .. }, _), _)) => {
                    (resolved(grant), Vec::new())
                }
                Poll::Ready(((ticket, writable), reaches)) => {
                    (Frame::Gate { slot, writable, ticket }, reaches)
                }
            },
            Some((_, layout)) if self.extents < layout.count() => {
                let mut bytes = Vec::new();
                for extent in layout.extents(self.extents).take(out.traits.eager / EXTENT) {
                    [extent.window, extent.offset, extent.len]
                        .iter()
                        .for_each(|it| bytes.put_u64_le(*it as u64));
                }
                (Frame::Extents { slot }, bytes)
            }
            Some(_) => (resolved(Default::default()), Vec::new()),
        };
        if !out.send(frame, Span::new(&payload)) {
            return Progress::Blocked;
        }
        match frame {
            Frame::Gate { .. } => self.gates += 1,
            Frame::Extents { .. } => self.extents += payload.len() / EXTENT,
            _ => return Progress::Done(0),
        }
        Progress::More(payload.len() + PIECE_COST)
    }
}

/// The bytes of one extent: its window, its offset and its length.
pub(super) const EXTENT: usize = 24;
