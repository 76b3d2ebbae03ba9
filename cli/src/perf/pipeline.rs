//! Operations in flight, each of which takes a buffer and yields one. An atomic has no buffer, and
//! its result stands in for that.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use ucp::op::Operation;
use ucp::{Error, Mode, Request};

use super::link::Link;
use super::meter::Meter;

/// `landed` sees each buffer as its iteration ends.
pub struct Pipeline<'a, O: Operation, B, M: Mode, L> {
    link: &'a Link<M>,
    /// A stack, so that the buffer in use is the one most likely to be in the cache.
    idle: Vec<B>,
    flying: VecDeque<(u64, Request<O, M>)>,
    landed: L,
}

impl<'a, O, B, E, M, L> Pipeline<'a, O, B, M, L>
where
    O: Operation<Output<M> = Result<B, E>>,
    E: Into<Error>,
    M: Mode,
    L: Fn(u64, &B) -> Result<()>,
{
    pub fn new(link: &'a Link<M>, buffers: Vec<B>, landed: L) -> Self {
        Self { link, flying: VecDeque::with_capacity(buffers.len()), idle: buffers, landed }
    }

    /// Posts an operation for each iteration, and waits for them all to end.
    #[inline(always)]
    pub fn run(
        &mut self,
        iterations: Range<u64>,
        meter: &mut Meter,
        post: impl Fn(u64, B) -> Request<O, M>,
    ) -> Result<()> {
        meter.time(iterations, |batch| self.post_each(batch, &post))?;
        while !self.flying.is_empty() {
            let buffer = self.finish_oldest()?;
            self.idle.push(buffer);
        }
        Ok(())
    }

    /// An operation that ends at once touches no queue.
    #[inline(always)]
    fn post_each(
        &mut self,
        iterations: Range<u64>,
        post: &impl Fn(u64, B) -> Request<O, M>,
    ) -> Result<()> {
        let mut buffer = self.acquire()?;
        for iteration in iterations {
            let mut request = post(iteration, buffer);
            if request.is_finished()
                && let Some(result) = request.test()
            {
                buffer = result.map_err(E::into)?;
                (self.landed)(iteration, &buffer)?;
            } else {
                self.flying.push_back((iteration, request));
                buffer = self.acquire()?;
            }
        }
        self.idle.push(buffer);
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
