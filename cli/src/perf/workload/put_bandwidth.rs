//! `ucp_put_bw`, and the loops that it shares with `batch_put`.

use std::ops::Range;

use anyhow::Result;
use ucp::op::Transfer;
use ucp::{Access, Buffer, Mode, Request};

use super::{Driver, Responder};
use crate::perf::footprint;
use crate::perf::link::Link;
use crate::perf::payload::{Outgoing, Payload, blanks};
use crate::perf::pipeline::Pipeline;

/// Aims every put at the same place.
pub fn put<'a, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let key = link.peer_key()?;
    flushed(
        link,
        #[inline(always)]
        move |iteration, mut source: S| {
            source.prepare(payload, iteration);
            link.endpoint.put(&key, 0, source)
        },
    )
}

/// Puts have no order, so those in flight get a slot each.
pub fn put_for_checking<'a, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let key = link.peer_key()?;
    in_groups(link, footprint::buffers(link), move |iteration, slot, mut source| {
        source.prepare(payload, iteration);
        link.endpoint.put(&key, slot * link.settings.size, source)
    })
}

pub fn check<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Responder<'a>> {
    let (size, slots) = (link.settings.size, footprint::buffers(link));
    let mut copy = link.scratch(size, 0)?;
    let window = link.share(link.alloc(size * slots, 0)?, Access::ReadWrite)?;
    Ok(check_groups(link, slots, move |iteration, slot| {
        window.read(slot * size, &mut copy)?;
        payload.check(iteration, &copy)
    }))
}

/// Posts a round's puts, and then flushes.
pub fn flushed<'a, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    post: impl Fn(u64, S) -> Request<Transfer<S>, M> + 'a,
) -> Result<Driver<'a>> {
    let mut pipeline = Pipeline::new(link, S::window(link)?, |_, _| Ok(()));
    Ok(Box::new(move |round, meter| {
        #[expect(clippy::redundant_closure, reason = "a call through a reference is not inlined")]
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |iteration, source| post(iteration, source),
        )?;
        link.flush()?;
        meter.arrived();
        Ok(())
    }))
}

/// Posts a put for each slot. A slot is used again only after a flush and the server's
/// [`check_groups`].
pub fn in_groups<'a, M: Mode>(
    link: &'a Link<M>,
    slots: usize,
    post: impl Fn(u64, usize, Buffer) -> Request<Transfer<Buffer>, M> + 'a,
) -> Result<Driver<'a>> {
    let mut pipeline = Pipeline::new(link, blanks(link, slots)?, |_, _| Ok(()));
    Ok(Box::new(move |round, meter| {
        for group in groups(round, slots) {
            let first = group.start;
            pipeline.run(
                group,
                meter,
                #[inline(always)]
                |iteration, source| post(iteration, (iteration - first) as usize, source),
            )?;
            link.flush()?;
            link.signal()?;
            link.await_signal()?;
        }
        meter.arrived();
        Ok(())
    }))
}

/// `check` is given each iteration and its slot.
pub fn check_groups<'a, M: Mode>(
    link: &'a Link<M>,
    slots: usize,
    mut check: impl FnMut(u64, usize) -> Result<()> + 'a,
) -> Responder<'a> {
    Box::new(move |round| {
        for group in groups(round, slots) {
            link.await_signal()?;
            group.enumerate().try_for_each(|(slot, iteration)| check(iteration, slot))?;
            link.signal()?;
        }
        Ok(())
    })
}

fn groups(round: Range<u64>, len: usize) -> impl Iterator<Item = Range<u64>> {
    let end = round.end;
    round.step_by(len).map(move |start| start..end.min(start.saturating_add(len as u64)))
}
