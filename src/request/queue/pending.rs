//! A queue's requests that are not known to have ended, by place and by token.

use foldhash::HashMap;
use slab::Slab;

use crate::protocol::Id;

/// One linked list, in which the entries of a token are neighbours, the last one pushed first.
pub(super) struct Pending<E> {
    nodes: Slab<Node<E>>,
    head: Option<usize>,
    /// Where each token's entries start.
    starts: HashMap<u64, usize>,
}

struct Node<E> {
    token: u64,
    id: Id,
    entry: E,
    before: Option<usize>,
    after: Option<usize>,
}

impl<E> Default for Pending<E> {
    fn default() -> Self {
        Self { nodes: Slab::new(), head: None, starts: HashMap::default() }
    }
}

impl<E> Pending<E> {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Where the next entry will be.
    pub fn next_place(&self) -> usize {
        self.nodes.vacant_key()
    }

    pub fn insert(&mut self, token: u64, id: Id, entry: E) {
        let place = self.next_place();
        let after = self.starts.insert(token, place).or(self.head);
        let before = after.and_then(|after| self.nodes[after].before.replace(place));
        self.nodes.insert(Node { token, id, entry, before, after });
        *self.link_from(before) = Some(place);
    }

    pub fn remove(&mut self, place: usize) -> Option<(u64, E)> {
        let Node { token, entry, before, after, .. } = self.nodes.try_remove(place)?;
        *self.link_from(before) = after;
        if let Some(after) = after {
            self.nodes[after].before = before;
        }
        let shares_token = |place: &usize| self.nodes[*place].token == token;
        if before.filter(shares_token).is_none() {
            match after.filter(shares_token) {
                Some(after) => self.starts.insert(token, after),
                None => self.starts.remove(&token),
            };
        }
        Some((token, entry))
    }

    pub fn id_at(&self, place: usize) -> Option<Id> {
        self.nodes.get(place).map(|node| node.id)
    }

    pub fn any(&self) -> Option<Id> {
        self.id_at(self.head?)
    }

    pub fn with_token(&self, token: u64) -> impl Iterator<Item = Id> {
        let nodes = self.starting_at(self.starts.get(&token).copied()).map(|(_, node)| node);
        nodes.take_while(move |node| node.token == token).map(|node| node.id)
    }

    /// Every request, with its place.
    pub fn newest_first(&self) -> Vec<(Id, usize)> {
        let mut all: Vec<_> =
            self.starting_at(self.head).map(|(place, node)| (node.id, place)).collect();
        all.sort_unstable_by(|a, b| b.cmp(a));
        all
    }

    fn starting_at(&self, start: Option<usize>) -> impl Iterator<Item = (usize, &Node<E>)> {
        let places = std::iter::successors(start, |place| self.nodes[*place].after);
        places.map(|place| (place, &self.nodes[place]))
    }

    fn link_from(&mut self, before: Option<usize>) -> &mut Option<usize> {
        before.map_or(&mut self.head, |before| &mut self.nodes[before].after)
    }
}
