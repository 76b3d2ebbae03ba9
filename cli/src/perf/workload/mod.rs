//! What each test does on each side. Setting up gives a closure, which then runs the rounds.

mod abort;
mod atomics;
mod batch;
mod channel;
mod get;
mod messages;
mod put_bandwidth;
mod put_latency;

use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use ucp::{Access, Buffer, Mode};

use self::channel::{Active, Stream, Synchronous, Tagged};
use super::link::Link;
use super::meter::Meter;
use super::payload::{Outgoing, Payload};
use super::settings::{Content, Test};

/// The client's part in a round of iterations. It returns when their data has arrived.
pub type Driver<'a> = Box<dyn FnMut(Range<u64>, &mut Meter) -> Result<()> + 'a>;

/// The server's part in a round of iterations.
pub type Responder<'a> = Box<dyn FnMut(Range<u64>) -> Result<()> + 'a>;

pub fn driver<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Driver<'a>> {
    match link.settings.content {
        Content::Unchanged => driver_from::<Bytes, M>(link, payload),
        Content::Fresh | Content::Verified => driver_from::<Buffer, M>(link, payload),
    }
}

pub fn responder<'a, M: Mode>(link: &'a Link<M>, payload: &'a Payload) -> Result<Responder<'a>> {
    match link.settings.content {
        Content::Unchanged => responder_from::<Bytes, M>(link, payload),
        Content::Fresh | Content::Verified => responder_from::<Buffer, M>(link, payload),
    }
}

fn driver_from<'a, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Driver<'a>> {
    match link.settings.test {
        Test::TagLat => messages::ping::<Tagged, S, M>(link, payload),
        Test::TagBw => messages::send::<Tagged, S, M>(link, payload),
        Test::TagSyncLat => messages::ping::<Synchronous, S, M>(link, payload),
        Test::TagSyncBw => messages::send::<Synchronous, S, M>(link, payload),
        Test::UcpAmLat => messages::ping::<Active, S, M>(link, payload),
        Test::UcpAmBw => messages::send::<Active, S, M>(link, payload),
        Test::StreamLat => messages::ping::<Stream, S, M>(link, payload),
        Test::StreamBw => messages::send::<Stream, S, M>(link, payload),
        Test::UcpPutLat => put_latency::ping(link, payload),
        Test::UcpPutBw if payload.is_verified() => put_bandwidth::put_for_checking(link, payload),
        Test::UcpPutBw => put_bandwidth::put::<S, M>(link, payload),
        Test::UcpGet => get::get(link, payload),
        Test::UcpAdd | Test::UcpFadd | Test::UcpSwap | Test::UcpCswap => {
            atomics::apply(link, payload)
        }
        Test::BatchGet => batch::get(link, payload),
        Test::BatchPut if payload.is_verified() => batch::put_for_checking(link, payload),
        Test::BatchPut => batch::put::<S, M>(link, payload),
        Test::GetAbort => abort::abort(link, payload),
    }
}

fn responder_from<'a, S: Outgoing, M: Mode>(
    link: &'a Link<M>,
    payload: &'a Payload,
) -> Result<Responder<'a>> {
    match link.settings.test {
        Test::TagLat => messages::pong::<Tagged, S, M>(link, payload),
        Test::TagBw | Test::TagSyncBw => messages::receive::<Tagged, M>(link, payload),
        Test::TagSyncLat => messages::pong::<Synchronous, S, M>(link, payload),
        Test::UcpAmLat => messages::pong::<Active, S, M>(link, payload),
        Test::UcpAmBw => messages::receive::<Active, M>(link, payload),
        Test::StreamLat => messages::pong::<Stream, S, M>(link, payload),
        Test::StreamBw => messages::receive::<Stream, M>(link, payload),
        Test::UcpPutLat => put_latency::pong(link, payload),
        Test::UcpPutBw if payload.is_verified() => put_bandwidth::check(link, payload),
        Test::UcpPutBw => passive(link, Buffer::one(link)?, Access::ReadWrite),
        Test::UcpGet | Test::GetAbort => passive(link, payload.for_gets(link)?, Access::Read),
        Test::UcpAdd | Test::UcpFadd | Test::UcpSwap | Test::UcpCswap => {
            passive(link, link.alloc(link.settings.size, 0)?, Access::ReadWrite)
        }
        Test::BatchPut if payload.is_verified() => batch::check(link, payload),
        Test::BatchGet | Test::BatchPut => batch::serve(link, payload),
    }
}

/// A target that only keeps its window open. Waiting for the next round drives its worker.
fn passive<'a, M: Mode>(link: &Link<M>, buffer: Buffer, access: Access) -> Result<Responder<'a>> {
    let window = link.share(buffer, access)?;
    Ok(Box::new(move |_| {
        let _open = &window;
        Ok(())
    }))
}

/// Why a side's own buffers are there whenever a batch starts.
const RETURNED: &str = "each batch that succeeds puts its buffers back";
