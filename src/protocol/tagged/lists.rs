//! Many queues of ids, by key, each in the order in which its ids were made.

use foldhash::HashMap;

use crate::protocol::Id;

/// What a receive asks for, and the key under which it meets its messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::protocol) struct Pattern {
    pub tag: u64,
    pub mask: u64,
    /// The sending endpoint's serial number, or zero for any.
    pub sender: u64,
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
    #[inline]
    pub fn first(&self, key: &Pattern) -> Option<Id> {
        let index = match &self.hot {
            Some((hot, ends)) if hot == key => ends.first,
            _ if self.others.is_empty() => return None,
            _ => self.others.get(key)?.first,
        };
        Some(Id { serial: self.links[index].serial.try_into().ok()?, index })
    }

    #[inline]
    pub fn insert(&mut self, key: Pattern, id: Id) {
        if self.links.len() <= id.index {
            self.links.resize(id.index + 1, UNLINKED);
        }
        let serial = id.serial.get();
        let Some(ends) = ends(&mut self.hot, &mut self.others, &key) else {
            self.links[id.index] = Link { serial, ..UNLINKED };
            let ends = Ends { first: id.index, last: id.index };
            match self.hot {
                None => self.hot = Some((key, ends)),
                Some(_) => drop(self.others.insert(key, ends)),
            }
            return;
        };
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
        *(if before == NONE { &mut ends.first } else { &mut self.links[before].after }) = id.index;
        *(if after == NONE { &mut ends.last } else { &mut self.links[after].before }) = id.index;
    }

    /// `id` must be in that queue.
    #[inline]
    pub fn remove(&mut self, key: &Pattern, id: Id) {
        let Link { before, after, .. } = std::mem::replace(&mut self.links[id.index], UNLINKED);
        if (before, after) == (NONE, NONE) {
            if self.hot.take_if(|(hot, _)| hot == key).is_none() {
                self.others.remove(key);
            }
            return;
        }
        let ends = ends(&mut self.hot, &mut self.others, key).expect("the id is in this queue");
        *(if before == NONE { &mut ends.first } else { &mut self.links[before].after }) = after;
        *(if after == NONE { &mut ends.last } else { &mut self.links[after].before }) = before;
    }
}

#[inline]
fn ends<'a>(
    hot: &'a mut Option<(Pattern, Ends)>,
    others: &'a mut HashMap<Pattern, Ends>,
    key: &Pattern,
) -> Option<&'a mut Ends> {
    match hot {
        Some((hot, ends)) if hot == key => Some(ends),
        _ if others.is_empty() => None,
        _ => others.get_mut(key),
    }
}
