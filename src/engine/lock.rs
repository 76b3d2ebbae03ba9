//! The lock of a [`Worker`](crate::Worker).
//!
//! It is taken for every operation, and a locked instruction costs a third of a short one. So it is
//! released by a plain store, where an ordinary mutex needs a second such instruction. And since
//! waiters hold it most of the time while they drive progress, it lets no thread starve.
#![allow(unsafe_code)]

use std::hint::spin_loop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use parking_lot::Mutex;
use parking_lot::lock_api::{GuardSend, RawMutex};
use rustix::thread::futex::{self, Flags, Timespec};

pub struct Turnstile {
    held: AtomicU32,
    /// What the thread that is next in line is doing. Nobody else tries while there is one.
    next: AtomicU32,
    /// That thread holds this, and the others wait for it.
    line: Mutex<()>,
}

const NOBODY: u32 = 0;
const SPINNING: u32 = 1;
const ASLEEP: u32 = 2;

// SAFETY: only a swap that changes `held` from 0 to 1 takes the lock, and only `unlock` changes it back.
unsafe impl RawMutex for Turnstile {
    const INIT: Self =
        Self { held: AtomicU32::new(0), next: AtomicU32::new(NOBODY), line: Mutex::new(()) };

    type Guard = GuardSend;

    #[inline(always)]
    fn lock(&self) -> GuardSend {
        if self.try_lock().is_none() {
            self.wait();
        }
        GuardSend::new()
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<GuardSend> {
        (self.next.load(Relaxed) == NOBODY && self.seize()).then(GuardSend::new)
    }

    fn is_locked(&self) -> bool {
        self.held.load(Relaxed) != 0
    }

    #[inline(always)]
    unsafe fn unlock(&self, _: GuardSend) {
        self.held.store(0, Release);
        if self.next.load(Relaxed) == ASLEEP {
            self.wake();
        }
    }
}

impl Turnstile {
    #[inline(always)]
    fn seize(&self) -> bool {
        // Pairs with the store in `unlock`.
        self.held.swap(1, Acquire) == 0
    }

    #[cold]
    fn wait(&self) {
        (0..GRACE).for_each(|_| spin_loop());
        if self.try_lock().is_some() {
            return;
        }
        let _first = self.line.lock();
        self.next.store(SPINNING, Relaxed);
        let mut spins = 0;
        while self.is_locked() || !self.seize() {
            if spins < SPINS {
                spins += 1;
                spin_loop();
            } else {
                self.next.store(ASLEEP, SeqCst);
                // However it ends, the loop looks again.
                let _ = futex::wait(&self.held, Flags::PRIVATE, 1, Some(&MISSED_WAKE));
            }
        }
        self.next.store(NOBODY, Relaxed);
    }

    #[cold]
    fn wake(&self) {
        // It fails only for a bad address.
        let _ = futex::wake(&self.held, Flags::PRIVATE, 1);
    }
}

/// About a microsecond, for which the holder may take the lock again and again. Threads that took turns
/// at each operation would spend their time on moving the worker's state between their caches.
const GRACE: u32 = 48;
const SPINS: u32 = 128;
/// With no fence in `unlock`, it could miss a sleeper if its store took longer than that thread's
/// system call to be seen. This bounds the harm.
const MISSED_WAKE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
