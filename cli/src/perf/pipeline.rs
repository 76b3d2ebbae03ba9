//! Sends, puts or gets in flight, with one buffer each.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use ucp::op::Transfer;
use ucp::{Error, Mode, Request, Source};

use super::link::Link;

/// `landed` sees each buffer as its iteration ends.
pub struct Pipeline<'a, B: Source, M: Mode, L> {
    link: &'a Link<M>,
    /// A stack, so that the buffer in use is the one most likely to be in the cache.
    idle: Vec<B>,
    flying: VecDeque<(u64, Request<Transfer<B>, M>)>,
    landed: L,
}

impl<'a, B: Source, M: Mode, L: Fn(u64, &B) -> Result<()>> Pipeline<'a, B, M, L> {
    pub fn new(link: &'a Link<M>, buffers: Vec<B>, landed: L) -> Self {
        Self { link, flying: VecDeque::with_capacity(buffers.len()), idle: buffers, landed }
    }

    /// Posts an operation for each iteration. One that ends at once touches no queue.
    #[inline(always)]
    pub fn run(
        &mut self,
        iterations: Range<u64>,
        post: impl Fn(u64, B) -> Request<Transfer<B>, M>,
    ) -> Result<()> {
        let mut buffer = self.acquire()?;
        for iteration in iterations {
            let mut request = post(iteration, buffer);
            if request.is_finished()
                && let Some(result) = request.test()
            {
                buffer = result.map_err(Error::from)?;
                (self.landed)(iteration, &buffer)?;
            } else {
                self.flying.push_back((iteration, request));
                buffer = self.acquire()?;
            }
        }
        self.idle.push(buffer);
        Ok(())
    }

    /// Waits for every operation to end.
    pub fn drain(&mut self) -> Result<()> {
        while !self.flying.is_empty() {
            let buffer = self.finish_oldest()?;
            self.idle.push(buffer);
        }
        Ok(())
    }

    #[inline]
    fn acquire(&mut self) -> Result<B> {
        self.idle.pop().map_or_else(|| self.finish_oldest(), Ok)
    }

    fn finish_oldest(&mut self) -> Result<B> {
        let (iteration, request) = self.flying.pop_front().expect("a buffer is idle or in flight");
        let buffer = self.link.finish(request)?;
        (self.landed)(iteration, &buffer)?;
        Ok(buffer)
    }
}
