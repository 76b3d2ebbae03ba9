//! The memory that hosts have opened to each other, and every access to it.
//!
//! All of that happens under the world's lock, so an access is over before its range is closed.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{io, ptr};

use ucp_transport::{
    Area, Denied, Device, Grant, Keys, Reach, Registration, Rights, Span, SpanMut, Ticket,
};

use crate::Sim;

pub(crate) const READ: Rights =
    Rights { local_write: false, remote_read: true, remote_write: false };

#[derive(Default)]
pub(crate) struct Memory {
    /// By key. None is used twice.
    ranges: BTreeMap<u64, Range>,
    last_key: u64,
    /// A range that peers only read may be freed while it is open, as pinned pages allow. The kernel
    /// can read it all the same.
    process: Option<File>,
}

/// A registration, a grant or a guard.
struct Range {
    address: u64,
    len: u64,
    rights: Rights,
    claimed: u64,
    marked: bool,
}

impl Memory {
    pub fn readable() -> io::Result<Self> {
        Ok(Self { process: Some(File::open("/proc/self/mem")?), ..Self::default() })
    }

    /// # Safety
    /// If peers may write them, the bytes must stay valid and free of references until the key is closed.
    unsafe fn open(&mut self, address: usize, len: usize, rights: Rights) -> u64 {
        let (address, len) = (address as u64, len as u64);
        self.last_key += 1;
        let range = Range { address, len, rights, claimed: 0, marked: false };
        self.ranges.insert(self.last_key, range);
        self.last_key
    }

    pub fn count(&self) -> usize {
        self.ranges.len()
    }

    fn find(&self, at: Reach, len: usize) -> Option<&Range> {
        let range = self.ranges.get(&at.key)?;
        let offset = at.address.checked_sub(range.address)?;
        (len as u64 <= range.len.checked_sub(offset)?).then_some(range)
    }

    /// Returns whether the key allows it.
    pub fn read(&self, from: Reach, mut into: SpanMut<'_>) -> bool {
        let range = self.find(from, into.len()).filter(|range| range.rights.remote_read);
        let (Some(_), Some(process)) = (range, &self.process) else {
            return false;
        };
        let mut bytes = vec![0; into.len()];
        // Pages that have been unmapped read as zeros.
        _ = process.read_exact_at(&mut bytes, from.address);
        into.fill(Span::new(&bytes));
        true
    }

    /// The bytes, if the key lets peers write them.
    pub fn room(&mut self, at: Reach, len: usize) -> Option<SpanMut<'_>> {
        self.find(at, len).filter(|range| range.rights.remote_write)?;
        // SAFETY: the bytes lie in a writable range, which cannot be closed during this borrow.
        Some(unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(at.address as _), len) })
    }

    /// The byte at `offset`, if all that the ticket names is still on offer.
    pub fn locate(&self, ticket: &Ticket, offset: u64) -> Result<Reach, Denied> {
        let range = self.ranges.get(&ticket.place).filter(|range| range.claimed == ticket.stamp);
        let address = ticket.address.wrapping_add(offset);
        range.map(|_| Reach { key: ticket.place, address }).ok_or(Denied::Revoked)
    }

    pub fn claim(&mut self, ticket: &Ticket, len: u64) -> bool {
        let range = self.ranges.get_mut(&ticket.place).filter(|it| it.claimed == ticket.stamp);
        range.map(|range| range.claimed = range.claimed.saturating_add(len)).is_some()
    }

    /// Whether a guard stands.
    pub fn check(&mut self, ticket: &Ticket, marks: bool) -> bool {
        self.ranges.get_mut(&ticket.place).map(|range| range.marked |= marks).is_some()
    }
}

/// Keeps a range open.
pub(crate) struct Hold {
    sim: Sim,
    reach: Reach,
    rights: Rights,
    closed: Option<Range>,
}

impl Hold {
    pub fn to_read(sim: &Sim, bytes: Span<'_>) -> Self {
        // SAFETY: peers get no right to write.
        unsafe { Self::new(sim, bytes.as_ptr().expose_provenance(), bytes.len(), READ) }
    }

    /// # Safety
    /// If peers may write them, the bytes must stay valid and free of references until this is closed.
    pub unsafe fn new(sim: &Sim, address: usize, len: usize, rights: Rights) -> Self {
        // SAFETY: as the caller promises.
        let key = unsafe { sim.0.lock().memory.open(address, len, rights) };
        let reach = Reach { key, address: address as u64 };
        Self { sim: sim.clone(), reach, rights, closed: None }
    }

    fn close(&mut self) -> &Range {
        self.closed.get_or_insert_with(|| {
            let mut world = self.sim.0.lock();
            world.land_writes_to(self.reach.key);
            world.memory.ranges.remove(&self.reach.key).expect("a range has one hold")
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.close();
    }
}

impl Registration for Hold {
    fn keys(&self) -> Keys {
        Keys { local: self.reach, remote: self.reach }
    }

    fn release(&mut self) -> bool {
        self.close();
        true
    }
}

impl Grant for Hold {
    fn ticket(&self) -> Ticket {
        Ticket { place: self.reach.key, address: self.reach.address, stamp: 0 }
    }

    fn is_writable(&self) -> bool {
        self.rights.remote_write
    }

    fn revoke(&mut self) -> u64 {
        let range = self.close();
        range.claimed.min(range.len)
    }

    fn is_in_doubt(&self) -> bool {
        self.closed.as_ref().is_some_and(|range| range.marked)
    }

    fn is_quiet(&self) -> bool {
        self.closed.is_some()
    }
}

pub(crate) struct Adapter(pub Sim);

// SAFETY: `Memory::read` and `Memory::room` reach only an open range that has their right.
unsafe impl Device for Adapter {
    unsafe fn register(&self, area: Area) -> io::Result<Box<dyn Registration>> {
        // SAFETY: the caller keeps what peers may write until the release, which closes the hold.
        let hold = unsafe { Hold::new(&self.0, area.address, area.len, area.rights) };
        Ok(Box::new(hold))
    }
}
