//! What this process holds and uses.

use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::eventually;

#[derive(Debug, PartialEq, Eq)]
pub struct Census {
    threads: usize,
    descriptors: usize,
    /// Only shared ones: the allocator and the C library keep private ones for later.
    mappings: usize,
}

impl Census {
    pub fn take() -> Self {
        // That provider keeps every device open from its first use on.
        if env::var("FI_PROVIDER").is_ok_and(|it| it.starts_with("verbs")) {
            static LOAD: Once = Once::new();
            LOAD.call_once(|| _ = ucp::fabric::survey());
        }
        let count = |path| fs::read_dir(path).unwrap().count();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        let mappings = maps.lines().filter(is_shared).count();
        Self { threads: threads(), descriptors: count("/proc/self/fd"), mappings }
    }

    /// A thread that has been joined is still listed for a moment, so this waits.
    #[track_caller]
    pub fn assert_restored(&self) {
        let mut last = None;
        eventually(&format!("the process is back at {self:?}"), || {
            let now = Self::take();
            if now == *self {
                return Some(());
            }
            if last.as_ref() != Some(&now) {
                eprintln!("{now:?}");
            }
            last = Some(now);
            None
        });
    }
}

pub fn threads() -> usize {
    // ThreadSanitizer starts a thread of its own along with the first other one.
    if env::var_os("TSAN_OPTIONS").is_some() {
        static START: Once = Once::new();
        START.call_once(|| {
            let first =
                thread::spawn(|| fs::canonicalize("/proc/thread-self")).join().unwrap().unwrap();
            eventually("the thread has gone", || (!first.exists()).then_some(()));
        });
    }
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// A field of `/proc/self/status` that is in kilobytes, as bytes.
pub fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// Asserts that the process comes to rest: that within a few runs of `idle` there is one in which its
/// threads go to sleep at most `sleeps` times in all, and do not spin. An emulator takes 1 ms to wake one.
#[track_caller]
pub fn assert_rests(sleeps: i64, mut idle: impl FnMut(Duration)) {
    let mut seen = Vec::new();
    for _ in 0..20 {
        let (before, start) = (usage(), Instant::now());
        idle(INTERVAL);
        let (after, elapsed) = (usage(), start.elapsed());
        let (slept, cpu) = (after.0 - before.0, after.1 - before.1);
        if elapsed >= INTERVAL && slept <= sleeps && cpu < INTERVAL / 20 {
            return;
        }
        seen.push((slept, cpu, elapsed));
        thread::yield_now();
    }
    panic!("it never came to rest; the sleeps, CPU time and length of each interval: {seen:?}");
}

/// How often the threads have gone to sleep, and their CPU time.
pub fn usage() -> (i64, Duration) {
    // SAFETY: zero is a valid `rusage`, which the call may write.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    (usage.ru_nvcsw, cpu.try_into().unwrap())
}

const INTERVAL: Duration = Duration::from_millis(150);

/// Each signal's handler and flags.
pub fn signal_actions() -> Vec<(usize, i32)> {
    let action = |signal| {
        // SAFETY: zero is a valid `sigaction`, and with no new action the call only writes it.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action
        };
        // The C library adds this flag to any action that it sets, also to one that is put back.
        const RESTORER: i32 = 0x0400_0000;
        (action.sa_sigaction, action.sa_flags & !RESTORER)
    };
    // The C library keeps those in between for its threads.
    (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).map(action).collect()
}
