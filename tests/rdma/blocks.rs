//! Batches, leases and fences, where devices move the bytes.

use ucp::{Access, Atomic, Batch, ErrorKind, Key, Piece};

use crate::harness::case::{Case, MIB};
use crate::harness::devices::Side::Near;
use crate::harness::{Test, eventually, pattern, until_caught};
use crate::lab::link::End;
use crate::lab::on_links;
use crate::lab::pair::{self, contents, counter};
use crate::lab::resources::Resources;

pub fn tests() -> Vec<Test> {
    on_links([
        case!(blocks_are_read_with_no_copy_and_a_leases_revoke_breaks_nothing),
        case!(neither_a_notice_nor_a_fence_lets_a_frame_overtake_a_slow_rail),
    ])
}

/// B1, E3, P6.2, R5.
fn blocks_are_read_with_no_copy_and_a_leases_revoke_breaks_nothing(case: &Case) {
    let [near, far] = pair::connect(case);
    let pool = far.expose(MIB, 1);
    near.open_rails(&pool.key());
    let lease = || pool.lease([MIB / 2..MIB, 0..MIB / 2], Access::Read).unwrap();
    let (kept, resources) = (lease(), Resources::watch());
    // The reply that describes the lease is copied.
    near.endpoint.get(&kept.key(), 0, vec![0]).wait().unwrap();
    let pairs = resources.queue_pair_names();
    let get = |key: &Key| near.endpoint.get_batch(&blocks(key), near.filled(MIB, 0));
    let check = |got: &[u8], first: usize| {
        for (n, block) in got.rchunks(BLOCK).enumerate() {
            pattern::check(block, 1, (first + n * BLOCK) % MIB);
        }
    };
    for (key, first) in [(pool.key(), 0), (kept.key(), MIB / 2)] {
        let count = || ["copied_bytes", "zero_copy_bytes"].map(|it| counter(&near.worker, it));
        let [copied, uncopied] = count();
        check(&get(&key).wait().unwrap(), first);
        assert_eq!(count(), [copied, uncopied + MIB as u64]);
    }

    let registrations = resources.registrations(MIB).len();
    until_caught("reads on their way", || {
        let ending = lease();
        near.endpoint.get(&ending.key(), 0, vec![0]).wait().unwrap();
        let delay = End(1, Near).delay();
        let (late, other) = (get(&ending.key()), get(&kept.key()));
        eventually("packets are held", || {
            (delay.holds_packets() || late.is_finished()).then_some(())
        });
        ending.revoke().wait().unwrap();
        check(&other.wait().unwrap(), MIB / 2);
        late.wait().map_err(|failure| assert_eq!(failure.kind(), ErrorKind::InvalidKey)).is_err()
    });
    assert_eq!(resources.queue_pair_names(), pairs);
    assert_eq!(resources.registrations(MIB).len(), registrations);
}

/// B4, R9.
fn neither_a_notice_nor_a_fence_lets_a_frame_overtake_a_slow_rail(case: &Case) {
    let [near, far] = pair::connect(case);
    let (pool, flag) = (far.expose(MIB, 1), far.expose(8, 1));
    near.open_rails(&pool.key());
    let _slow = End(1, Near).impair("delay 100ms");
    let (endpoint, batch) = (&near.endpoint, blocks(&pool.key()));
    let check = |seed| {
        let landed = contents(&pool);
        landed.rchunks(BLOCK).enumerate().for_each(|(n, it)| pattern::check(it, seed, n * BLOCK));
    };
    endpoint.put_batch_notify(&batch, near.filled(MIB, 2), 1, "").detach();
    far.endpoint.tag_recv(1).wait().unwrap();
    check(2);

    endpoint.put_batch(&batch, near.filled(MIB, 3)).detach();
    endpoint.fence();
    endpoint.atomic(&flag.key(), 0, Atomic::Swap(0_u64)).detach();
    eventually("the flag is down", || (contents(&flag) == [0; 8]).then_some(()));
    check(3);
    endpoint.flush().wait().unwrap();
}

/// The blocks of a mebibyte, last first.
fn blocks(key: &Key) -> Batch {
    (0..MIB / BLOCK).rev().map(|n| Piece::new(key, n * BLOCK, BLOCK)).collect()
}

const BLOCK: usize = 32 << 10;
