//! Several workers on the simulated network, under a random load of every operation and of faults.
//!
//! A seed decides everything, so a failure replays: `SIM_SEEDS=17..18 SIM_TRACE=1`. Each kind of
//! operation keeps plain books of what it was told, and checks every result against them.

mod atomics;
mod bytes;
mod links;
mod messages;
mod streams;
mod tasks;
mod windows;
mod world;

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::sync::Once;
use std::{env, io, panic};

use crate::world::World;

/// P1.1, P2.1 to P2.4, P3.1, P3.2, P5.1 to P5.3, P6.1, P6.2, P8.1, T1 to T3, S1 to S4, R1, R7 to R9, E3.
#[test]
fn the_promises_hold_under_faults() {
    for seed in seeds() {
        run(seed);
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in seeds().take(24) {
        assert_eq!(run(seed), run(seed), "seed {seed}");
    }
}

/// Returns a digest of every result and its time.
fn run(seed: u64) -> u64 {
    blame(seed);
    let mut world = World::new(seed);
    for _ in 0..STEPS {
        world.step();
    }
    world.finish()
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("SIM_SEEDS") else { return 0..400 };
    let (start, end) = text.split_once("..").expect("SIM_SEEDS is a range such as 0..1000");
    start.trim().parse().unwrap()..end.trim().parse().unwrap()
}

/// Has a panic on this thread name the seed. One under a worker's lock does not unwind.
fn blame(seed: u64) {
    thread_local!(static SEED: Cell<u64> = const { Cell::new(0) });
    static HOOK: Once = Once::new();
    SEED.set(seed);
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            usual(info);
            // Unlike `eprintln!`, this is not captured.
            let seeds = SEED.get()..SEED.get() + 1;
            _ = writeln!(io::stderr(), "replay it with SIM_SEEDS={seeds:?} SIM_TRACE=1");
        }));
    });
}

const STEPS: usize = 1500;
