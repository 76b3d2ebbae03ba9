//! Probes, claims and library-sized receives.

use ucp::{Claim, Envelope, Local, TagPattern};

use crate::tasks::{Ending, Temper};
use crate::world::World;

impl World {
    pub fn probe(&mut self) {
        let (end, id) = (self.some_end(), self.new_id());
        let (host, pattern) = (self[end].host, self.some_pattern().0);
        let task = (format!("probe {id} at {end:?}"), host, Temper::Receive);
        let endpoint = &self[end].endpoint;
        match self.random.clone().u8(..4) {
            0 => {
                // Each makes a turn, in which the message may be withdrawn, but only if there is none.
                let seen = endpoint.try_tag_probe(pattern);
                let claimed = endpoint.try_tag_claim(pattern);
                assert!(seen.is_none() || seen == claimed.as_ref().map(Claim::envelope), "T8");
            }
            1 => self.watch(task, endpoint.tag_probe(pattern), move |world, ending| {
                let Ending::Result(result) = ending else { return };
                world.explain(end, &result, &[]);
                result.into_iter().for_each(|it| world.check_envelope(host, &it));
            }),
            2 => self.watch(task, endpoint.tag_claim(pattern), move |world, ending| {
                let Ending::Result(result) = ending else { return };
                world.explain(end, &result, &[]);
                result.into_iter().for_each(|it| world.receive_claim((host, Temper::Receive), it));
            }),
            _ => self.watch(task, endpoint.tag_recv(pattern), move |world, ending| {
                let Ending::Result(result) = ending else { return };
                world.explain_receive(Some(end), &result);
                result.into_iter().for_each(|message| world.take_sized(host, &message));
            }),
        }
    }

    /// One that leaves the ordered channel alone, with its tag and its mask.
    pub fn some_pattern(&mut self) -> (TagPattern, u64, u64) {
        let (wanted, mask) = (self.random.u64(..4), self.random.u64(4..8));
        (TagPattern::masked(wanted, mask), wanted, mask)
    }

    pub fn receive_claim(&mut self, (host, temper): (usize, Temper), claim: Claim<Local>) {
        let envelope = claim.envelope();
        let label = format!("receive of message {}", envelope.tag >> 3);
        self.watch((label, host, temper), claim.recv(), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            world.check_envelope(host, &envelope);
            world.explain_receive(Some(world.messages[envelope.tag as usize >> 3].from), &result);
            result.into_iter().for_each(|message| world.take_sized(host, &message));
        });
    }

    fn take_sized(&mut self, host: usize, message: &ucp::Message) {
        let number = message.tag() as usize >> 3;
        self.deliver(number, message);
        self.consume(number, (host, message.sender()), message.len());
    }

    fn check_envelope(&self, host: usize, envelope: &Envelope) {
        self.check_message(envelope.tag as usize >> 3, (host, envelope.sender), envelope.len);
    }
}
