//! The prefill process's blocks. They are exposed once, and leases are the only way to them.

use std::iter;
use std::sync::Mutex;

use ucp::{Access, Lease, Window, Worker};

use crate::Result;
use crate::messages::{BLOCK, contents};

pub struct Pool {
    /// Its own key is never shared.
    window: Window,
    /// The offsets of the free blocks.
    free: Mutex<Vec<usize>>,
}

/// One request's blocks.
pub struct Blocks {
    pub lease: Lease,
    offsets: Vec<usize>,
}

impl Pool {
    pub fn new(worker: &Worker, blocks: usize) -> Result<Self> {
        let window = worker.expose(worker.alloc(blocks * BLOCK)?, Access::ReadWrite)?;
        let mut free: Vec<_> = (0..window.len()).step_by(BLOCK).collect();
        fastrand::shuffle(&mut free);
        Ok(Self { window, free: Mutex::new(free) })
    }

    /// Fills `count` blocks for a request, and leases them.
    pub fn fill(&self, request: u64, count: usize) -> Result<Blocks> {
        let offsets = {
            let mut free = self.free.lock().unwrap();
            let rest = free.len().checked_sub(count).ok_or("the pool has run out")?;
            free.split_off(rest)
        };
        for (block, &offset) in offsets.iter().enumerate() {
            self.window.write(offset, &contents(request, block))?;
        }
        let lease = self.window.lease(offsets.iter().map(|&at| at..at + BLOCK), Access::Read)?;
        Ok(Blocks { lease, offsets })
    }

    /// Takes the blocks back, whatever their decoder is doing.
    pub fn recycle(&self, Blocks { lease, offsets }: Blocks) -> Result<()> {
        lease.revoke().wait()?;
        // A real cache need not wipe them. Here it makes a pull that outlived its lease show.
        let zeros = vec![0; BLOCK];
        for &offset in offsets.iter().rev() {
            self.window.write(offset, &zeros)?;
        }
        self.free.lock().unwrap().extend(offsets);
        Ok(())
    }

    pub fn check_all_free(&self) -> Result<()> {
        let mut free = self.free.lock().unwrap();
        free.sort_unstable();
        if !free.iter().copied().eq((0..self.window.len()).step_by(BLOCK)) {
            return Err("the free list does not have each block once".into());
        }
        // A lease that allows writing is refused while any other has one of its bytes.
        _ = self.window.lease(iter::once(0..self.window.len()), Access::Write)?;
        Ok(())
    }
}
