//! `ucp_get`.

use anyhow::Result;
use ucp::{Buffer, Mode};

use super::Driver;
use crate::perf::footprint;
use crate::perf::link::Link;
use crate::perf::payload::{Payload, blanks};
use crate::perf::pipeline::Pipeline;

pub fn get<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Driver<'a>> {
    let buffers = blanks(link, footprint::gets(link))?;
    let mut pipeline =
        Pipeline::new(link, buffers, |iteration, buffer: &Buffer| payload.check(iteration, buffer));
    let key = link.peer_key()?;
    Ok(Box::new(move |round, meter| {
        pipeline.run(
            round,
            meter,
            #[inline(always)]
            |iteration, buffer| link.endpoint.get(&key, payload.offset(iteration), buffer),
        )?;
        meter.arrived();
        Ok(())
    }))
}
