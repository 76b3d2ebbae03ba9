//! The latency and the bandwidth of each [`Channel`].

use std::collections::VecDeque;

use anyhow::Result;
use ucp::{Buffer, Mode, Request};

use super::channel::Channel;
use super::{Driver, RETURNED, Responder};
use crate::perf::link::Link;
use crate::perf::payload::{Outgoing, Payload, blanks};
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
                let send = C::send(link, payload, iteration, source);
                let receive = C::receive(link, payload, iteration, destination)?;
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
            let receive = C::receive(link, payload, iteration, destination)?;
            destination = checked::<C, M>(link, payload, iteration, receive)?;
            source.prepare(payload, iteration);
            source = link.finish(C::send(link, payload, iteration, source))?;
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
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |iteration, mut source: S| {
                source.prepare(payload, iteration);
                C::send(link, payload, iteration, source)
            },
        )?;
        link.await_signal()?;
        meter.arrived();
        Ok(())
    }))
}

pub fn receive<'a, C: Channel, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Responder<'a>> {
    let mut idle = blanks(link, C::receives(link))?;
    let mut posted = VecDeque::with_capacity(idle.len());
    Ok(Box::new(move |round| {
        // One receive at a time needs no queue.
        if let [_] = idle[..] {
            let mut buffer = idle.pop().expect(RETURNED);
            for iteration in round {
                let receive = C::receive(link, payload, iteration, buffer)?;
                buffer = checked::<C, M>(link, payload, iteration, receive)?;
            }
            idle.push(buffer);
        } else {
            for iteration in round.clone() {
                for next in iteration + posted.len() as u64..round.end {
                    let Some(buffer) = idle.pop() else { break };
                    posted.push_back(C::receive(link, payload, next, buffer)?);
                }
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
