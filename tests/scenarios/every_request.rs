//! One request of each kind, behind one type.

use std::any::Any;
use std::ops::Range;

use ucp::{
    Access, Atomic, Batch, Buffer, Endpoint, Error, Failure, GenericWorker, Key, Mode, Piece,
    Request, op,
};

use crate::harness::case::Case;
use crate::harness::host::Host;

pub struct Posted {
    /// As errors name it.
    pub operation: &'static str,
    /// Waits, and checks that a failure gives the buffer back.
    pub wait: Box<dyn FnOnce() -> Result<(), Error>>,
}

/// Those of an endpoint to a [`Host`]. With `len` large and the peer stopped, none of them can end.
pub fn post<M: Mode>(
    case: &Case,
    worker: &GenericWorker<M>,
    endpoint: &Endpoint<M>,
    key: &Key,
    len: usize,
) -> Vec<Posted> {
    let buffer = || case.buffer(worker, len);
    let list = || [(); 2].map(|()| case.buffer(worker, PART));
    let rows = |n| Piece::new(key, n * PART, 512).strided(32, 1024, 512).local(n, 0);
    let batch = Batch::from_iter([0, 1].map(rows));
    let (sized, closed) = (endpoint.tag_recv(2), endpoint.closed());
    vec![
        lending("tagged send", buffer(), |it| endpoint.tag_send(1, it)),
        lending("tagged send", buffer(), |it| endpoint.tag_send(2, it)),
        lending("tagged receive", buffer(), |it| endpoint.tag_recv_into(1, it)),
        plain("tagged receive", sized),
        lending("stream send", buffer(), |it| endpoint.stream_send(it)),
        lending("stream receive", buffer(), |it| endpoint.stream_recv_exact(it)),
        lending("stream receive", buffer(), |it| endpoint.stream_recv(it)),
        plain("stream shutdown", endpoint.stream_shutdown()),
        lending("put", buffer(), |it| endpoint.put(key, 0, it)),
        lending("get", buffer(), |it| endpoint.get(key, 0, it)),
        lending("tagged send", list(), |it| endpoint.tag_send_sync(5, it)),
        plain("probe", endpoint.tag_probe(5)),
        plain("claim", endpoint.tag_claim(5)),
        lending("tagged send", list(), |it| endpoint.tag_send(6, it)),
        lending("tagged receive", list(), |it| endpoint.tag_recv_into(6, it)),
        lending("active send", list(), |it| endpoint.am_send(Host::ACTIVE, b"header", it)),
        plain("active receive", endpoint.am_recv(Host::ACTIVE)),
        lending("get", list(), |it| endpoint.get(key, 0, it)),
        lending("get", list(), |it| endpoint.get_batch(&batch, it)),
        lending("get", list(), |it| endpoint.get_batch_notify(&batch, it, 7, vec![0; PART])),
        lending("put", list(), |it| endpoint.put_batch_notify(&batch, it, 7, vec![0; 8])),
        plain("atomic", endpoint.fetch_atomic(key, 0, Atomic::Add(1_u64))),
        {
            // These two would end without the peer.
            endpoint.fence();
            plain("atomic", endpoint.atomic(key, 0, Atomic::Add(1_u32)))
        },
        lending("put", list(), |it| endpoint.put_batch(&batch, it)),
        plain("flush", endpoint.flush()),
        plain("wait for readiness", endpoint.ready()),
        Posted { operation: "wait for the close", wait: Box::new(|| Err(closed.wait())) },
    ]
}

/// Returns what posts the requests that may end whatever the peer does, and yields them with the
/// handles that they need. Until then the [`Host`] must be running.
pub fn prepare_others<'a, M: Mode>(
    case: &'a Case,
    worker: &'a GenericWorker<M>,
    endpoint: &Endpoint<M>,
) -> impl FnOnce() -> Box<dyn Any> + use<'a, M> {
    let list = || [(); 2].map(|()| case.buffer(worker, PART));
    for _ in 0..3 {
        endpoint.tag_send(8, list()).detach();
        endpoint.am_send(Host::ACTIVE, b"", list()).detach();
    }
    let claims = [(); 3].map(|()| endpoint.tag_claim(8).wait().unwrap());
    let messages = [(); 3].map(|()| endpoint.am_recv(Host::ACTIVE).wait().unwrap());
    move || {
        let ([claim, sized, into], [message, parts, filling]) = (claims, messages);
        let receives =
            (sized.recv(), into.recv_into(list()), parts.recv(), filling.recv_into(list()));
        let window = worker.expose(case.buffer(worker, 16), Access::Read).unwrap();
        let leases = [(); 2].map(|()| window.lease([0..4, 8..12], Access::Read).unwrap());
        let ends = (leases[0].revoke(), leases[1].ended());
        Box::new((claim, message, receives, worker.flush(), window, ends, leases))
    }
}

pub fn plain<T, M: Mode, O: op::Operation<Output<M> = Result<T, Error>> + 'static>(
    operation: &'static str,
    request: Request<O, M>,
) -> Posted {
    Posted { operation, wait: Box::new(|| request.wait().map(drop)) }
}

fn lending<B: Lent, T, M: Mode, O: op::Operation<Output<M> = Result<T, Failure<B>>> + 'static>(
    operation: &'static str,
    buffer: B,
    post: impl FnOnce(B) -> Request<O, M>,
) -> Posted {
    let (ranges, request) = (buffer.ranges(), post(buffer));
    let wait = move || {
        let Err(failure) = request.wait() else { return Ok(()) };
        let (error, buffer) = failure.into_parts();
        assert_eq!(buffer.unwrap().ranges(), ranges, "{error}");
        Err(error)
    };
    Posted { operation, wait: Box::new(wait) }
}

trait Lent {
    fn ranges(&self) -> Vec<Range<*const u8>>;
}

impl Lent for Buffer {
    fn ranges(&self) -> Vec<Range<*const u8>> {
        Vec::from([self.as_ptr_range()])
    }
}

impl Lent for [Buffer; 2] {
    fn ranges(&self) -> Vec<Range<*const u8>> {
        self.iter().flat_map(Lent::ranges).collect()
    }
}

/// Two of these are over every transport's eager limit.
const PART: usize = 33 << 10;
