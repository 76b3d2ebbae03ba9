//! `ucp_get`.

use anyhow::Result;
use ucp::Mode;

use super::Driver;
use crate::perf::footprint;
use crate::perf::link::Link;
use crate::perf::payload::{Payload, destinations};
use crate::perf::pipeline::Pipeline;

pub fn get<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Driver<'a>> {
    let buffers = destinations(link, footprint::gets(link))?;
    let mut pipeline =
        Pipeline::new(link, buffers, |iteration, buffer| payload.check(iteration, buffer));
    let key = link.peer_key()?;
    Ok(Box::new(move |round, meter| {
        meter.time(round, |batch| {
            pipeline.run(batch, |iteration, buffer| {
                link.endpoint.get(&key, payload.offset(iteration), buffer)
            })
        })?;
        pipeline.drain()?;
        meter.arrived();
        Ok(())
    }))
}
