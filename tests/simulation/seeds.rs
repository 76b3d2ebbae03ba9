//! Runs the simulation by seed. A failure replays: `SIM_SEEDS=17..18 SIM_TRACE=1`.

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::sync::Once;
use std::{env, io, panic};

use ucp_simulation::Peers;

/// P1.1, P1.4, P2.1 to P2.4, P3.1, P3.2, P5.1 to P5.3, P6.1, P6.2, P6.4, P8.1, T1 to T3, T8, T9, S1 to S4,
/// R1, R7 to R10, B4, E3.
#[test]
fn the_promises_hold_under_faults() {
    for seed in seeds() {
        run(seed, Peers::Honest);
    }
}

/// P2.1, P3.2, P8.1, P8.3.
#[test]
fn a_worker_outlives_peers_that_lie() {
    for seed in seeds() {
        run(seed, Peers::Lying);
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in seeds().take(50) {
        assert_eq!(run(seed, Peers::Honest), run(seed, Peers::Honest), "seed {seed}");
    }
}

fn run(seed: u64, peers: Peers) -> u64 {
    blame(seed);
    // A heap that shrinks after each run takes longer to grow again than the next run does.
    // SAFETY: these settings change only when the allocator gives memory back.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
    ucp_simulation::run(seed, peers)
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("SIM_SEEDS") else { return 0..2000 };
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
