//! Every kind of traffic in both directions, to show that an endpoint works.

use ucp::{Access, Endpoint, GenericWorker, Key, Mode};

use super::case::{Case, MIB};
use super::pattern;

/// Both sides call it.
pub fn exercise<M: Mode>(case: &Case, worker: &GenericWorker<M>, endpoint: &Endpoint<M>) {
    const LEN: usize = MIB + 1;
    let window = worker.expose(case.filled(worker, LEN, 1), Access::ReadWrite).unwrap();
    endpoint.tag_send(1, window.key().to_bytes()).wait().unwrap();
    let key = Key::from_bytes(&endpoint.tag_recv(1).wait().unwrap()).unwrap();

    let buffer = endpoint.get(&key, 0, case.buffer(worker, LEN)).wait().unwrap();
    pattern::check(&buffer, 1, 0);
    let buffer = endpoint.put(&key, 0, pattern::fill(buffer, 2)).wait().unwrap();
    endpoint.flush().wait().unwrap();

    let sends = [
        endpoint.tag_send(2, case.filled(worker, LEN, 3)),
        endpoint.stream_send(case.filled(worker, LEN, 4)),
    ];
    let buffer = endpoint.tag_recv_into(2, buffer).wait().unwrap().buffer;
    pattern::check(&buffer, 3, 0);
    pattern::check(&endpoint.stream_recv_exact(buffer).wait().unwrap().0, 4, 0);
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));

    pattern::check(&window.revoke().wait().unwrap(), 2, 0);
}
