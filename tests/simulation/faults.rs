//! What happens to the network, and to links.

use ucp_sim::Wiring;

use crate::world::World;

impl World {
    /// Stalls a host, ends the stalls, or cuts a rail.
    pub fn disturb(&mut self) {
        let (ip, fault) = (self.random.choice(&self.hosts).unwrap().ip, self.random.u8(..4));
        self.trace(format_args!("fault {fault} at {ip}"));
        self.rough = true;
        match fault {
            0 => self.sim.stall(ip, true),
            1 => self.sim.cut_rail(ip, self.random.usize(..2)),
            _ => self.end_stalls(),
        }
    }

    pub fn end_stalls(&self) {
        self.hosts.iter().for_each(|host| self.sim.stall(host.ip, false));
    }

    /// Closes a link from one side or both, or by force, parts its hosts, or kills one. A new link
    /// follows.
    pub fn end_link(&mut self) {
        let (end, how) = (self.some_end(), self.random.u8(..5));
        self.trace(format_args!("ending {end:?} in way {how}"));
        let (near, far) = (self[end].host, self[end.far()].host);
        match how {
            0 => self.confirm(end, true),
            1 => [end, end.far()].into_iter().for_each(|end| self.confirm(end, true)),
            2 => {
                (self.links[end.0].ended, self[end].closes) = (true, true);
                self[end].endpoint.force_close();
            }
            3 if self.wiring != Wiring::Direct => {
                self.sim.partition(self.hosts[near].ip, self.hosts[far].ip);
                self.lose_links(|hosts| hosts == [near, far] || hosts == [far, near]);
            }
            _ => {
                self.sim.kill(self.hosts[near].ip);
                self.lose_links(|hosts| hosts.contains(&near));
            }
        }
        // A rail whose far end has gone may fail before the link does.
        self.rough = true;
        self.add_link();
    }

    fn lose_links(&mut self, is_lost: impl Fn([usize; 2]) -> bool) {
        for link in &mut self.links {
            link.ended |= is_lost(link.sides.each_ref().map(|side| side.host));
        }
    }
}
