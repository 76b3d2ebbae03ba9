//! Making a flush, a fence or a batch's notice mean that puts are in the target's memory.
//!
//! A device may acknowledge a write before that, and a message by another way could overtake it. A
//! read on the same rail cannot, so a flush sends one after the writes, and waits for it.

use std::collections::VecDeque;

use super::Rails;
use super::path::{Path, State};
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol};

/// One rail's. Each read keeps an epoch open.
#[derive(Default)]
pub(super) struct ReadBacks {
    /// The oldest epoch of the writes that no read has been asked for.
    written: Option<u64>,
    /// The epoch of a read for which there was no room.
    owed: Option<u64>,
    flying: VecDeque<u64>,
    /// The writes of the present epoch need a read too.
    urgent: bool,
    /// How many have ended.
    done: usize,
    /// Puts that are waiting for that number to reach theirs, lowest first.
    puts: VecDeque<(usize, Id)>,
}

impl ReadBacks {
    #[inline]
    pub fn note_write(&mut self, epoch: u64) {
        self.written = Some(self.written.map_or(epoch, |oldest| oldest.min(epoch)));
    }

    pub fn are_awaited(&self) -> bool {
        self.owed.is_some() || !self.flying.is_empty()
    }

    /// Has the writes so far read back, and returns whether that is news.
    fn ask(&mut self) -> bool {
        self.written.is_some() && !std::mem::replace(&mut self.urgent, true)
    }
}

impl Rails {
    /// Has all the writes so far read back, and returns whether that is news.
    pub fn ask_for_read_backs(&mut self) -> bool {
        self.paths.iter_mut().fold(false, |news, path| path.read_backs.ask() | news)
    }

    pub fn await_read_backs(&self) -> bool {
        self.paths.iter().any(|path| path.read_backs.urgent || path.read_backs.are_awaited())
    }
}

impl Protocol {
    /// Reads after the writes that a flush is waiting for, and starts all that has been posted.
    pub(in crate::protocol) fn flush_rails(&mut self, peer: Id) {
        let (state, mut stuck) = (&mut *self.peers[peer], false);
        for path in &mut state.rails.paths {
            let reads = &mut path.read_backs;
            let owed_before = reads.owed.is_some();
            // Flushes end in order, so an older epoch stands for a later one.
            let urgent = std::mem::take(&mut reads.urgent);
            if let Some(epoch) =
                reads.written.take_if(|epoch| urgent || *epoch < state.epochs.current())
                && reads.owed.is_none_or(|owed| epoch < owed)
                && let Some(later) = reads.owed.replace(state.epochs.prolong(epoch))
            {
                state.epochs.end(later, 0, state.out.sent, None);
            }
            if let Some(epoch) =
                reads.owed.take_if(|_| path.state == State::Open && path.rail.read_back())
            {
                reads.flying.push_back(epoch);
                path.posted = true;
            }
            stuck |= reads.owed.is_some() && !owed_before;
            if std::mem::take(&mut path.posted) {
                path.rail.flush();
            }
        }
        // The rail may have broken while it was idle, when nobody took its reports.
        if stuck {
            self.activate(peer);
        }
    }

    /// Has a put told when the writes so far are in the target's memory, once by each rail. Returns
    /// the number of rails that will tell it.
    pub(in crate::protocol) fn await_read_backs(&mut self, peer: Id, put: Id) -> usize {
        let mut rails = 0;
        for Path { read_backs: reads, .. } in &mut self.peers[peer].rails.paths {
            reads.ask();
            let to_come = reads.flying.len() + usize::from(reads.urgent || reads.owed.is_some());
            if to_come > 0 {
                reads.puts.push_back((reads.done + to_come, put));
                rails += 1;
            }
        }
        self.activate(peer);
        rails
    }

    pub(super) fn on_read_back(&mut self, peer: Id, rail: usize) {
        let reads = &mut self.peers[peer].rails.paths[rail].read_backs;
        let Some(epoch) = reads.flying.pop_front() else { return };
        reads.done += 1;
        self.end_in_epoch(peer, epoch, None);
        while let reads = &mut self.peers[peer].rails.paths[rail].read_backs
            && let Some((_, put)) = reads.puts.pop_front_if(|(due, _)| *due <= reads.done)
        {
            self.on_put_read_back(peer, put);
        }
    }

    /// The rail has broken or gone, so its writes are settled by the peer's dropping it instead.
    pub(super) fn forgo_read_backs(&mut self, peer: Id, rail: usize) {
        let state = &mut *self.peers[peer];
        let ReadBacks { written, owed, flying, puts, .. } =
            std::mem::take(&mut state.rails.paths[rail].read_backs);
        let open = state.is_open();
        if open && (written.is_some() || owed.is_some() || !flying.is_empty()) {
            self.shut_rail(peer, rail);
        }
        for epoch in flying.into_iter().chain(owed) {
            self.end_in_epoch(peer, epoch, None);
        }
        // A notice follows the frame that shuts the rail.
        for (_, put) in puts.into_iter().filter(|_| open) {
            self.on_put_read_back(peer, put);
        }
    }

    /// Being counted, this keeps a flush from ending while a put on the broken rail may still land.
    pub(super) fn shut_rail(&mut self, peer: Id, rail: usize) {
        let state = &mut *self.peers[peer];
        if !std::mem::replace(&mut state.rails.paths[rail].shut, true) {
            state.out.control.push_back(Frame::RailShut { rail });
            state.out.count_write();
        }
    }
}
