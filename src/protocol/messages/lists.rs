//! Many queues of ids, by key, each in the order in which its ids were made.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use foldhash::HashMap;

use crate::TagPattern;
use crate::protocol::Id;

/// What a receive asks for, and the key under which it meets its messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::protocol) struct Pattern {
    pub tag: u64,
    pub mask: u64,
    /// The sending endpoint's serial number, or zero for any.
    pub sender: u64,
}

impl Pattern {
    #[inline]
    pub(super) fn new(from: Option<Id>, TagPattern { tag, mask }: TagPattern) -> Self {
        Self { tag, mask, sender: from.map_or(0, |peer| peer.serial.get()) }
    }

    #[inline]
    pub(super) fn tags(&self) -> TagPattern {
        TagPattern { tag: self.tag, mask: self.mask }
    }
}

/// Each id is in at most one queue. Every operation takes constant time, and logarithmic time while
/// there are ids that came late.
#[derive(Default)]
pub(super) struct Lists {
    /// One queue is kept out of the map, since most programs use one tag at a time.
    hot: Option<(Pattern, Ends)>,
    others: HashMap<Pattern, Ends>,
    /// By the ids' indexes.
    links: Vec<Link>,
    /// Those that were older than their queue's last, as what is given back may be. They have no links.
    late: BTreeSet<(Pattern, Id)>,
}

#[derive(Clone, Copy)]
struct Ends {
    first: usize,
    last: usize,
}

#[derive(Clone, Copy)]
struct Link {
    serial: u64,
    before: usize,
    after: usize,
}

const NONE: usize = usize::MAX;
const UNLINKED: Link = Link { serial: 0, before: NONE, after: NONE };

impl Lists {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.hot = None;
        if !self.is_plain() {
            self.others.clear();
            self.late.clear();
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.hot.is_none() && self.is_plain()
    }

    /// Whether there is nothing but the hot queue's links.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.others.len() | self.late.len() == 0
    }

    #[inline(always)]
    pub fn first(&self, key: &Pattern) -> Option<Id> {
        match &self.hot {
            Some((hot, ends)) if hot == key && self.late.is_empty() => self.id_at(ends.first),
            _ if self.is_plain() => None,
            _ => self.first_of_any(*key),
        }
    }

    #[inline(never)]
    fn first_of_any(&self, key: Pattern) -> Option<Id> {
        let hot = self.hot.as_ref().filter(|(hot, _)| *hot == key).map(|(_, ends)| ends);
        let linked = hot.or_else(|| self.others.get(&key)).and_then(|ends| self.id_at(ends.first));
        let oldest = Id { serial: NonZeroU64::MIN, index: 0 };
        let late = self.late.range((key, oldest)..).next().filter(|(found, _)| *found == key);
        linked.into_iter().chain(late.map(|(_, id)| *id)).min()
    }

    #[inline(always)]
    fn id_at(&self, index: usize) -> Option<Id> {
        Some(Id { serial: self.links[index].serial.try_into().ok()?, index })
    }

    #[inline(always)]
    pub fn insert(&mut self, key: Pattern, id: Id) {
        let serial = id.serial.get();
        match &mut self.hot {
            _ if self.links.len() <= id.index => self.insert_anywhere(key, id),
            Some((hot, ends)) if *hot == key && self.links[ends.last].serial < serial => {
                self.links[id.index] = Link { serial, before: ends.last, after: NONE };
                self.links[std::mem::replace(&mut ends.last, id.index)].after = id.index;
            }
            None if self.others.is_empty() => self.begin(key, id),
            _ => self.insert_anywhere(key, id),
        }
    }

    /// Starts a queue.
    #[inline(always)]
    fn begin(&mut self, key: Pattern, id: Id) {
        self.links[id.index] = Link { serial: id.serial.get(), ..UNLINKED };
        let ends = Ends { first: id.index, last: id.index };
        match self.hot {
            None => self.hot = Some((key, ends)),
            Some(_) => drop(self.others.insert(key, ends)),
        }
    }

    #[inline(never)]
    fn insert_anywhere(&mut self, key: Pattern, id: Id) {
        if self.links.len() <= id.index {
            self.links.resize(id.index + 1, UNLINKED);
        }
        let Some(ends) = ends(&mut self.hot, &mut self.others, &key) else {
            return self.begin(key, id);
        };
        let (serial, before) = (id.serial.get(), ends.last);
        if self.links[before].serial > serial {
            self.links[id.index] = UNLINKED;
            self.late.insert((key, id));
        } else {
            self.links[id.index] = Link { serial, before, after: NONE };
            (self.links[before].after, ends.last) = (id.index, id.index);
        }
    }

    /// `id` must be in that queue.
    #[inline(always)]
    pub fn remove(&mut self, key: &Pattern, id: Id) {
        let Link { serial, before, after } = self.links[id.index];
        match &mut self.hot {
            _ if serial == 0 => self.remove_late(*key, id),
            Some((hot, _)) if hot == key && (before, after) == (NONE, NONE) => self.hot = None,
            Some((hot, ends)) if hot == key => ends.connect(&mut self.links, before, after),
            _ => self.remove_other(*key, before, after),
        }
    }

    #[cold]
    fn remove_late(&mut self, key: Pattern, id: Id) {
        self.late.remove(&(key, id));
    }

    #[inline(never)]
    fn remove_other(&mut self, key: Pattern, before: usize, after: usize) {
        if (before, after) == (NONE, NONE) {
            self.others.remove(&key);
        } else if let Some(ends) = self.others.get_mut(&key) {
            ends.connect(&mut self.links, before, after);
        }
    }
}

impl Ends {
    /// Makes two entries neighbours. [`NONE`] stands for that end of the queue.
    #[inline(always)]
    fn connect(&mut self, links: &mut [Link], before: usize, after: usize) {
        *links.get_mut(before).map_or(&mut self.first, |link| &mut link.after) = after;
        *links.get_mut(after).map_or(&mut self.last, |link| &mut link.before) = before;
    }
}

fn ends<'a>(
    hot: &'a mut Option<(Pattern, Ends)>,
    others: &'a mut HashMap<Pattern, Ends>,
    key: &Pattern,
) -> Option<&'a mut Ends> {
    match hot {
        Some((hot, ends)) if hot == key => Some(ends),
        _ => others.get_mut(key),
    }
}
