//! Random requests, for an endpoint whose peer cannot be trusted.

use fastrand::Rng;
use ucp::{AbortHandle, Atomic, Endpoint, Key, Mode, Piece, Request, op};

/// A request, and a wait for it that checks that its buffer comes back.
pub type Posted<M> = (AbortHandle<M>, Box<dyn FnOnce()>);

pub fn post<M: Mode>(endpoint: &Endpoint<M>, key: &Key, rng: &mut Rng) -> Posted<M> {
    fn posted<O: op::Operation + 'static, M: Mode>(
        request: Request<O, M>,
        check: impl FnOnce(O::Output<M>) + 'static,
    ) -> Posted<M> {
        (request.abort_handle(), Box::new(|| check(request.wait())))
    }
    let (len, tag) = (length(rng), rng.u64(..3));
    let buffer = vec![0; len];
    let back = move |result: Result<Vec<u8>, ucp::Failure<Vec<u8>>>| {
        assert_eq!(result.unwrap_or_else(|failure| failure.into_buffer().unwrap()).len(), len);
    };
    let list = vec![vec![0; len / 2], vec![], vec![0; len / 2]];
    let list_back = move |result: Result<Vec<Vec<u8>>, ucp::Failure<Vec<Vec<u8>>>>| {
        back(Ok(result.unwrap_or_else(|failure| failure.into_buffer().unwrap()).concat()));
    };
    let halves =
        || [0, 2].map(|at| Piece::new(key, 64 * at, len / 2).local(at, 0)).into_iter().collect();
    match rng.u8(..150) {
        0 => posted(endpoint.close(), drop),
        1 => posted(endpoint.stream_shutdown(), drop),
        2..10 => posted(endpoint.flush(), drop),
        10..25 => posted(endpoint.tag_send(tag, buffer), back),
        25..40 => {
            posted(endpoint.tag_recv_into(tag, buffer), move |it| back(it.map(|it| it.buffer)))
        }
        40..50 => posted(endpoint.tag_recv(tag), drop),
        50..58 => posted(endpoint.stream_send(buffer), back),
        58..66 => posted(endpoint.stream_recv_exact(buffer), move |it| back(it.map(|it| it.0))),
        66..75 => posted(endpoint.put(key, 0, buffer), back),
        75..90 => posted(endpoint.get(key, 0, buffer), back),
        90..96 => posted(endpoint.tag_send_sync(tag, list), list_back),
        96..104 => posted(endpoint.am_send(tag, b"header", list), list_back),
        104..110 => posted(endpoint.get_batch_notify(&halves(), list, tag, "got"), list_back),
        110..116 => posted(endpoint.put_batch_notify(&halves(), list, tag, "put"), list_back),
        116..122 => posted(endpoint.fetch_atomic(key, 0, Atomic::Add(1_u32)), drop),
        122..124 => {
            endpoint.fence();
            posted(endpoint.atomic(key, 0, Atomic::Add(1_u64)), drop)
        }
        124..127 => posted(endpoint.tag_probe(tag), drop),
        127..134 => match endpoint.try_tag_claim(tag) {
            Some(claim) => posted(claim.recv(), drop),
            None => posted(endpoint.tag_claim(tag), drop),
        },
        _ => {
            let mut taking = endpoint.am_recv(tag);
            match taking.test() {
                Some(Ok(message)) if rng.bool() => posted(message.recv(), drop),
                Some(Ok(message)) => {
                    posted(message.recv_into(list), move |it| list_back(it.map(|it| it.buffer)))
                }
                Some(Err(_)) => posted(endpoint.closed(), drop),
                None => posted(taking, drop),
            }
        }
    }
}

/// There are few, so that frames often fit requests.
pub fn length(rng: &mut Rng) -> usize {
    rng.choice([0, 8, 8, 8, 1000, 1000, 70_000]).unwrap()
}
