//! How much is in flight on a rail.

use ucp::{Buffer, Request, op};

use crate::harness::case::{Case, MIB};
use crate::harness::devices::Side::Near;
use crate::harness::{Test, eventually, pattern};
use crate::lab::link::End;
use crate::lab::on_links;
use crate::lab::pair::{self, counter};

pub fn tests() -> Vec<Test> {
    on_links([case!(a_rail_has_so_many_bytes_and_requests_in_flight)])
}

/// N17. Nothing completes while the link loses everything.
fn a_rail_has_so_many_bytes_and_requests_in_flight(case: &Case) {
    let [near, far] = pair::connect_with(case, |builder| builder.rails(1));
    let window = far.expose(2 * MIB + 1, 1);
    let get = |room| near.endpoint.get(&window.key(), 0, room);
    get(near.filled(1, 0)).wait().unwrap();
    let counts = || ["zero_copy_bytes", "work_requests"].map(|name| counter(&near.worker, name));
    for (len, count, in_flight) in [(2 * MIB + 1, 1, [2 << 20, 8]), (1000, 63, [62_000, 62])] {
        let rooms: Vec<_> = (0..count).map(|_| near.filled(len, 0)).collect();
        let (hole, before) = (End(0, Near).impair("loss 100%"), counts());
        let posted = || [0, 1].map(|at| counts()[at] - before[at]);
        let gets: Vec<Request<op::Transfer<Buffer>>> = rooms.into_iter().map(get).collect();
        eventually("the rail is full", || (posted()[1] >= in_flight[1]).then_some(()));
        (0..100).for_each(|_| _ = near.worker.progress());
        assert_eq!(posted(), in_flight);
        drop(hole);
        gets.into_iter().for_each(|get| pattern::check(&get.wait().unwrap(), 1, 0));
    }
}
