//! `tag_lat`, `tag_bw`, `stream_lat` and `stream_bw`.

use std::collections::VecDeque;

use anyhow::Result;
use ucp::{Buffer, Mode, Request};

use super::channel::Channel;
use super::{Driver, RETURNED, Responder};
use crate::perf::link::Link;
use crate::perf::payload::{Outgoing, Payload, destinations};
use crate::perf::pipeline::Pipeline;

pub fn ping<'a, C: Channel, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let mut buffers = Some((S::one(link)?, link.alloc(link.settings.size, 0)?));
    Ok(Box::new(move |round, meter| {
        meter.time(round, |batch| {
            let (mut source, mut destination) = buffers.take().expect(RETURNED);
            for iteration in batch {
                source.prepare(payload, iteration);
                // Sending first lets the receive be posted while the message travels.
                let send = C::send(link, source);
                let receive = C::receive(link, destination);
                source = link.finish(send)?;
                destination = checked::<C, M>(link, payload, iteration, receive)?;
            }
            buffers = Some((source, destination));
            Ok(())
        })
    }))
}

pub fn pong<'a, C: Channel, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Responder<'a>> {
    let mut buffers = Some((S::one(link)?, link.alloc(link.settings.size, 0)?));
    Ok(Box::new(move |round| {
        let (mut source, mut destination) = buffers.take().expect(RETURNED);
        for iteration in round {
            destination = checked::<C, M>(link, payload, iteration, C::receive(link, destination))?;
            source.prepare(payload, iteration);
            source = link.finish(C::send(link, source))?;
        }
        buffers = Some((source, destination));
        Ok(())
    }))
}

pub fn send<'a, C: Channel, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    let mut pipeline = Pipeline::new(link, S::window(link)?, |_, _| Ok(()));
    Ok(Box::new(move |round, meter| {
        meter.time(round, |batch| {
            pipeline.run(batch, |iteration, mut source| {
                source.prepare(payload, iteration);
                C::send(link, source)
            })
        })?;
        pipeline.drain()?;
        link.await_signal()?;
        meter.arrived();
        Ok(())
    }))
}

pub fn receive<'a, C: Channel, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Responder<'a>> {
    let mut idle = destinations(link, C::receives(link))?;
    let mut posted = VecDeque::with_capacity(idle.len());
    Ok(Box::new(move |round| {
        // One receive at a time needs no queue.
        if let [_] = idle[..] {
            let mut buffer = idle.pop().expect(RETURNED);
            for iteration in round {
                buffer = checked::<C, M>(link, payload, iteration, C::receive(link, buffer))?;
            }
            idle.push(buffer);
        } else {
            for iteration in round.clone() {
                let unposted = (round.end - iteration) as usize - posted.len();
                let buffers = idle.drain(idle.len().saturating_sub(unposted)..);
                posted.extend(buffers.map(|buffer| C::receive(link, buffer)));
                let oldest = posted.pop_front().expect("each iteration has a receive");
                idle.push(checked::<C, M>(link, payload, iteration, oldest)?);
            }
        }
        link.signal()
    }))
}

#[inline(always)]
fn checked<C: Channel, M: Mode>(
    link: &Link<M>,
    payload: &Payload,
    iteration: u64,
    receive: Request<C::Receive, M>,
) -> Result<Buffer> {
    let (buffer, len) = C::finish(link, receive)?;
    payload.check(iteration, &buffer[..len])?;
    Ok(buffer)
}
