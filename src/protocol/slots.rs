//! Where requests live. A slot is filled and emptied in place: moving one costs more than all the
//! rest of a small message.

use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::task::Waker;
use std::time::Instant;

use ucp_transport::Grant;

use super::request::Op;
use super::rma::Course;
use super::{Id, Verb};
use crate::Error;
use crate::memory::{Held, Owner};

/// A vacant slot holds no bytes, owner, grant, course, parent, error, waker or deadline.
pub(super) struct Slot {
    /// Zero while vacant.
    serial: u64,
    pub op: Op,
    pub verb: Verb,
    pub peer: Option<Id>,
    pub data: Held,
    pub owner: Owner,
    /// The peer's direct access to the bytes, which ends with the request at the latest.
    pub grant: Option<Box<dyn Grant>>,
    pub course: Option<Box<Course>>,
    /// The group of which it is a part.
    pub parent: Option<Id>,
    pub ended: bool,
    /// A device or a part may be using the bytes. The result waits for that, even if the request has ended.
    pub busy: bool,
    pub error: Option<Error>,
    /// Whether the user still has the request.
    pub observed: bool,
    pub waker: Option<Waker>,
    pub deadline: Option<Instant>,
    /// Which flush an outbound operation comes before.
    pub epoch: u64,
    /// How many bytes it moves.
    pub weight: usize,
}

impl Slot {
    /// Whether the result can be handed over.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.ended && !self.busy
    }

    /// Whether the protocol itself takes the result.
    #[inline(always)]
    pub fn is_unobserved(&self) -> bool {
        !self.observed || self.parent.is_some()
    }

    /// Lets go of a range whose window is waiting to be revoked, once no device is using it.
    pub fn unpin(&mut self) {
        if !self.busy && self.owner.delays_revoke() {
            self.owner.unpin(&mut self.data);
        }
    }
}

pub(super) struct Slots {
    slots: Vec<Slot>,
    vacant: Vec<usize>,
    last: NonZeroU64,
}

impl Slots {
    pub fn new() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), last: NonZeroU64::MIN }
    }

    /// The caller fills in what a vacant slot does not define.
    #[inline(always)]
    pub fn occupy(&mut self) -> (Id, &mut Slot) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        self.last = self.last.saturating_add(1);
        let slot = &mut self.slots[index];
        (slot.serial, slot.ended, slot.observed) = (self.last.get(), false, true);
        (Id { serial: self.last, index }, slot)
    }

    /// The caller takes the owner and the error out of the slot, whose request has ended.
    #[inline(always)]
    pub fn vacate(&mut self, id: Id) -> &mut Slot {
        self.vacant.push(id.index);
        let slot = &mut self.slots[id.index];
        debug_assert!(slot.serial == id.serial.get() && slot.ended);
        assert!(!slot.busy);
        slot.serial = 0;
        slot.data.take();
        slot
    }

    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&Slot> {
        self.slots.get(id.index).filter(|slot| slot.serial == id.serial.get())
    }

    /// The request, unless it has ended.
    #[inline(always)]
    pub fn pending(&mut self, id: Id) -> Option<&mut Slot> {
        self.slots.get_mut(id.index).filter(|slot| slot.serial == id.serial.get() && !slot.ended)
    }

    /// The request, unless its result can be handed over.
    pub fn awaited(&mut self, id: Id) -> Option<&mut Slot> {
        self.slots
            .get_mut(id.index)
            .filter(|slot| slot.serial == id.serial.get() && !slot.is_over())
    }

    #[inline(always)]
    pub fn is_pending(&self, id: Id) -> bool {
        self.get(id).is_some_and(|slot| !slot.ended)
    }

    /// How many slots are in use.
    pub fn count(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// That of the newest request.
    pub fn last_serial(&self) -> NonZeroU64 {
        self.last
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &Slot)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(index, slot)| {
            Some((Id { serial: slot.serial.try_into().ok()?, index }, slot))
        })
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.slots.push(Slot {
            serial: 0,
            op: Op::Waiting,
            verb: Verb::Ready,
            peer: None,
            data: Held::NOTHING,
            owner: Owner::Caller,
            grant: None,
            course: None,
            parent: None,
            ended: true,
            busy: false,
            error: None,
            observed: false,
            waker: None,
            deadline: None,
            epoch: 0,
            weight: 0,
        });
        self.slots.len() - 1
    }
}

impl Index<Id> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, id: Id) -> &Slot {
        debug_assert!(self.get(id).is_some());
        &self.slots[id.index]
    }
}

impl IndexMut<Id> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Slot {
        debug_assert!(self.get(id).is_some());
        &mut self.slots[id.index]
    }
}
