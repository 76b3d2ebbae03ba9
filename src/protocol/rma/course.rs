//! Which bytes a put or a get moves. They are numbered from 0 in the order of moving, and a
//! *position* is such a number.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use ucp_transport::Ticket;

use super::routes::{Gate, Map};
use crate::Batch;
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;

/// What a transfer needs if it is not one range of a window, or is guarded.
#[derive(Default)]
pub(in crate::protocol) struct Course {
    /// A batch, and which of its keys.
    pub leg: Option<(Batch, usize)>,
    /// The piece that was found last.
    hint: Cell<usize>,
    pub map: Option<Arc<Map>>,
    /// What must still stand after a get over rails.
    pub guard: Option<Ticket>,
}

/// Bytes that are neighbours by their offsets on both sides.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Run {
    pub local: usize,
    pub remote: usize,
    pub len: usize,
}

impl Run {
    pub fn local_range(&self) -> Range<usize> {
        self.local..self.local + self.len
    }
}

impl Course {
    pub fn of(batch: Batch, leg: usize) -> Box<Self> {
        Box::new(Self { leg: Some((batch, leg)), ..Self::default() })
    }
}

impl Slot {
    /// Whether it is a part of a batch.
    #[inline]
    pub fn is_scattered(&self) -> bool {
        self.course.as_ref().is_some_and(|course| course.leg.is_some())
    }

    /// The first run of a transfer's bytes at these positions.
    #[inline]
    pub fn run(&self, positions: Range<usize>) -> Run {
        let (start, len) = (positions.start, positions.len());
        if let Some(Course { leg: Some((batch, leg)), hint, .. }) = self.course.as_deref()
            && len > 0
        {
            let (buffer, local, remote) = batch.legs()[*leg].locate(start, hint);
            let base = self.data.range_of(buffer).expect("the batch fits its buffers").start;
            return Run { local: base + local, remote: remote.start, len: remote.len().min(len) };
        }
        let Op::Transfer(transfer) = &self.op else { unreachable!("it is a transfer") };
        Run { local: start, remote: transfer.offset + start, len }
    }

    /// All of them.
    pub fn runs(&self, mut positions: Range<usize>) -> impl Iterator<Item = Run> {
        std::iter::from_fn(move || {
            let run = (!positions.is_empty()).then(|| self.run(positions.clone()))?;
            positions.start += run.len;
            Some(run)
        })
    }

    /// For a lease: the gate to the first bytes of a run, and those with their offset in that window.
    #[inline]
    pub fn through_lease(&self, run: Run) -> Option<(&Gate, Run)> {
        let map = self.course.as_ref()?.map.as_ref()?;
        let extent = map.layout.locate(run.remote, run.len).expect("the run lies in the lease");
        Some((&map.gates[extent.window], Run { remote: extent.offset, len: extent.len, ..run }))
    }
}
