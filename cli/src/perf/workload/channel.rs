//! Tagged messages, active messages and the stream behind one interface, since their tests are the
//! same.

use anyhow::Result;
use ucp::op::{self, Operation, Transfer};
use ucp::{Buffer, Error, Mode, Request, Source};

use crate::perf::footprint;
use crate::perf::link::{DATA_TAG, Link};
use crate::perf::payload::Payload;

pub trait Channel: 'static {
    type Receive: Operation + 'static;

    /// How many receives a bandwidth test keeps posted.
    fn receives<M: Mode>(link: &Link<M>) -> usize {
        footprint::buffers(link)
    }

    fn send<S: Source, M: Mode>(
        link: &Link<M>,
        payload: &Payload,
        iteration: u64,
        source: S,
    ) -> Request<Transfer<S>, M>;

    /// It may wait until the iteration's message has been sent.
    fn receive<M: Mode>(
        link: &Link<M>,
        payload: &Payload,
        iteration: u64,
        buffer: Buffer,
    ) -> Result<Request<Self::Receive, M>>;

    /// The buffer, and the number of bytes that arrived in it.
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error>;
}

pub type Tagged = Tags<false>;
pub type Synchronous = Tags<true>;

pub enum Tags<const SYNCHRONOUS: bool> {}

impl<const SYNCHRONOUS: bool> Channel for Tags<SYNCHRONOUS> {
    type Receive = op::ReceiveInto<Buffer>;

    #[inline(always)]
    fn send<S: Source, M: Mode>(
        link: &Link<M>,
        _: &Payload,
        _: u64,
        source: S,
    ) -> Request<Transfer<S>, M> {
        if SYNCHRONOUS {
            link.endpoint.tag_send_sync(DATA_TAG, source)
        } else {
            link.endpoint.tag_send(DATA_TAG, source)
        }
    }

    #[inline(always)]
    fn receive<M: Mode>(
        link: &Link<M>,
        _: &Payload,
        _: u64,
        buffer: Buffer,
    ) -> Result<Request<Self::Receive, M>> {
        Ok(link.endpoint.tag_recv_into(DATA_TAG, buffer))
    }

    #[inline(always)]
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error> {
        link.finish(request).map(|received| (received.buffer, received.len))
    }
}

pub enum Active {}

impl Channel for Active {
    type Receive = op::ActiveInto<Buffer>;

    #[inline(always)]
    fn send<S: Source, M: Mode>(
        link: &Link<M>,
        payload: &Payload,
        iteration: u64,
        source: S,
    ) -> Request<Transfer<S>, M> {
        link.endpoint.am_send(DATA_TAG, payload.header(iteration), source)
    }

    #[inline(always)]
    fn receive<M: Mode>(
        link: &Link<M>,
        payload: &Payload,
        iteration: u64,
        buffer: Buffer,
    ) -> Result<Request<Self::Receive, M>> {
        let message = link.finish(link.endpoint.am_recv(DATA_TAG))?;
        payload.check_header(iteration, message.header())?;
        Ok(message.recv_into(buffer))
    }

    #[inline(always)]
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error> {
        link.finish(request).map(|received| (received.buffer, received.len))
    }
}

pub enum Stream {}

impl Channel for Stream {
    type Receive = op::Read<Buffer>;

    fn receives<M: Mode>(_: &Link<M>) -> usize {
        footprint::STREAM_BUFFERS
    }

    #[inline(always)]
    fn send<S: Source, M: Mode>(
        link: &Link<M>,
        _: &Payload,
        _: u64,
        source: S,
    ) -> Request<Transfer<S>, M> {
        link.endpoint.stream_send(source)
    }

    #[inline(always)]
    fn receive<M: Mode>(
        link: &Link<M>,
        _: &Payload,
        _: u64,
        buffer: Buffer,
    ) -> Result<Request<Self::Receive, M>> {
        Ok(link.endpoint.stream_recv_exact(buffer))
    }

    #[inline(always)]
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error> {
        link.finish(request)
    }
}
