//! Staging buffers, shared among a worker's sockets so that an idle socket holds none.

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Spares(Mutex<Vec<Vec<u8>>>);

impl Spares {
    /// An empty buffer with room for [`CAPACITY`] bytes.
    pub fn take(&self) -> Vec<u8> {
        self.0.lock().pop().unwrap_or_else(|| Vec::with_capacity(CAPACITY))
    }

    /// Takes back `buffer`'s memory, if it has any.
    pub fn give(&self, buffer: &mut Vec<u8>) {
        if buffer.capacity() > 0 {
            let mut buffer = std::mem::take(buffer);
            buffer.clear();
            let mut spares = self.0.lock();
            if spares.len() < KEPT {
                spares.push(buffer);
            }
        }
    }
}

pub(crate) const CAPACITY: usize = 256 << 10;
const KEPT: usize = 8;
