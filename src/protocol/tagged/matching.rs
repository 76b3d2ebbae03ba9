//! Pairs receives with messages in UCP's order: each takes the oldest of the other that fits.
//!
//! Both sides are hashed once for each shape of receive in use, so the cost depends on the number
//! of shapes and not on the length of the queues.

use super::fetch::Remote;
use super::lists::{Lists, Pattern};
use crate::Envelope;
use crate::memory::Payload;
use crate::protocol::{Id, Table};

/// A message that has arrived, or has been announced, and has not been consumed.
pub(in crate::protocol) struct Message {
    pub envelope: Envelope,
    pub(super) body: Body,
    /// The receive that has matched it. Without one it is unexpected.
    pub receive: Option<Id>,
    /// What it takes of its sender's eager credit, and of the budget besides.
    pub credit: usize,
    pub charged: usize,
}

pub(super) enum Body {
    Here(Payload),
    Remote(Remote),
}

#[derive(Default)]
pub(in crate::protocol) struct Matching {
    pub messages: Table<Message>,
    posted: Lists,
    /// The shapes of the posted receives, and how many there are of each. A sole shape stays at zero.
    posted_shapes: Vec<(Shape, usize)>,
    /// Every unexpected message, once for each shape that has been looked for.
    indexes: Vec<(Shape, Lists)>,
    unexpected: usize,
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

impl Matching {
    #[inline(always)]
    pub(super) fn post(&mut self, pattern: Pattern, receive: Id) {
        let shape = Shape::of(&pattern);
        match self.posted_shapes.iter_mut().find(|(known, _)| *known == shape) {
            Some((_, count)) => *count += 1,
            None => self.add_shape(shape),
        }
        self.posted.insert(pattern, receive);
    }

    #[cold]
    fn add_shape(&mut self, shape: Shape) {
        self.posted_shapes.retain(|(_, count)| *count > 0);
        self.posted_shapes.push((shape, 1));
    }

    pub(super) fn unpost(&mut self, pattern: &Pattern, receive: Id) {
        let shape = Shape::of(pattern);
        let at = self.posted_shapes.iter().position(|(known, _)| *known == shape);
        let at = at.expect("the receive is posted");
        self.posted_shapes[at].1 -= 1;
        if self.posted_shapes[at].1 == 0 && self.posted_shapes.len() > 1 {
            self.posted_shapes.swap_remove(at);
        }
        self.posted.remove(pattern, receive);
    }

    /// Whether nothing is waiting on either side.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.unexpected == 0 && !self.has_posted()
    }

    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_one_posted(&self) -> bool {
        matches!(self.posted_shapes[..], [(_, 1)])
    }

    #[inline(always)]
    pub(super) fn unpost_the_one(&mut self) {
        self.posted_shapes[0].1 = 0;
        self.posted.clear();
    }

    /// Takes the oldest posted receive that `envelope` fits.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, envelope: &Envelope) -> Option<Id> {
        let [(shape, count)] = &mut self.posted_shapes[..] else {
            return self.take_oldest(*envelope);
        };
        let pattern = shape.pattern(envelope);
        let receive = self.posted.first(&pattern)?;
        self.posted.remove(&pattern, receive);
        *count -= 1;
        Some(receive)
    }

    #[inline(never)]
    fn take_oldest(&mut self, envelope: Envelope) -> Option<Id> {
        let patterns = self.posted_shapes.iter().map(|(shape, _)| shape.pattern(&envelope));
        let firsts = patterns.filter_map(|pattern| Some((self.posted.first(&pattern)?, pattern)));
        let (receive, pattern) = firsts.min_by_key(|(receive, _)| *receive)?;
        self.unpost(&pattern, receive);
        Some(receive)
    }

    pub(super) fn add_unexpected(&mut self, id: Id) {
        let envelope = &self.messages[id].envelope;
        for (shape, lists) in &mut self.indexes {
            lists.insert(shape.pattern(envelope), id);
        }
        self.unexpected += 1;
    }

    pub(super) fn remove_unexpected(&mut self, id: Id) {
        let envelope = &self.messages[id].envelope;
        for (shape, lists) in &mut self.indexes {
            lists.remove(&shape.pattern(envelope), id);
        }
        self.unexpected -= 1;
        if self.unexpected == 0 && self.indexes.len() == MAX_INDEXES {
            self.indexes.clear();
        }
    }

    /// Takes the oldest unexpected message that fits `pattern`.
    #[inline(always)]
    pub(super) fn take_message(&mut self, pattern: &Pattern) -> Option<Id> {
        if self.unexpected == 0 { None } else { self.take_unexpected(*pattern) }
    }

    #[inline(never)]
    fn take_unexpected(&mut self, pattern: Pattern) -> Option<Id> {
        let pattern = &pattern;
        let shape = Shape::of(pattern);
        let oldest = match self.indexes.iter().find(|(known, _)| *known == shape) {
            Some((_, lists)) => lists.first(pattern),
            None => self.search(shape, pattern),
        };
        oldest.inspect(|id| self.remove_unexpected(*id))
    }

    /// Looks at every unexpected message, and indexes them for next time if there is room.
    #[cold]
    fn search(&mut self, shape: Shape, pattern: &Pattern) -> Option<Id> {
        let unexpected = self.messages.iter().filter(|(_, message)| message.receive.is_none());
        let keyed = unexpected.map(|(id, message)| (id, shape.pattern(&message.envelope)));
        if self.indexes.len() == MAX_INDEXES {
            return keyed.filter(|(_, key)| key == pattern).map(|(id, _)| id).min();
        }
        let mut keyed: Vec<_> = keyed.collect();
        keyed.sort_unstable_by_key(|(id, _)| *id);
        let mut lists = Lists::default();
        for (id, key) in keyed {
            lists.insert(key, id);
        }
        self.indexes.push_mut((shape, lists)).1.first(pattern)
    }
}

/// Each index costs memory and time for every unexpected message.
const MAX_INDEXES: usize = 16;
