//! Messages from and into the ranges of windows, which are revoked under them.

use ucp::{Access, ErrorKind, Outcome, WindowRange};

use crate::bytes::payload;
use crate::tasks::{Ending, Temper, Verdict};
use crate::world::World;

impl World {
    /// All of a new window, and that window's number.
    fn range_of(&mut self, host: usize, bytes: &[u8]) -> (WindowRange, usize) {
        let (buffer, id) = (self.buffer(host, bytes), self.new_id());
        let window = self.hosts[host].worker.expose(buffer, Access::Read).unwrap();
        let range = window.range(0, bytes.len()).unwrap();
        self.ranges.insert(id, (host, window));
        (range, id)
    }

    pub fn send_range(&mut self) {
        let (from, len) = (self.some_end(), self.some_len(self.max_len));
        let (host, (number, tag)) = (self[from].host, self.new_message(from, len));
        let (range, id) = self.range_of(host, payload(number, len));
        let task = (format!("message {number} from range {id} at {from:?}"), host, Temper::Send);
        self.watch(task, self[from].endpoint.tag_send(tag, range), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.explain(from, &result, &[(ErrorKind::Revoked, !world.ranges.contains_key(&id))]);
            world.tell_sender(number, &result);
            world.revoke_range(id);
        });
    }

    pub fn receive_range(&mut self) {
        let (end, len, pattern) = (self.some_end(), self.max_len, self.some_pattern().0);
        let host = self[end].host;
        let (range, id) = self.range_of(host, payload(0, len));
        let task = (format!("receive into range {id} at {end:?}"), host, Temper::Receive);
        self.watch(task, self[end].endpoint.tag_recv_into(pattern, range), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            let Some((_, window)) = world.ranges.get(&id) else {
                let error = result.error().expect("P6.4: a message went into a revoked window");
                return assert!(!matches!(error.outcome(), Outcome::Consumed(_)), "{error:?}");
            };
            world.explain_receive(Some(end), &result);
            if let Ok(received) = result {
                let (number, mut bytes) = (received.tag as usize >> 3, vec![0; received.len]);
                window.read(0, &mut bytes).unwrap();
                world.deliver(number, &bytes);
                world.consume(number, (host, received.sender), received.len);
            }
            world.revoke_range(id);
        });
    }

    pub fn revoke_some_range(&mut self) {
        let Some(&id) = self.random.choice(self.ranges.keys().rev().take(4)) else { return };
        self.revoke_range(id);
    }

    pub fn revoke_ranges(&mut self) {
        while let Some(&id) = self.ranges.keys().next() {
            self.revoke_range(id);
        }
    }

    fn revoke_range(&mut self, id: usize) {
        let Some((host, window)) = self.ranges.remove(&id) else { return };
        self.hosts[host].budget += 2 * self.max_len;
        self.hosts[host].has_revoked = true;
        self.revoke(format!("revoke of range {id}"), host, window);
    }
}
