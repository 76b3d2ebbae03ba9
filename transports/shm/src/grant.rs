//! The owner's side of direct access.
//!
//! Each grant has a guard word in the segment. A reader checks it after its last byte; a claim is
//! a compare-and-swap on it, which a revoke can win; and a writer announces itself and then checks
//! it, so that a revoke either stops the write or sees it.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Weak};

use ucp_transport::sync::fence;
use ucp_transport::{Arena, Grant, Span, Ticket};

use crate::barrier;
use crate::channel::Note;
use crate::lane::Link;
use crate::segment::GUARDS;

/// What a ticket's `place` holds.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// The arena's number, or zero when the address is one in the owner's process.
    pub arena: u32,
    pub guard: usize,
}

impl Place {
    #[inline]
    pub fn of(ticket: &Ticket) -> Self {
        Self { arena: (ticket.place >> 32) as u32, guard: ticket.place as usize % GUARDS }
    }

    fn pack(self) -> u64 {
        u64::from(self.arena) << 32 | 1 << 31 | self.guard as u64
    }
}

/// What a grant is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Claim,
    Read,
    Write,
}

/// Issues one lane's grants.
#[derive(Default)]
pub(crate) struct Grants {
    next_guard: usize,
    /// Stamps only grow, so a stale ticket never fits a guard that is in use again.
    last_stamp: u64,
    /// The arenas that the peer has been sent.
    shared: Vec<(u32, Weak<Arena>)>,
    last_arena: u32,
}

impl Grants {
    pub fn issue(
        &mut self,
        link: &Arc<Link>,
        bytes: Span<'_>,
        arena: Option<&Arc<Arena>>,
        purpose: Purpose,
    ) -> Option<Box<dyn Grant>> {
        let own = link.segment.own();
        let (arena, address) = match arena {
            Some(arena) => (self.share(link, arena)?, arena.offset_of(bytes)?),
            None if own.readable.load(Relaxed) != 0 => (0, bytes.as_ptr().expose_provenance()),
            None => return None,
        };
        let guard = (0..PROBES).find_map(|_| {
            self.next_guard = (self.next_guard + STRIDE) % GUARDS;
            (own.guards[self.next_guard].load(Relaxed) == 0).then_some(self.next_guard)
        })?;
        let stamp = self.last_stamp + 1;
        let claimable = if purpose == Purpose::Claim { bytes.len() as u64 } else { 0 };
        self.last_stamp = stamp + claimable;
        own.guards[guard].store(stamp, Release);
        Some(Box::new(ShmGrant {
            link: link.clone(),
            ticket: Ticket { place: Place { arena, guard }.pack(), address: address as u64, stamp },
            claimable,
            writable: purpose == Purpose::Write && arena != 0,
            claimed: None,
            fenced: false,
        }))
    }

    /// The number by which the peer knows `arena`, which is sent to it the first time.
    fn share(&mut self, link: &Link, arena: &Arc<Arena>) -> Option<u32> {
        let is_it = |known: &Weak<Arena>| known.as_ptr() == Arc::as_ptr(arena);
        if let Some((id, _)) = self.shared.iter().find(|(_, known)| is_it(known)) {
            return Some(*id);
        }
        self.shared.retain(|(id, known)| {
            known.strong_count() > 0 || link.channel.send(Note::Retired(*id), &[]).is_err()
        });
        let id = self.last_arena.checked_add(1)?;
        link.channel.send(Note::Arena(id), &[arena.as_fd()]).ok()?;
        self.last_arena = id;
        self.shared.push((id, Arc::downgrade(arena)));
        Some(id)
    }
}

struct ShmGrant {
    link: Arc<Link>,
    ticket: Ticket,
    claimable: u64,
    writable: bool,
    /// Set by the revoke.
    claimed: Option<u64>,
    /// A writer that missed the revoke has made its announcement visible.
    fenced: bool,
}

impl Grant for ShmGrant {
    fn ticket(&self) -> Ticket {
        self.ticket
    }

    fn is_writable(&self) -> bool {
        self.writable
    }

    fn revoke(&mut self) -> u64 {
        let guard = &self.link.segment.own().guards[Place::of(&self.ticket).guard];
        let claimed = *self.claimed.get_or_insert_with(|| {
            let last = guard.swap(0, SeqCst);
            // What this process writes from here on must not be seen before the guard's change.
            fence(SeqCst);
            last.saturating_sub(self.ticket.stamp).min(self.claimable)
        });
        if self.writable && !self.fenced {
            self.fenced = !self.link.asymmetric || barrier::heavy();
        }
        claimed
    }

    fn is_quiet(&self) -> bool {
        // Pairs with the store that ends `Remote::write`.
        let writing = || self.link.segment.own().writing.load(Acquire) == self.ticket.stamp;
        !self.writable || (self.fenced && !writing()) || self.link.peer_has_left()
    }
}

impl Drop for ShmGrant {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Odd, so that every guard gets its turn, and over a cache line, so that neighbours do not collide.
const STRIDE: usize = 9;
/// After this many guards in use, the transfer goes by frames instead.
const PROBES: usize = 32;
