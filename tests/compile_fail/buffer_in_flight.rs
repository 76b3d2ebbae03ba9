//! P1.3: a buffer that a request or a window has cannot be read, written or freed.

use ucp::{Access, Buffer, Endpoint, Key, Worker};

fn read_during_a_get(peer: &Endpoint, key: &Key, buffer: Vec<u8>) -> u8 {
    let _get = peer.get(key, 0, buffer);
    buffer[0]
}

fn write_during_a_send(peer: &Endpoint, mut buffer: Vec<u8>) {
    let _send = peer.tag_send(1, buffer);
    buffer[0] = 1;
}

fn free_during_a_receive(peer: &Endpoint, buffer: Buffer) {
    let _receive = peer.stream_recv(buffer);
    drop(buffer);
}

fn reuse_after_forgetting_the_request(peer: &Endpoint, mut buffer: Vec<u8>) {
    std::mem::forget(peer.tag_recv_into(1, buffer));
    buffer.clear();
}

fn keep_a_slice_from_before(peer: &Endpoint, key: &Key, buffer: Vec<u8>) -> u8 {
    let slice = buffer.as_slice();
    let _get = peer.get(key, 0, buffer);
    slice[0]
}

fn free_while_exposed(worker: &Worker, buffer: Buffer) {
    let _window = worker.expose(buffer, Access::Write);
    drop(buffer);
}

fn main() {}
