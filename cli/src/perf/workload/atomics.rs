//! `ucp_add`, `ucp_fadd`, `ucp_swap` and `ucp_cswap`.
//!
//! Each iteration moves one word a step further, so its value tells how many have had their effect.

use anyhow::{Result, ensure};
use ucp::{Atomic, Key, Mode, Word};

use super::Driver;
use crate::perf::link::Link;
use crate::perf::payload::Payload;
use crate::perf::pipeline::Pipeline;
use crate::perf::settings::Test;

pub fn apply<'a, M: Mode>(link: &'a Link<M>, payload: &Payload) -> Result<Driver<'a>> {
    let (key, verified) = (link.peer_key()?, payload.is_verified());
    Ok(match (link.settings.test, link.settings.size) {
        (Test::UcpAdd, 4) => add::<u32, M>(link, key, verified),
        (Test::UcpAdd, _) => add::<u64, M>(link, key, verified),
        (_, 4) => fetch::<u32, M>(link, key, verified),
        (_, _) => fetch::<u64, M>(link, key, verified),
    })
}

fn add<T: Stepped, M: Mode>(link: &Link<M>, key: Key, verified: bool) -> Driver<'_> {
    let mut pipeline = Pipeline::new(link, vec![(); link.settings.outstanding], |_, ()| Ok(()));
    Box::new(move |round, meter| {
        let done = round.end;
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |_, ()| link.endpoint.atomic(&key, 0, Atomic::Add(T::after(1))),
        )?;
        link.flush()?;
        meter.arrived();
        if verified { read_back::<T, M>(link, &key, done) } else { Ok(()) }
    })
}

fn fetch<T: Stepped, M: Mode>(link: &Link<M>, key: Key, verified: bool) -> Driver<'_> {
    let (test, window) = (link.settings.test, vec![T::after(0); link.settings.outstanding]);
    let landed = move |iteration, old: &T| if verified { check(iteration, *old) } else { Ok(()) };
    let mut pipeline = Pipeline::new(link, window, landed);
    Box::new(move |round, meter| {
        let done = round.end;
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |iteration, _| {
                let (expected, new) = (T::after(iteration), T::after(iteration + 1));
                let atomic = match test {
                    Test::UcpSwap => Atomic::Swap(new),
                    Test::UcpCswap => Atomic::CompareSwap { expected, new },
                    _ => Atomic::Add(T::after(1)),
                };
                // Atomics have no order, without which there is no telling what each must fetch.
                if verified {
                    link.endpoint.fence();
                }
                link.endpoint.fetch_atomic(&key, 0, atomic)
            },
        )?;
        meter.arrived();
        if verified { read_back::<T, M>(link, &key, done) } else { Ok(()) }
    })
}

fn read_back<T: Stepped, M: Mode>(link: &Link<M>, key: &Key, done: u64) -> Result<()> {
    check(done, link.finish(link.endpoint.fetch_atomic(key, 0, Atomic::Add(T::after(0))))?)
}

fn check<T: Stepped>(done: u64, word: T) -> Result<()> {
    let (word, due): (u64, u64) = (word.into(), T::after(done).into());
    ensure!(
        word == due,
        "verification failed after {done} iterations: the word is {word:#x} instead of {due:#x}"
    );
    Ok(())
}

trait Stepped: Word {
    /// The word's value after this many iterations.
    fn after(iterations: u64) -> Self;
}

impl Stepped for u64 {
    fn after(iterations: u64) -> Self {
        iterations.wrapping_mul(STEP)
    }
}

impl Stepped for u32 {
    fn after(iterations: u64) -> Self {
        u64::after(iterations) as Self
    }
}

/// It changes every byte and soon wraps around. Being odd, it repeats no value early.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
