//! Payloads and their buffers.

use std::sync::LazyLock;

use ucp::{Buffer, Failure};

use crate::same::assert_same;
use crate::world::World;

/// One run of bytes, in one or more buffers.
pub type List = Vec<Buffer>;

/// What a buffer is refilled with once it is back. No payload has this byte.
const REUSED: u8 = 0xee;
pub const MAX_LEN: usize = 320 << 10;

/// Bytes that depend on their position and on `id`.
pub fn payload(id: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(0);
        (0..(1 << 20) + MAX_LEN).map(|_| random.u8(..128)).collect()
    });
    &NOISE[id * 4099 % (1 << 20)..][..len]
}

pub fn joined(list: &List) -> Vec<u8> {
    list.iter().map(|part| &part[..]).collect::<Vec<_>>().concat()
}

impl World {
    /// Each order of magnitude is about as likely as the next.
    pub fn some_len(&mut self, max: usize) -> usize {
        let limit = max >> self.random.u32(..=max.max(1).ilog2().saturating_sub(3));
        self.random.usize(..=limit)
    }

    pub fn buffer(&mut self, host: usize, bytes: &[u8]) -> Buffer {
        let (worker, store) = (&self.hosts[host].worker, self.random.u8(..3));
        if store == 0 {
            return bytes.to_vec().into();
        }
        let mut buffer = worker.alloc(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        if store == 1 { buffer } else { worker.register(buffer).wait().unwrap() }
    }

    pub fn list(&mut self, host: usize, mut bytes: &[u8]) -> List {
        let mut list = List::new();
        while self.random.u8(..4) == 0 {
            let part = bytes.split_off(..self.random.usize(..=bytes.len())).unwrap();
            list.push(self.buffer(host, part));
        }
        list.push(self.buffer(host, bytes));
        list
    }

    pub fn blank(&mut self, host: usize, len: usize) -> List {
        static BLANK: [u8; MAX_LEN] = [0xaa; MAX_LEN];
        self.list(host, &BLANK[..len])
    }

    /// Overwrites buffers that have come back, as their next user would. Some are then freed, and
    /// the others must stay as they are.
    pub fn reuse(&mut self, mut list: List) {
        list.iter_mut().for_each(|buffer| buffer.fill(REUSED));
        if self.random.bool() {
            self.quiet.extend(list);
        }
    }

    pub fn reuse_either(&mut self, result: Result<List, Failure<List>>) {
        self.reuse(result.unwrap_or_else(|failure| failure.into_buffer().unwrap()));
    }

    pub fn assert_quiet(&self) {
        for buffer in &self.quiet {
            assert_same(buffer, &vec![REUSED; buffer.len()]);
        }
    }
}
