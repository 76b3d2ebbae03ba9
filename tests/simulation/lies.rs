//! Peers whose frames are not what their workers sent. The books mean nothing then, but a worker must
//! still stay within its budget, end every request, and serve the honest peers that come after.

use fastrand::Rng;
use ucp::transport::Header;
use ucp_sim::{Frame, TRAITS};

use crate::Peers;
use crate::world::World;

impl World {
    /// Changes what is on its way to some host. A lie that is nearly true gets furthest.
    pub fn lie(&mut self) {
        self.tamper(|random, frames| {
            let at = random.usize(..frames.len());
            let (header, payload) = &mut frames[at];
            match random.u8(..12) {
                0 => drop(frames.remove(at)),
                1 => frames.push(frames[at].clone()),
                2 => frames[at..].rotate_left(1),
                3 => header.kind = header.kind.wrapping_add_signed(random.i8(-6..=6)),
                4 => payload.resize(bend(payload.len() as u64, random) as usize % TRAITS.chunk, 7),
                5 | 6 => {
                    let words = payload.as_chunks_mut().0.iter_mut().take(8);
                    if let Some(word) = random.choice(words) {
                        *word = bend(u64::from_le_bytes(*word), random).to_le_bytes();
                    }
                }
                _ => {
                    if let Some(word) = random.choice(&mut header.words[..header.count.into()]) {
                        *word = bend(*word, random);
                    }
                }
            }
        });
    }

    /// Adds a frame that is spelt out at the front of a script: a kind, a count of words, a count of
    /// bytes, two bytes for each word, and the bytes.
    pub fn dictate(&mut self, script: &mut &[u8]) {
        let Some(&[kind, count, len]) = script.split_off(..3) else { return };
        let mut header = Header { kind, count: count % 8, ..Header::default() };
        for word in &mut header.words[..header.count.into()] {
            let Some(&[value, turn]) = script.split_off(..2) else { return };
            *word = i64::from(value.cast_signed()).cast_unsigned().rotate_left(turn.into());
        }
        let payload = script.split_off(..usize::from(len).min(script.len())).unwrap();
        self.tamper(|random, frames| {
            frames.insert(random.usize(..=frames.len()), (header, payload.to_vec()));
        });
    }

    fn tamper(&mut self, mut edit: impl FnMut(&mut Rng, &mut Vec<Frame>)) {
        let (ip, traces) = (self.random.choice(&self.hosts).unwrap().ip, self.traces);
        self.sim.tamper(ip, |frames| {
            edit(&mut self.random, frames);
            for (header, payload) in frames {
                // An active message's id is one of these.
                self.active_ids.extend(&header.words[..2]);
                if traces {
                    eprintln!("to {ip}: {} {:?} +{}", header.kind, header.words(), payload.len());
                }
            }
        });
    }

    /// Replaces a link that a lie has ended.
    pub fn mend_links(&mut self) {
        for at in 0..self.links.len() {
            let link = &mut self.links[at];
            if !link.ended && link.sides.iter().any(|side| side.endpoint.is_closed()) {
                link.ended = true;
                self.add_link();
            }
        }
    }

    /// Gets rid of the liars and of all that they have left, and opens new books.
    pub fn reform(&mut self) {
        self.trace(format_args!("the lies stop"));
        self.stop_faults();
        self.ends().for_each(|end| self[end].endpoint.force_close());
        self.revoke_ranges();
        self.drain(|world| world.tasks.is_empty());
        for id in std::mem::take(&mut self.active_ids) {
            for host in &self.hosts {
                while host.worker.usage().unexpected_messages > 0
                    && host.worker.am_recv(id).test().is_some()
                {}
            }
        }
        (self.links, self.messages, self.windows) = Default::default();
        self.peers = Peers::Honest;
        self.open();
    }
}

/// Another word, often a near one.
pub fn bend(word: u64, random: &mut Rng) -> u64 {
    match random.u8(..6) {
        0 | 1 => word.wrapping_add_signed(random.i64(-2..=2)),
        2 => word ^ 1 << random.u32(..64),
        3 => word ^ 1 << random.u32(..18),
        4 => random.u64(..4),
        _ => u64::MAX - random.u64(..9),
    }
}
