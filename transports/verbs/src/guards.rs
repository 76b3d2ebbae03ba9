//! The words by which a reader learns that lent bytes were still on offer after it had read them.
//!
//! A device's atomics are not atomic against the processor, so each guard has two words. The reader
//! writes the stamp to the *mark* and then reads the *guard*. An abort clears the guard and then
//! reads the mark. So either the reader sees the abort, or the abort sees the reader.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use ucp_transport::staging::Slot;
use ucp_transport::{Grant, Reach, Rights, Span, SpanMut, Ticket};

use crate::ibv::{Block, Context, Local, Slots, Work};

/// One lane's guards. Only its peer learns their keys.
#[derive(Default)]
pub(crate) struct Guards {
    pages: Vec<Arc<Block>>,
    next: usize,
    last_stamp: u64,
}

struct Guard {
    page: Arc<Block>,
    index: usize,
    stamp: u64,
    /// Whether it was marked when it was revoked.
    marked: Option<bool>,
}

impl Guards {
    pub fn issue(&mut self, context: &Arc<Context>) -> Option<Box<dyn Grant>> {
        let count = self.pages.len() * PER_PAGE;
        let is_free =
            |at: &usize| self.pages[at / PER_PAGE].words()[2 * (at % PER_PAGE)].load(Relaxed) == 0;
        let free = (0..PROBES.min(count)).map(|step| (self.next + step) % count).find(is_free);
        if free.is_none() {
            self.next += PROBES;
            let rights = Rights { local_write: true, remote_read: true, remote_write: true };
            let page = (self.pages.len() < MAX_PAGES).then(|| Block::new(context, PAGE, rights))?;
            self.pages.push(Arc::new(page.ok()?));
        }
        let at = free.unwrap_or(count);
        (self.next, self.last_stamp) = (at + 1, self.last_stamp + 1);
        let page = self.pages[at / PER_PAGE].clone();
        let guard = Guard { page, index: at % PER_PAGE, stamp: self.last_stamp, marked: None };
        guard.words()[0].store(guard.stamp, SeqCst);
        Some(Box::new(guard))
    }
}

impl Guard {
    /// The guard, then the mark.
    fn words(&self) -> &[AtomicU64] {
        &self.page.words()[2 * self.index..][..2]
    }
}

impl Grant for Guard {
    fn ticket(&self) -> Ticket {
        let Reach { key, address } = self.page.remote().after(16 * self.index);
        Ticket { place: 1 << 32 | key, address, stamp: self.stamp }
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn revoke(&mut self) -> u64 {
        if self.marked.is_none() {
            self.words()[0].store(0, SeqCst);
            device_fence();
            self.marked = Some(self.words()[1].load(SeqCst) == self.stamp);
        }
        0
    }

    fn is_in_doubt(&self) -> bool {
        self.marked == Some(true)
    }

    fn is_quiet(&self) -> bool {
        true
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Orders a store before later loads and stores, as a device sees them.
fn device_fence() {
    fence(SeqCst);
    // The fence above reaches only other processors there.
    #[cfg(target_arch = "aarch64")]
    #[allow(unsafe_code)]
    // SAFETY: a barrier has no operands, and changes nothing.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
}

/// The two requests that check a peer's guard, using `slot`. They must go in order on one queue
/// pair, which also keeps a late mark from overwriting that of the guard's next use.
pub(crate) fn check(ticket: &Ticket, slots: &mut Slots, slot: &Slot) -> [(Work, Local); 2] {
    let guard = Reach { key: ticket.place, address: ticket.address };
    slots.span_mut(slot).part(8, 8).fill(Span::new(&ticket.stamp.to_ne_bytes()));
    [
        (Work::Write(guard.after(8)), Local::in_slot(slots, slot, 8, 8)),
        (Work::Read(guard), Local::in_slot(slots, slot, 0, 8)),
    ]
}

/// What the check has read.
pub(crate) fn value(slots: &Slots, slot: &Slot) -> u64 {
    let mut bytes = [0; 8];
    SpanMut::new(&mut bytes).fill(slots.span(slot));
    u64::from_ne_bytes(bytes)
}

const PAGE: usize = 4096;
const PER_PAGE: usize = PAGE / 16;
const MAX_PAGES: usize = 16;
/// After this many guards in use, another page is taken.
const PROBES: usize = 32;
