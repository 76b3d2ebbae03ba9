//! The progress thread. It drives the worker when nobody else does, and sleeps when it is idle.

use std::thread;
use std::time::Duration;

use super::core::Core;
use super::waiting::Spin;
use super::{Engine, Shared, Sleeper};

enum Next {
    Again,
    /// Users are driving progress. Competing would only slow them, and arming would cost the peers
    /// a system call for each message.
    Nap,
    Sleep,
    Stop,
}

pub(super) fn run(core: &Core<Shared>) {
    let (mut spin, mut nap) = (Spin::default(), FIRST_NAP);
    loop {
        match core.drive(|engine| step(engine, &mut spin)).unwrap_or(Next::Stop) {
            Next::Again => {}
            Next::Nap => {
                thread::park_timeout(nap);
                nap = LONGEST_NAP.min(2 * nap);
                continue;
            }
            Next::Sleep => {
                core.sleep(None);
                // It spins again only if it finds work.
                spin = Spin::spent();
            }
            Next::Stop => return,
        }
        nap = FIRST_NAP;
    }
}

fn step(engine: &mut Engine, spin: &mut Spin) -> Next {
    if engine.waiters.stopping {
        return Next::Stop;
    }
    engine.disarm(Sleeper::Library);
    let busy = engine.progress(true);
    if engine.waiters.user_turns >= BUSY_USERS {
        engine.waiters.user_turns = 0;
        return Next::Nap;
    }
    if spin.goes_on(busy, engine.waiters.spin) || !engine.arm(Sleeper::Library) {
        return Next::Again;
    }
    engine.waiters.user_turns = 0;
    Next::Sleep
}

/// Users who make this many turns between two of the thread's looks are keeping up by themselves.
const BUSY_USERS: u32 = 8;
const FIRST_NAP: Duration = Duration::from_micros(100);
/// The longest that work can wait when users stop driving without notice.
const LONGEST_NAP: Duration = Duration::from_millis(1);
