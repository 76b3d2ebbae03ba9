//! What a few hundred queue pairs of one worker on one device share: a completion queue, a receive
//! queue and the buffers for sending.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use foldhash::HashMap;
use ucp_transport::staging::Slot;
use ucp_transport::{Rights, Token, Wake};

use crate::channel::Channel;
use crate::ibv::{Alarms, Block, Completion, CompletionQueue, Context, Event, SLOT, Slots};
use crate::initiator::Initiator;
use crate::inlet::{self, Inlet};
use crate::rail::Responder;

pub(crate) struct Station {
    /// Before `common`, so that the queue pairs go before the memory that they use.
    members: Members,
    pub common: Common,
    /// The entries of the completion queue that members have for themselves.
    reserved: usize,
    armed: bool,
    /// Its queues have failed, so it takes no new member.
    failed: bool,
    batch: Box<[Completion; BATCH]>,
}

/// By the numbers of their queue pairs.
#[derive(Default)]
pub(crate) struct Members {
    pub channels: HashMap<u32, Channel>,
    pub initiators: HashMap<u32, Initiator>,
    pub responders: HashMap<u32, Responder>,
}

/// The part of a station that its members use.
pub(crate) struct Common {
    pub context: Arc<Context>,
    pub completions: Arc<CompletionQueue>,
    pub alarms: Arc<Alarms>,
    /// The entries of the completion queue that any member may borrow. Markers, which need no
    /// room, can take it below zero.
    pub spare_entries: isize,
    pub inlet: Inlet,
    pub staging: Slots,
    /// Peers read its first half to test a path. Reads whose bytes nobody wants go to the second.
    pub beacon: Block,
    /// The members that found no staging slot.
    starved: Vec<u32>,
    pub wakes: Vec<Wake>,
    pub counts: Counts,
}

/// A queue pair with its state.
pub(crate) trait Member: Sized {
    /// How many entries of the completion queue it needs for itself.
    const ENTRIES: usize;

    fn table(members: &mut Members) -> &mut HashMap<u32, Self>;

    fn number(&self) -> u32;

    /// Has the device give up all its work.
    fn halt(&mut self, common: &mut Common);

    /// Whether a halted member's work has all been completed.
    fn is_drained(&self) -> bool;

    /// Destroys the queue pair, and then gives back what it had of the station's.
    fn leave(self, common: &mut Common);
}

macro_rules! counts {
    ($($name:ident),*) => {
        #[derive(Clone, Copy, Default)]
        pub(crate) struct Counts { $(pub $name: u64),* }

        impl Counts {
            pub fn add(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }

            pub fn named(&self) -> [(&'static str, u64); 6] {
                [$((stringify!($name), self.$name)),*]
            }
        }
    };
}

counts!(work_requests, doorbells, completions, receive_refills, copied_bytes, zero_copy_bytes);

impl Common {
    #[inline]
    pub fn wake(&mut self, token: Option<Token>) {
        if let Some(token) = token
            && self.wakes.last().is_none_or(|last| last.token != token)
        {
            self.wakes.push(Wake { token, hint: 0 });
        }
    }

    /// A staging slot. If there is none, the member is resumed once there is.
    #[inline]
    pub fn stage(&mut self, member: u32) -> Option<Slot> {
        let slot = self.staging.take_or_grow();
        if slot.is_none() {
            self.starve(member);
        }
        slot
    }

    /// Has a member resumed once there is a staging slot.
    pub fn starve(&mut self, member: u32) {
        if !self.starved.contains(&member) {
            self.starved.push(member);
        }
    }

    pub fn all_counts(&self) -> Counts {
        Counts { copied_bytes: self.staging.copied + self.inlet.slots.copied, ..self.counts }
    }
}

impl Station {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        let mut staging = Slots::new(context.clone(), SLOT);
        staging.grow()?;
        let readable = Rights { local_write: true, remote_read: true, remote_write: false };
        let common = Common {
            context: context.clone(),
            completions: Arc::new(CompletionQueue::new(context, ENTRIES)?),
            alarms: Alarms::new(context)?,
            spare_entries: SPARE_ENTRIES as isize,
            inlet: Inlet::new(context),
            staging,
            beacon: Block::new(context, SLOT, readable)?,
            starved: Vec::new(),
            wakes: Vec::new(),
            counts: Counts::default(),
        };
        Ok(Self {
            members: Members::default(),
            common,
            reserved: SPARE_ENTRIES + inlet::SHARED,
            armed: false,
            failed: false,
            batch: Box::new([Completion::default(); BATCH]),
        })
    }

    /// The completion channel's, and then those for other events.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        let [events, bell] = self.common.alarms.descriptors();
        [self.common.completions.as_fd(), events, bell]
    }

    pub fn has_room(&self, entries: usize) -> bool {
        !self.failed && !self.common.inlet.is_worn() && self.reserved + entries <= ENTRIES
    }

    pub fn is_empty(&self) -> bool {
        let Members { channels, initiators, responders } = &self.members;
        channels.is_empty() && initiators.is_empty() && responders.is_empty()
    }

    pub fn admit<T: Member>(&mut self, member: T) -> u32 {
        let number = member.number();
        self.reserved += T::ENTRIES;
        T::table(&mut self.members).insert(number, member);
        number
    }

    pub fn dismiss<T: Member>(&mut self, number: u32) {
        if let Some(member) = T::table(&mut self.members).remove(&number) {
            self.reserved -= T::ENTRIES;
            member.leave(&mut self.common);
            self.resume_starved();
        }
    }

    #[inline]
    pub fn member<T: Member>(&mut self, number: u32) -> (&mut T, &mut Common) {
        let member = T::table(&mut self.members).get_mut(&number);
        (member.expect("a member stays until its seat is dropped"), &mut self.common)
    }

    /// Deals with one batch of completions, and returns whether there may be more.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let count = match self.common.completions.poll(&mut *self.batch) {
            Ok(completions) => completions.len(),
            Err(error) => {
                self.fail(None, &error);
                0
            }
        };
        if count > 0 {
            self.complete(count);
            // A peer that overdraws its credit takes the buffers of others.
            let Common { inlet, counts, .. } = &mut self.common;
            if let Err(error) = inlet.promise(0, counts) {
                self.fail(None, &error);
            }
        }
        self.resume_starved();
        count == BATCH
    }

    /// Deals with all the completions that there are now.
    pub fn poll_all(&mut self) {
        (0..ENTRIES.div_ceil(BATCH)).all(|_| self.poll());
    }

    fn complete(&mut self, count: usize) {
        let Self { members, common, batch, .. } = self;
        common.counts.completions += count as u64;
        for completion in &batch[..count] {
            let number = completion.queue_pair();
            match (common.inlet.arrived(completion.id()), members.channels.get_mut(&number)) {
                (Some(slot), Some(channel)) => channel.receive(slot, completion, common),
                (Some(slot), None) => common.inlet.slots.give(slot),
                (None, Some(channel)) => channel.complete(completion, common),
                (None, None) => {
                    if let Some(initiator) = members.initiators.get_mut(&number) {
                        initiator.complete(completion, common);
                    }
                }
            }
        }
    }

    #[inline]
    fn resume_starved(&mut self) {
        if !self.common.starved.is_empty() && self.common.staging.has_free() {
            for number in std::mem::take(&mut self.common.starved) {
                if let Some(channel) = self.members.channels.get_mut(&number) {
                    channel.resume(&mut self.common);
                } else if let Some(initiator) = self.members.initiators.get(&number) {
                    self.common.wake(initiator.token);
                }
            }
        }
    }

    /// Returns whether the worker may sleep.
    pub fn arm(&mut self) -> bool {
        if !std::mem::replace(&mut self.armed, true)
            && let Err(error) = self.common.completions.arm()
        {
            self.fail(None, &error);
        }
        // What completed before the queue was armed makes no event.
        !self.poll() && self.common.wakes.is_empty()
    }

    pub fn take_completion_events(&mut self) {
        self.armed &= !self.common.completions.take_events();
    }

    pub fn take_events(&mut self) {
        for event in self.common.alarms.take() {
            let queues = [Some(self.common.completions.fault()), self.common.inlet.fault()];
            match event {
                Event::Connected(number) => self.connected(number),
                Event::DeviceFailed => self.fail(None, &io::Error::other("the device has failed")),
                Event::PairFailed(number) => {
                    self.fail(Some(number), &io::Error::other("the queue pair has failed"));
                }
                Event::QueueFailed(_) if queues.contains(&Some(event)) => {
                    self.fail(None, &io::Error::other("a queue of the device has failed"));
                }
                Event::QueueFailed(_) => {}
            }
        }
    }

    fn connected(&mut self, number: u32) {
        let (members, common) = (&mut self.members, &mut self.common);
        if let Some(channel) = members.channels.get_mut(&number) {
            channel.connected(common);
        } else if let Some(initiator) = members.initiators.get_mut(&number) {
            initiator.connected(common);
        } else if let Some(responder) = members.responders.get_mut(&number) {
            responder.connected(common);
        }
    }

    /// Breaks one member, or all. A responder's peer finds out by itself.
    #[cold]
    fn fail(&mut self, only: Option<u32>, error: &io::Error) {
        if only.is_none() && std::mem::replace(&mut self.failed, true) {
            return;
        }
        let copy = || io::Error::other(error.to_string());
        let chosen = |number: &u32| only.is_none_or(|only| only == *number);
        for (_, channel) in self.members.channels.iter_mut().filter(|it| chosen(it.0)) {
            channel.fail(copy(), only.is_none(), &mut self.common);
        }
        for (_, initiator) in self.members.initiators.iter_mut().filter(|it| chosen(it.0)) {
            initiator.fail(copy(), only.is_none(), &mut self.common);
        }
    }
}

/// The size of the completion queue. Every posted request has an entry set aside, signalled or not,
/// since a broken queue pair completes them all.
pub(crate) const ENTRIES: usize = 8191;
const SPARE_ENTRIES: usize = 1024;
const BATCH: usize = 32;
