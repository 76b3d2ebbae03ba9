//! Bytes that show where they came from, and are quick to write and to check.

/// Overwrites `buffer` with the start of the pattern for `seed`.
pub fn fill<B: AsMut<[u8]>>(mut buffer: B, seed: u64) -> B {
    let period = period(seed);
    for chunk in buffer.as_mut().chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
    buffer
}

pub fn bytes(len: usize, seed: u64) -> Vec<u8> {
    fill(vec![0; len], seed)
}

/// Asserts that `bytes` are those at `offset` in the pattern for `seed`.
#[track_caller]
pub fn check(bytes: &[u8], seed: u64, offset: usize) {
    let mut period = period(seed);
    period.rotate_left(offset % PERIOD);
    if let Some(index) = bytes.chunks(PERIOD).position(|chunk| chunk != &period[..chunk.len()]) {
        panic!("the bytes after {} of {} are not pattern {seed}", index * PERIOD, bytes.len());
    }
}

/// No byte is zero, so each shows when it lands in a fresh buffer.
fn period(seed: u64) -> [u8; PERIOD] {
    let mut period = [0; PERIOD];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    period.map(|byte| byte | 1)
}

/// A prime, so that a piece which lands at the wrong power of two does not fit in.
const PERIOD: usize = 4099;
