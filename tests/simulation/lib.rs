//! Several workers on the simulated network, under a load of every operation and of faults.
//!
//! Each kind of operation keeps plain books of what it was told, and checks every result against them.

mod atomics;
mod bytes;
mod faults;
mod lies;
mod links;
mod messages;
mod probes;
mod ranges;
mod same;
mod streams;
mod tasks;
mod windows;
mod world;

pub use crate::lies::bend;
use crate::world::World;

/// Whether frames arrive as they were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    /// They do.
    Honest,
    /// They are changed, repeated, lost and made up. Then those links end, and honest ones follow.
    Lying,
}

/// A run that the seed decides. Returns a digest of every result and its time.
pub fn run(seed: u64, peers: Peers) -> u64 {
    let mut world = World::new(seed, peers);
    // Many short runs meet more beginnings and ends, and a few long ones more crowds.
    for _ in 0..100 << world.random.u32(..5) {
        world.step();
    }
    world.finish()
}

/// A run that a fuzzer steers. The script is a seed in two bytes, and then three bytes for each step:
/// what to do, and a seed for how. So a change to one step leaves the others much as they were.
pub fn follow(mut script: &[u8], peers: Peers) {
    let Some((seed, steps)) = script.split_first_chunk() else { return };
    let mut world = World::new(u16::from_le_bytes(*seed).into(), peers);
    script = steps;
    while let Some((&[action, low, high], rest)) = script.split_first_chunk() {
        script = rest;
        world.random.seed(u16::from_le_bytes([low, high]).into());
        if peers == Peers::Lying && action >= 240 {
            world.dictate(&mut script);
        } else {
            world.take_step(action.into());
        }
    }
    world.finish();
}
