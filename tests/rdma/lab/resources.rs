//! What the kernel says that this process has of the devices.

use std::fs;

use super::{field, run};
use crate::harness::eventually;

/// The kernel lists each resource under the thread that made it, which may have ended. So this goes
/// by protection domains, each a device and a number.
pub struct Resources(Vec<[String; 2]>);

impl Resources {
    /// Those of the devices that threads which are still running have opened.
    pub fn watch() -> Self {
        let is_own = |line: &&str| {
            field(line, "pid")
                .is_some_and(|id| fs::exists(format!("/proc/self/task/{id}")).unwrap())
        };
        let all = run("rdma resource show pd");
        let domains: Vec<_> = all.lines().filter(is_own).filter_map(domain).collect();
        assert!(!domains.is_empty(), "this process has none of: {all}");
        Self(domains)
    }

    pub fn queue_pairs(&self) -> usize {
        self.list("qp").len()
    }

    /// The port and the number of each, in order.
    pub fn queue_pair_names(&self) -> Vec<[String; 2]> {
        let name = |line: &String| ["link", "lqpn"].map(|it| field(line, it).unwrap().to_owned());
        let mut names: Vec<_> = self.list("qp").iter().map(name).collect();
        names.sort();
        names
    }

    /// The device of each registration of at least `len` bytes, in order.
    pub fn registrations(&self, len: usize) -> Vec<String> {
        let is_long =
            |line: &&String| field(line, "mrlen").unwrap().parse::<usize>().unwrap() >= len;
        let device = |line: &String| domain(line).unwrap()[0].clone();
        let mut devices: Vec<_> = self.list("mr").iter().filter(is_long).map(device).collect();
        devices.sort();
        devices
    }

    /// Waits until the domains have gone, which the kernel allows only once they have no queue pair
    /// and no registration.
    #[track_caller]
    pub fn assert_released(self) {
        eventually("the devices are released", || self.list("pd").is_empty().then_some(()));
    }

    fn list(&self, kind: &str) -> Vec<String> {
        let is_own = |line: &&str| domain(line).is_some_and(|it| self.0.contains(&it));
        run(&format!("rdma resource show {kind}"))
            .lines()
            .filter(is_own)
            .map(String::from)
            .collect()
    }
}

fn domain(line: &str) -> Option<[String; 2]> {
    let device = field(line, "dev").or_else(|| field(line, "link")?.split('/').next())?;
    Some([device, field(line, "pdn")?].map(String::from))
}
