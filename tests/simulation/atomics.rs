//! Each window's counter, to which peers add one: every add counts once or not at all.

use std::collections::BTreeSet;

use ucp::{Atomic, ErrorKind, Local, Outcome, Window};

use crate::links::End;
use crate::tasks::{Ending, Temper};
use crate::world::World;

#[derive(Default)]
pub struct Counter {
    /// The adds that have not been said to be withdrawn.
    possible: u64,
    fetched: BTreeSet<u64>,
    /// Those that succeeded without fetching, each with the number of flushes before it.
    sent: Vec<(End, usize)>,
}

impl World {
    pub fn add(&mut self) {
        let (from, id) = (self.some_end(), self.new_id());
        let (host, epoch) = (self[from].host, self[from].flushes);
        let number = self.some_window(self[from.far()].host);
        self.windows[number].counter.possible += 1;
        let (endpoint, key) = (&self[from].endpoint, &self.windows[number].key);
        let task = (format!("add {id} to window {number} from {from:?}"), host, Temper::Watched);
        let check = move |world: &mut World, result: ucp::Result<Option<u64>>| {
            let is_revoked = world.windows[number].window.is_none();
            world.explain(from, &result, &[(ErrorKind::InvalidKey, is_revoked)]);
            let counter = &mut world.windows[number].counter;
            match result {
                Ok(Some(old)) => assert!(counter.fetched.insert(old), "two adds fetched {old}"),
                Ok(None) => counter.sent.push((from, epoch)),
                Err(error) => counter.possible -= u64::from(error.outcome() == Outcome::Withdrawn),
            }
        };
        if id % 2 == 0 {
            self.watch(
                task,
                endpoint.fetch_atomic(key, 0, Atomic::Add(1_u64)),
                move |world, it| {
                    let Ending::Result(result) = it else { return };
                    check(world, result.map(Some));
                },
            );
        } else {
            self.watch(task, endpoint.atomic(key, 0, Atomic::Add(1_u64)), move |world, it| {
                let Ending::Result(result) = it else { return };
                check(world, result.map(|()| None));
            });
        }
    }

    pub fn audit_counter(&self, window: &Window<Local>, counter: &Counter) {
        let sum = window.atomic(0, Atomic::Add(0_u64)).unwrap();
        let confirmed = counter.sent.iter().filter(|(from, epoch)| *epoch < self[*from].confirmed);
        let certain = (counter.fetched.len() + confirmed.count()) as u64;
        assert!((certain..=counter.possible).contains(&sum), "{sum} of {certain} or more adds");
        assert!(counter.fetched.last().is_none_or(|old| *old < sum));
    }
}
