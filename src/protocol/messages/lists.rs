//! Many queues of ids, by key, each in the order in which its ids were made.

use foldhash::HashMap;

use crate::TagPattern;
use crate::protocol::Id;

/// What a receive asks for, and the key under which it meets its messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
}

/// Each id is in at most one queue. Every operation takes constant time, apart from inserting an
/// id that is older than its queue's last.
#[derive(Default)]
pub(super) struct Lists {
    /// One queue is kept out of the map, since most programs use one tag at a time.
    hot: Option<(Pattern, Ends)>,
    others: HashMap<Pattern, Ends>,
    /// By the ids' indexes.
    links: Vec<Link>,
    /// Where the last old id went. When many are given back, the next belongs near it.
    hint: Option<(Pattern, Id)>,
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
        (self.hot, self.hint) = (None, None);
        if !self.others.is_empty() {
            self.others.clear();
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.hot.is_none() && self.others.is_empty()
    }

    #[inline(always)]
    pub fn first(&self, key: &Pattern) -> Option<Id> {
        let index = match &self.hot {
            Some((hot, ends)) if hot == key => ends.first,
            _ if self.others.is_empty() => return None,
            _ => self.first_of_other(*key)?,
        };
        Some(Id { serial: self.links[index].serial.try_into().ok()?, index })
    }

    #[inline(never)]
    fn first_of_other(&self, key: Pattern) -> Option<usize> {
        self.others.get(&key).map(|ends| ends.first)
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
        let serial = id.serial.get();
        let (mut before, mut after) = (ends.last, NONE);
        if self.links[before].serial > serial {
            let hint = self.hint.replace((key, id)).filter(|(hinted, near)| {
                *hinted == key && *near < id && self.links[near.index].serial == near.serial.get()
            });
            (before, after) = match hint {
                Some((_, near)) => (near.index, self.links[near.index].after),
                None => (NONE, ends.first),
            };
            while self.links[after].serial < serial {
                (before, after) = (after, self.links[after].after);
            }
        }
        self.links[id.index] = Link { serial, before, after };
        ends.connect(&mut self.links, before, id.index);
        ends.connect(&mut self.links, id.index, after);
    }

    /// `id` must be in that queue.
    #[inline(always)]
    pub fn remove(&mut self, key: &Pattern, id: Id) {
        let link = &mut self.links[id.index];
        link.serial = 0;
        let (before, after) = (link.before, link.after);
        match &mut self.hot {
            Some((hot, _)) if hot == key && (before, after) == (NONE, NONE) => self.hot = None,
            Some((hot, ends)) if hot == key => ends.connect(&mut self.links, before, after),
            _ => self.remove_other(*key, before, after),
        }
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
