//! Tagged messages and the stream behind one interface, since their tests are the same.

use ucp::op::{self, Operation, Transfer};
use ucp::{Buffer, Error, Mode, Request, Source};

use crate::perf::footprint;
use crate::perf::link::{DATA_TAG, Link};

pub trait Channel: 'static {
    type Receive: Operation + 'static;

    /// How many receives a bandwidth test keeps posted.
    fn receives<M: Mode>(link: &Link<M>) -> usize;

    fn send<S: Source, M: Mode>(link: &Link<M>, source: S) -> Request<Transfer<S>, M>;

    fn receive<M: Mode>(link: &Link<M>, buffer: Buffer) -> Request<Self::Receive, M>;

    /// The buffer, and the number of bytes that arrived in it.
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error>;
}

pub enum Tagged {}

impl Channel for Tagged {
    type Receive = op::ReceiveInto<Buffer>;

    fn receives<M: Mode>(link: &Link<M>) -> usize {
        footprint::buffers(link)
    }

    #[inline(always)]
    fn send<S: Source, M: Mode>(link: &Link<M>, source: S) -> Request<Transfer<S>, M> {
        link.endpoint.tag_send(DATA_TAG, source)
    }

    #[inline(always)]
    fn receive<M: Mode>(link: &Link<M>, buffer: Buffer) -> Request<Self::Receive, M> {
        link.endpoint.tag_recv_into(DATA_TAG, buffer)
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
    fn send<S: Source, M: Mode>(link: &Link<M>, source: S) -> Request<Transfer<S>, M> {
        link.endpoint.stream_send(source)
    }

    #[inline(always)]
    fn receive<M: Mode>(link: &Link<M>, buffer: Buffer) -> Request<Self::Receive, M> {
        link.endpoint.stream_recv_exact(buffer)
    }

    #[inline(always)]
    fn finish<M: Mode>(
        link: &Link<M>,
        request: Request<Self::Receive, M>,
    ) -> Result<(Buffer, usize), Error> {
        link.finish(request)
    }
}
