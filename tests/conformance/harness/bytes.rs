//! Payloads, their sizes, and checks on them.

use std::sync::{Arc, LazyLock};

use ucp::{Buffer, Mode, Window};

use super::setup::Fabric;
use super::{KIB, Lab, MIB, assert_same};

/// What a destination holds at first. No payload has this byte.
pub const BLANK: u8 = 0xaa;
/// What a buffer is refilled with once it is back. No payload has this byte either.
pub const REUSED: u8 = 0xee;

/// Where a buffer's bytes are, which decides how a local peer reaches them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Library,
    Heap,
}

pub const STORES: [Store; 2] = [Store::Library, Store::Heap];

/// Bytes that depend on their position and on `seed`.
pub fn pattern(seed: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(0);
        let mut noise = vec![0; 33 * MIB];
        for word in noise.as_chunks_mut().0 {
            *word = (random.u64(..) & 0x7f7f_7f7f_7f7f_7f7f).to_le_bytes();
        }
        noise
    });
    &NOISE[seed.wrapping_mul(4099) % MIB..][..len]
}

#[track_caller]
pub fn assert_all(actual: &[u8], byte: u8) {
    let block = [byte; 4 * KIB];
    if actual.chunks(block.len()).any(|chunk| *chunk != block[..chunk.len()]) {
        let at = actual.iter().position(|it| *it != byte).unwrap();
        panic!("byte {at} of {} is {:#x}, not {byte:#x}", actual.len(), actual[at]);
    }
}

/// Checks a destination that was [`BLANK`]: `expected` is at its front, and the rest is untouched.
#[track_caller]
pub fn assert_holds(buffer: &[u8], expected: &[u8]) {
    let (front, rest) = buffer.split_at(expected.len());
    assert_same(front, expected);
    assert_all(rest, BLANK);
}

/// Whether a transfer into a destination that was [`BLANK`] had begun and not ended.
pub fn is_partly_written(buffer: &[u8]) -> bool {
    buffer.first() != Some(&BLANK) && buffer.last() == Some(&BLANK)
}

pub fn contents<M: Mode>(window: &Window<M>) -> Vec<u8> {
    let mut bytes = vec![0; window.len()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

/// Whether a window that was [`BLANK`] has been written at `offset`.
pub fn is_written<M: Mode>(window: &Window<M>, offset: usize) -> bool {
    let mut byte = [BLANK];
    window.read(offset, &mut byte).unwrap();
    byte != [BLANK]
}

/// A buffer, and a count that its owner holds.
pub fn watched(bytes: &[u8]) -> (Buffer, Arc<()>) {
    struct Owner {
        bytes: Vec<u8>,
        _count: Arc<()>,
    }

    impl AsMut<[u8]> for Owner {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.bytes
        }
    }

    let count = Arc::new(());
    (Buffer::adopt(Owner { bytes: bytes.to_vec(), _count: count.clone() }), count)
}

pub fn is_alive(owner: &Arc<()>) -> bool {
    Arc::strong_count(owner) > 1
}

impl<M: Mode> Lab<M> {
    /// Zero, and the lengths at and next to each one at which some transport changes its ways.
    pub fn sizes(&self) -> Vec<usize> {
        let in_a_slot = (8..=64).step_by(8);
        let powers = (7..=23).map(|log| 1 << log).filter(|len| *len != 2 * MIB);
        let thresholds = in_a_slot.chain(powers).filter(|len| *len < self.large());
        [0, 1].into_iter().chain(thresholds.flat_map(|len| [len - 1, len, len + 1])).collect()
    }

    /// How many round trips to make one after another. On soft-RoCE each takes a millisecond.
    pub fn many(&self, count: usize) -> usize {
        if self.fabric().is_rdma() { count / 4 } else { count }
    }

    /// More than a lane holds, and than one turn moves.
    pub fn large(&self) -> usize {
        13 + match self.fabric() {
            Fabric::Sim | Fabric::SimRails => 640 * KIB,
            // More than two rails have in flight, and than is registered without a thread.
            fabric if fabric.is_rdma() => 5 * MIB,
            _ => 12 * MIB,
        }
    }
}
