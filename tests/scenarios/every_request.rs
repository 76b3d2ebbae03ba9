//! One request of each kind that an endpoint has, behind one type.

use ucp::{Buffer, Endpoint, Error, Failure, GenericWorker, Key, Mode, Request, op};

use crate::harness::case::Case;

pub struct Posted {
    /// As errors name it.
    pub operation: &'static str,
    /// Waits, and checks that a failure gives the buffer back.
    pub wait: Box<dyn FnOnce() -> Result<(), Error>>,
}

/// With `len` large and the peer stopped, none of them can end.
pub fn post<M: Mode>(
    case: &Case,
    worker: &GenericWorker<M>,
    endpoint: &Endpoint<M>,
    key: &Key,
    len: usize,
) -> Vec<Posted> {
    let buffer = || case.buffer(worker, len);
    let (sized, closed) = (endpoint.tag_recv(2), endpoint.closed());
    vec![
        lending("tagged send", buffer(), |it| endpoint.tag_send(1, it)),
        lending("tagged send", buffer(), |it| endpoint.tag_send(2, it)),
        lending("tagged receive", buffer(), |it| endpoint.tag_recv_into(1, it)),
        Posted { operation: "tagged receive", wait: Box::new(|| sized.wait().map(drop)) },
        lending("stream send", buffer(), |it| endpoint.stream_send(it)),
        lending("stream receive", buffer(), |it| endpoint.stream_recv_exact(it)),
        lending("stream receive", buffer(), |it| endpoint.stream_recv(it)),
        plain("stream shutdown", endpoint.stream_shutdown()),
        lending("put", buffer(), |it| endpoint.put(key, 0, it)),
        lending("get", buffer(), |it| endpoint.get(key, 0, it)),
        plain("flush", endpoint.flush()),
        plain("wait for readiness", endpoint.ready()),
        Posted { operation: "wait for the close", wait: Box::new(|| Err(closed.wait())) },
    ]
}

pub fn plain<M: Mode>(operation: &'static str, request: Request<op::Done, M>) -> Posted {
    Posted { operation, wait: Box::new(|| request.wait()) }
}

fn lending<T, M: Mode, O: op::Operation<Output<M> = Result<T, Failure<Buffer>>> + 'static>(
    operation: &'static str,
    buffer: Buffer,
    post: impl FnOnce(Buffer) -> Request<O, M>,
) -> Posted {
    let (range, request) = (buffer.as_ptr_range(), post(buffer));
    let wait = move || {
        let Err(failure) = request.wait() else { return Ok(()) };
        let (error, buffer) = failure.into_parts();
        assert_eq!(buffer.unwrap().as_ptr_range(), range, "{error}");
        Err(error)
    };
    Posted { operation, wait: Box::new(wait) }
}
