//! `batch_get` and `batch_put`: random blocks of the server's pool, which are neighbours on the
//! client. Each iteration draws its blocks and builds its batch while the clock runs.

use anyhow::Result;
use ucp::{Access, Batch, Buffer, Key, Mode, Piece};

use super::{Driver, Responder, passive, put_bandwidth};
use crate::perf::footprint;
use crate::perf::link::{Link, Medium};
use crate::perf::payload::{Outgoing, Payload, blanks};
use crate::perf::pipeline::Pipeline;
use crate::perf::settings::Settings;

pub fn get<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Driver<'a>> {
    let (pool, key) = (Pool::of(&link.settings), mapped_key(link)?);
    let landed = move |iteration, buffer: &Buffer| {
        if !payload.is_verified() {
            return Ok(());
        }
        let mut blocks = pool.draw(iteration).zip(buffer.chunks(pool.size));
        blocks.try_for_each(|(block, bytes)| payload.check_as(block, iteration, bytes))
    };
    let mut pipeline = Pipeline::new(link, blanks(link, footprint::gets(link))?, landed);
    Ok(Box::new(move |round, meter| {
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |iteration, buffer| link.endpoint.get_batch(&pool.batch(&key, iteration), buffer),
        )?;
        meter.arrived();
        Ok(())
    }))
}

pub fn put<'a, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let (pool, key) = (Pool::of(&link.settings), mapped_key(link)?);
    put_bandwidth::flushed(link, move |iteration, mut source: S| {
        source.prepare(payload, iteration);
        link.endpoint.put_batch(&pool.batch(&key, iteration), source)
    })
}

/// Batches may have blocks in common, so each is [checked](check) before the next is posted.
pub fn put_for_checking<'a, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let (pool, key) = (Pool::of(&link.settings), mapped_key(link)?);
    put_bandwidth::in_groups(link, 1, move |iteration, _, mut source| {
        for (block, bytes) in pool.draw(iteration).zip(source.chunks_mut(pool.size)) {
            payload.write(iteration + block, bytes);
        }
        link.endpoint.put_batch(&pool.batch(&key, iteration), source)
    })
}

/// The server of the gets, and of puts that are not checked.
pub fn serve<'a, M: Mode>(link: &Link<M>, payload: &Payload) -> Result<Responder<'a>> {
    let mut bytes = link.alloc(link.settings.pool, 0)?;
    if payload.is_verified() {
        let blocks = (0..).zip(bytes.chunks_exact_mut(link.settings.size));
        blocks.for_each(|(block, bytes)| payload.write(block, bytes));
    }
    passive(link, bytes, Access::ReadWrite)
}

pub fn check<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Responder<'a>> {
    let pool = Pool::of(&link.settings);
    let mut copy = link.scratch(pool.size, 0)?;
    let window = link.share(link.alloc(link.settings.pool, 0)?, Access::ReadWrite)?;
    Ok(put_bandwidth::check_groups(link, 1, move |iteration, _| {
        pool.draw(iteration).try_for_each(|block| {
            window.read(pool.offset(block), &mut copy)?;
            payload.check_as(iteration + block, iteration, &copy)
        })
    }))
}

/// The pool's key. On shm this process maps the pool, so it reads a byte of each page, which would
/// otherwise fault while the clock runs.
fn mapped_key<M: Mode>(link: &Link<M>) -> Result<Key> {
    let key = link.peer_key()?;
    if link.medium == Medium::SharedMemory {
        let pages = link.settings.pool.div_ceil(SMALLEST_PAGE);
        let bytes = Batch::from_iter([Piece::new(&key, 0, 1).strided(pages, SMALLEST_PAGE, 1)]);
        link.finish(link.endpoint.get_batch(&bytes, vec![0_u8; pages]))?;
    }
    Ok(key)
}

/// How the pool is cut up and drawn from.
#[derive(Clone, Copy)]
struct Pool {
    size: usize,
    blocks: u64,
    per_batch: u64,
}

impl Pool {
    fn of(settings: &Settings) -> Self {
        let Settings { size, pool, blocks, .. } = *settings;
        Self { size, blocks: (pool / size) as u64, per_batch: blocks as u64 }
    }

    fn batch(self, key: &Key, iteration: u64) -> Batch {
        self.draw(iteration).map(|block| Piece::new(key, self.offset(block), self.size)).collect()
    }

    /// An iteration's blocks, of which one may come twice. benches/ucx_batch.c draws the same.
    fn draw(self, iteration: u64) -> impl Iterator<Item = u64> {
        let first = iteration.wrapping_mul(self.per_batch);
        (0..self.per_batch).map(move |draw| split_mix(first.wrapping_add(draw)) % self.blocks)
    }

    fn offset(self, block: u64) -> usize {
        block as usize * self.size
    }
}

/// Number `index` of the SplitMix64 generator, which needs no state.
fn split_mix(index: u64) -> u64 {
    let bits = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

const SMALLEST_PAGE: usize = 4096;

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn iterations_draw_other_blocks_and_reach_the_whole_pool() {
        let pool = Pool { size: 1, blocks: 1000, per_batch: 20 };
        let blocks = |iteration| BTreeSet::from_iter(pool.draw(iteration));
        assert!((0..1000).all(|it| (&blocks(it + 1) - &blocks(it)).len() > 10));
        assert!(BTreeSet::from_iter((0..1000).flat_map(blocks)).into_iter().eq(0..1000));
    }
}
