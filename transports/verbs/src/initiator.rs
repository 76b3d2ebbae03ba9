//! The queue pair on which a rail posts its reads and writes.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;

use foldhash::HashMap;
use ucp_transport::staging::Slot;
use ucp_transport::{Fate, Load, Piece, Reach, Report, SpanMut, Token};

use crate::ibv::{Completion, Link, Local, QueuePair, SLOT, Work};
use crate::send_queue::{self, SendQueue};
use crate::station::{Common, Member, Members};

pub(crate) struct Initiator {
    queue: SendQueue<Then>,
    pub token: Option<Token>,
    /// What there is to read at the peer.
    beacon: Reach,
    /// The gets in flight. A write must not pass one: if that were refused, the write would count as
    /// skipped, and be repeated, although it had landed.
    reads: usize,
    /// The last of them has a fenced write behind it.
    fenced: bool,
    /// What has been added since the last signalled request.
    batch: Batch,
    pub reports: VecDeque<Report>,
    /// The pieces that have failed. They are reported once the queue pair has gone.
    casualties: Vec<Report>,
    /// The peer has refused a piece, and so does nothing that came after it.
    refused: bool,
    error: Option<io::Error>,
}

#[derive(Default)]
struct Batch {
    pieces: usize,
    bytes: usize,
}

/// What to do when a request has completed.
#[derive(Default)]
enum Then {
    #[default]
    Nothing,
    Proved,
    ReadBack,
    Report {
        id: usize,
        reads: bool,
        slot: Option<Slot>,
        into: Option<Destination>,
    },
}

/// Where a staged get's bytes go.
struct Destination(*mut u8, usize);

// SAFETY: whoever posted the piece keeps the bytes for it, whatever the thread.
unsafe impl Send for Destination {}

impl Initiator {
    pub fn new(link: &Link, token: Option<Token>, common: &Common) -> io::Result<Self> {
        let pair = QueuePair::new(&common.completions, None, send_queue::DEPTH, link)?;
        Ok(Self {
            queue: SendQueue::new(pair),
            token,
            beacon: Reach::default(),
            reads: 0,
            fenced: false,
            batch: Batch::default(),
            reports: VecDeque::new(),
            casualties: Vec::new(),
            refused: false,
            error: None,
        })
    }

    pub fn pair(&self) -> &QueuePair {
        &self.queue.pair
    }

    pub fn connect(
        &mut self,
        link: &Link,
        peer: (u32, u32),
        beacon: Reach,
        common: &Common,
    ) -> io::Result<()> {
        self.beacon = beacon;
        self.queue.pair.connect(link, peer, &common.alarms)
    }

    /// Goes on to read a packet of the largest size from the peer's beacon.
    pub fn connected(&mut self, common: &mut Common) {
        match self.queue.pair.take_result() {
            Some(Err(error)) => self.fail(error, false, common),
            Some(Ok(())) if self.queue.room(common) > 0 => {
                self.read_beacon(SLOT / 2, Then::Proved, common);
                self.flush(common);
            }
            _ => {}
        }
    }

    /// # Safety
    /// As for [`Rail::post`](ucp_transport::Rail::post).
    pub unsafe fn post(&mut self, piece: Piece<'_>, common: &mut Common) -> bool {
        let Piece { id, bytes, local, remote } = piece;
        let (len, writes) = (bytes.span().len(), matches!(bytes, Load::Put(_)));
        if self.queue.room(common) == 0 || (local.is_none() && len > SLOT) {
            return false;
        }
        let work = match (writes, self.reads > 0 && !self.fenced) {
            (true, true) => Work::FencedWrite(remote),
            (true, false) => Work::Write(remote),
            (false, _) => Work::Read(remote),
        };
        if let Some(local) = local {
            common.counts.zero_copy_bytes += len as u64;
            let then = Then::Report { id, reads: !writes, slot: None, into: None };
            // SAFETY: the caller keeps these bytes until the piece is reported, which is after its
            // completion or after the queue pair has been destroyed.
            unsafe { self.queue.push_foreign(work, Local::registered(local, len), then, common) };
        } else {
            let Some(slot) = common.stage(self.number()) else { return false };
            let into = match bytes {
                Load::Get(into) => Some(Destination(into.as_ptr(), len)),
                Load::Put(from) => {
                    common.staging.span_mut(&slot).fill(from);
                    None
                }
            };
            common.staging.copied += len as u64;
            let local = Local::in_slot(&common.staging, &slot, 0, len);
            let then = Then::Report { id, reads: !writes, slot: Some(slot), into };
            self.queue.push(work, local, then, common);
        }
        (self.reads, self.fenced) = (self.reads + usize::from(!writes), writes);
        self.batch = Batch { pieces: self.batch.pieces + 1, bytes: self.batch.bytes + len };
        if self.batch.pieces == BATCH_PIECES || self.batch.bytes >= BATCH_BYTES {
            self.end_batch();
        }
        true
    }

    pub fn read_back(&mut self, common: &mut Common) -> bool {
        let room = self.queue.room(common) > 0;
        if room {
            self.read_beacon(1, Then::ReadBack, common);
        }
        room
    }

    pub fn flush(&mut self, common: &mut Common) {
        self.end_batch();
        if let Err(error) = self.queue.post(common) {
            self.fail(error, false, common);
        }
    }

    pub fn complete(&mut self, completion: &Completion, common: &mut Common) {
        let failed = !completion.is_success();
        while let Some((then, is_it)) = self.queue.retire(completion.id(), common) {
            let fate = match then {
                _ if !failed || !(is_it || completion.is_flushed()) => Fate::Done,
                _ if self.refused => Fate::Skipped,
                Then::Report { .. } if completion.is_refused() => Fate::Refused,
                _ => Fate::Unknown,
            };
            self.refused |= fate == Fate::Refused;
            self.conclude(then, fate, common);
        }
        // Flushing is no news once the queue pair has been halted.
        if failed && !self.refused && !self.queue.is_halted() {
            self.error = Some(completion.error());
        }
        if failed {
            self.queue.halt(false, common);
        }
        common.wake(self.token);
    }

    #[cold]
    pub fn fail(&mut self, error: io::Error, lost: bool, common: &mut Common) {
        self.error.get_or_insert(error);
        self.queue.halt(lost, common);
        common.wake(self.token);
    }

    /// The last reports, once it has broken and drained. They hold only after it has been dropped.
    pub fn epitaph(&mut self) -> Option<Vec<Report>> {
        if !self.queue.is_halted() || !self.queue.is_drained() {
            return None;
        }
        let unknown = |then: &Then| match then {
            Then::Report { id, .. } => Some(Report::Piece(*id, Fate::Unknown)),
            _ => None,
        };
        let mut reports = std::mem::take(&mut self.casualties);
        reports.extend(self.queue.flying().filter_map(unknown));
        reports.push(Report::Ended(self.error.take()));
        Some(reports)
    }

    fn conclude(&mut self, then: Then, fate: Fate, common: &mut Common) {
        match then {
            Then::Proved if fate == Fate::Done => self.reports.push_back(Report::Proved),
            Then::ReadBack if fate == Fate::Done => self.reports.push_back(Report::ReadBack),
            Then::Nothing | Then::Proved | Then::ReadBack => {}
            Then::Report { id, reads, slot, into } => {
                self.reads -= usize::from(reads);
                if let (Fate::Done, Some(slot), Some(Destination(start, len))) = (fate, &slot, into)
                {
                    // SAFETY: the piece has not been reported, so its poster is keeping the bytes.
                    unsafe { SpanMut::from_raw(start, len) }.fill(common.staging.span(slot));
                }
                slot.into_iter().for_each(|slot| common.staging.give(slot));
                match fate {
                    Fate::Done => self.reports.push_back(Report::Piece(id, fate)),
                    _ => self.casualties.push(Report::Piece(id, fate)),
                }
            }
        }
    }

    fn end_batch(&mut self) {
        self.batch = Batch::default();
        self.queue.signal();
    }

    fn read_beacon(&mut self, len: usize, then: Then, common: &mut Common) {
        self.queue.push(Work::Read(self.beacon), common.beacon.local(SLOT / 2, len), then, common);
    }
}

impl Member for Initiator {
    const ENTRIES: usize = send_queue::ENTRIES;

    #[inline]
    fn table(members: &mut Members) -> &mut HashMap<u32, Self> {
        &mut members.initiators
    }

    fn number(&self) -> u32 {
        self.queue.pair.number
    }

    fn halt(&mut self, common: &mut Common) {
        self.queue.halt(false, common);
        common.wake(self.token);
    }

    fn is_drained(&self) -> bool {
        self.queue.is_drained()
    }

    fn leave(self, common: &mut Common) {
        for then in self.queue.destroy(common) {
            if let Then::Report { slot: Some(slot), .. } = then {
                common.staging.give(slot);
            }
        }
    }
}

/// A completion is asked for at the end of a chain, and within one after this many pieces or bytes.
const BATCH_PIECES: usize = 12;
const BATCH_BYTES: usize = 128 << 10;
