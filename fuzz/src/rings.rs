//! Two workers on shared memory, whose rings, guards and flags something else is writing too.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fastrand::Rng;
use ucp::{Access, Builder, Endpoint};

use crate::requests::post;
use crate::script::Script;

/// Neither worker may crash or hang, and every request must end and give its buffer back. No other
/// lane may exist in the process meanwhile.
pub fn rings(input: &[u8]) {
    let builder = || Builder::new().transports(["shm"]).max_message(1 << 20).linger(Duration::ZERO);
    let workers = [(); 2].map(|()| builder().build_local().unwrap());
    let listener = workers[1].listen("127.0.0.1:0").unwrap();
    let (connect, accept) = (workers[0].connect(listener.local_addr()), listener.accept());
    // Arming makes the next turn look at the sockets.
    let turn = || workers.iter().for_each(|worker| _ = worker.arm() | worker.progress());
    while !accept.is_finished() {
        turn();
    }
    let accepted = accept.wait().unwrap();
    while !connect.is_finished() {
        turn();
    }
    let endpoints = [connect.wait().unwrap(), accepted];
    let windows = workers
        .each_ref()
        .map(|it| it.expose(it.alloc(1 << 20).unwrap(), Access::ReadWrite).unwrap());

    let (mut script, mut segment, mut requests) = (Script(input), Segment::find(), Vec::new());
    while let Some(step) = script.step() {
        let (side, seed) = (usize::from(step & 1), script.short());
        let random = &mut Rng::with_seed(seed.into());
        match step >> 1 & 7 {
            0..=2 => requests.push(post(&endpoints[side], &windows[1 - side].key(), random)),
            3 | 4 => _ = workers[side].progress(),
            5 if seed % 2 == 0 => _ = workers[side].arm(),
            5 => random.choice(&requests).into_iter().for_each(|(handle, _)| handle.abort()),
            // The memory of a lane that has ended is no longer mapped.
            _ if endpoints.iter().any(Endpoint::is_closed) => {}
            _ => segment.corrupt(side, random),
        }
    }
    for turn in 0..16 {
        workers[turn % 2].progress();
    }
    endpoints.iter().for_each(Endpoint::force_close);
    requests.into_iter().for_each(|(_, finish)| finish());
}

/// The memory of the lane.
struct Segment {
    process: File,
    /// Where each side's half starts, and the front of it when it was last read.
    halves: [(u64, Vec<u8>); 2],
}

impl Segment {
    fn find() -> Self {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.contains("ucp-lane")).unwrap();
        let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let process = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        Self { process, halves: [start, start.midpoint(end)].map(|at| (at, vec![0; FRONT])) }
    }

    /// Mostly a word that has changed since the last time, or one of the flags.
    fn corrupt(&mut self, side: usize, random: &mut Rng) {
        let ((start, known), mut now) = (&mut self.halves[side], vec![0; FRONT]);
        self.process.read_exact_at(&mut now, *start).unwrap();
        let (old, new) = (known.as_chunks::<8>().0, now.as_chunks::<8>().0);
        let at = match random.u8(..8) {
            0 => Some(random.usize(..new.len())),
            1 => Some(16 * random.usize(..8) + random.usize(..2)),
            _ => {
                random.choice((0..new.len()).filter(|at| old[*at] != new[*at]).collect::<Vec<_>>())
            }
        };
        if let Some(at) = at {
            let word = ucp_simulation::bend(u64::from_le_bytes(new[at]), random);
            self.process.write_all_at(&word.to_le_bytes(), *start + 8 * at as u64).unwrap();
        }
        *known = now;
    }
}

/// The flags, the guards, the slots, and the first payloads.
const FRONT: usize = 68 << 10;
