//! Pairs receives with messages in UCP's order: each takes the oldest of the other that fits.
//!
//! Both sides are hashed once for each shape of receive in use, so the cost depends on the number
//! of shapes and not on the length of the queues.

use super::Parcel;
use super::fetch::Remote;
use super::lists::{Lists, Pattern};
use crate::memory::Payload;
use crate::protocol::{Id, Table, Verb};
use crate::{Envelope, Error};

/// A message that has arrived, or has been announced, and has not been consumed.
pub(in crate::protocol) struct Message {
    pub envelope: Envelope,
    pub(super) body: Body,
    /// Only an active message has one.
    pub(super) parcel: Option<Box<Parcel>>,
    /// The receive that has matched it.
    pub receive: Option<Id>,
    /// It has no receive, and is out of matching all the same.
    pub claimed: bool,
    /// Its number, while its sender is waiting to hear of a match.
    pub sync: Option<u64>,
    /// What it takes of its sender's credit in bytes, and of the budget besides.
    pub credit: usize,
    pub charged: usize,
}

pub(super) enum Body {
    Here(Payload),
    Remote(Remote),
    /// In its parcel. Such a message leaves the table before it has a receive.
    Enclosed,
    /// In the buffer of its receive.
    Landed,
    /// Lost since it was claimed.
    Gone(Error),
}

impl Message {
    #[inline]
    pub(super) fn new(envelope: Envelope, body: Body) -> Self {
        let (parcel, receive, sync) = (None, None, None);
        Self { envelope, body, parcel, receive, claimed: false, sync, credit: 0, charged: 0 }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.parcel.is_some()
    }

    pub fn is_unexpected(&self) -> bool {
        self.receive.is_none() && !self.claimed
    }
}

/// The arrays are for tagged messages, and then for active ones.
#[derive(Default)]
pub(in crate::protocol) struct Matching {
    pub messages: Table<Message>,
    posted: [Posted; 2],
    unexpected: [Unexpected; 2],
    probes: Posted,
}

#[derive(Default)]
struct Posted {
    lists: Lists,
    /// The shapes of the requests, and how many there are of each. A sole shape stays at zero.
    shapes: Vec<(Shape, usize)>,
}

#[derive(Default)]
struct Unexpected {
    /// Every message, once for each shape that has been looked for.
    indexes: Vec<(Shape, Lists)>,
    count: usize,
}

/// Which parts of an envelope a receive looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    bound: bool,
}

impl Shape {
    #[inline]
    fn of(pattern: &Pattern) -> Self {
        Self { mask: pattern.mask, bound: pattern.sender != 0 }
    }

    /// The one pattern of this shape that `envelope` fits.
    #[inline]
    fn pattern(self, envelope: &Envelope) -> Pattern {
        let sender = if self.bound { envelope.sender.0.serial.get() } else { 0 };
        Pattern { tag: envelope.tag & self.mask, mask: self.mask, sender }
    }
}

impl Posted {
    #[inline(always)]
    fn post(&mut self, pattern: Pattern, receive: Id) {
        let shape = Shape::of(&pattern);
        match self.shapes.iter_mut().find(|(known, _)| *known == shape) {
            Some((_, count)) => *count += 1,
            None => self.add_shape(shape),
        }
        self.lists.insert(pattern, receive);
    }

    #[cold]
    fn add_shape(&mut self, shape: Shape) {
        self.shapes.retain(|(_, count)| *count > 0);
        self.shapes.push((shape, 1));
    }

    fn unpost(&mut self, pattern: &Pattern, receive: Id) {
        let shape = Shape::of(pattern);
        let at = self.shapes.iter().position(|(known, _)| *known == shape);
        let at = at.expect("the receive is posted");
        self.shapes[at].1 -= 1;
        if self.shapes[at].1 == 0 && self.shapes.len() > 1 {
            self.shapes.swap_remove(at);
        }
        self.lists.remove(pattern, receive);
    }

    /// Takes the oldest request that `envelope` fits.
    #[inline(always)]
    fn take(&mut self, envelope: &Envelope) -> Option<Id> {
        let [(shape, count)] = &mut self.shapes[..] else {
            return self.take_oldest(*envelope);
        };
        let pattern = shape.pattern(envelope);
        let receive = self.lists.first(&pattern)?;
        self.lists.remove(&pattern, receive);
        *count -= 1;
        Some(receive)
    }

    #[inline(never)]
    fn take_oldest(&mut self, envelope: Envelope) -> Option<Id> {
        let (receive, pattern) = self.oldest(&envelope)?;
        self.unpost(&pattern, receive);
        Some(receive)
    }

    #[inline]
    fn oldest(&self, envelope: &Envelope) -> Option<(Id, Pattern)> {
        let patterns = self.shapes.iter().map(|(shape, _)| shape.pattern(envelope));
        let firsts = patterns.filter_map(|pattern| Some((self.lists.first(&pattern)?, pattern)));
        firsts.min_by_key(|(receive, _)| *receive)
    }
}

impl Matching {
    #[inline(always)]
    pub(super) fn post(&mut self, verb: Verb, pattern: Pattern, request: Id) {
        self.posted_as(verb).post(pattern, request);
    }

    pub(super) fn unpost(&mut self, verb: Verb, pattern: &Pattern, request: Id) {
        self.posted_as(verb).unpost(pattern, request);
    }

    #[inline(always)]
    fn posted_as(&mut self, verb: Verb) -> &mut Posted {
        match verb {
            Verb::Probe => &mut self.probes,
            _ => &mut self.posted[usize::from(verb == Verb::ActiveClaim)],
        }
    }

    /// Whether no tagged message or receive is waiting.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.unexpected[0].count == 0 && self.posted[0].lists.is_empty()
    }

    /// Whether a receive or a claim is, of either kind of message.
    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        self.posted.iter().any(|posted| !posted.lists.is_empty())
    }

    #[inline(always)]
    pub(super) fn count_posted(&self, active: bool) -> usize {
        self.posted[usize::from(active)].shapes.iter().map(|(_, count)| count).sum()
    }

    /// Takes the only request that is posted for one kind of message.
    #[inline(always)]
    pub(super) fn unpost_the_one(&mut self, active: bool) {
        let posted = &mut self.posted[usize::from(active)];
        posted.shapes.iter_mut().for_each(|(_, count)| *count = 0);
        posted.lists.clear();
    }

    pub fn count_unexpected(&self) -> usize {
        self.unexpected.iter().map(|it| it.count).sum()
    }

    /// The oldest posted receive or claim that a tagged message fits.
    #[inline(never)]
    pub(super) fn first_receive(&self, envelope: Envelope) -> Option<Id> {
        self.posted[0].oldest(&envelope).map(|(receive, _)| receive)
    }

    /// Takes the oldest posted receive or claim that `envelope` fits.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, active: bool, envelope: &Envelope) -> Option<Id> {
        self.posted[usize::from(active)].take(envelope)
    }

    #[inline]
    pub(super) fn take_probe(&mut self, envelope: &Envelope) -> Option<Id> {
        if self.probes.lists.is_empty() { None } else { self.probes.take_oldest(*envelope) }
    }

    pub(super) fn add_unexpected(&mut self, id: Id) {
        let message = &self.messages[id];
        let unexpected = &mut self.unexpected[usize::from(message.is_active())];
        for (shape, lists) in &mut unexpected.indexes {
            lists.insert(shape.pattern(&message.envelope), id);
        }
        unexpected.count += 1;
    }

    pub(super) fn remove_unexpected(&mut self, id: Id) {
        let message = &self.messages[id];
        let unexpected = &mut self.unexpected[usize::from(message.is_active())];
        for (shape, lists) in &mut unexpected.indexes {
            lists.remove(&shape.pattern(&message.envelope), id);
        }
        unexpected.count -= 1;
        if unexpected.count == 0 && unexpected.indexes.len() == MAX_INDEXES {
            unexpected.indexes.clear();
        }
    }

    /// The oldest unexpected message that fits `pattern`.
    #[inline(always)]
    pub(super) fn find_message(&mut self, active: bool, pattern: &Pattern) -> Option<Id> {
        let none = self.unexpected[usize::from(active)].count == 0;
        if none { None } else { self.find_unexpected(active, *pattern) }
    }

    /// Takes that message.
    #[inline(always)]
    pub(super) fn take_message(&mut self, active: bool, pattern: &Pattern) -> Option<Id> {
        self.find_message(active, pattern).inspect(|id| self.remove_unexpected(*id))
    }

    #[inline(never)]
    fn find_unexpected(&mut self, active: bool, pattern: Pattern) -> Option<Id> {
        let (shape, indexes) = (Shape::of(&pattern), &self.unexpected[usize::from(active)].indexes);
        match indexes.iter().find(|(known, _)| *known == shape) {
            Some((_, lists)) => lists.first(&pattern),
            None => self.search(active, shape, &pattern),
        }
    }

    /// Looks at every unexpected message, and indexes them for next time if there is room.
    #[cold]
    fn search(&mut self, active: bool, shape: Shape, pattern: &Pattern) -> Option<Id> {
        let indexes = &mut self.unexpected[usize::from(active)].indexes;
        let unexpected =
            self.messages.iter().filter(|(_, it)| it.is_unexpected() && it.is_active() == active);
        let keyed = unexpected.map(|(id, message)| (id, shape.pattern(&message.envelope)));
        if indexes.len() == MAX_INDEXES {
            return keyed.filter(|(_, key)| key == pattern).map(|(id, _)| id).min();
        }
        let mut keyed: Vec<_> = keyed.collect();
        keyed.sort_unstable_by_key(|(id, _)| *id);
        let mut lists = Lists::default();
        for (id, key) in keyed {
            lists.insert(key, id);
        }
        indexes.push_mut((shape, lists)).1.first(pattern)
    }
}

/// Each index costs memory and time for every unexpected message.
const MAX_INDEXES: usize = 16;
