//! Any bytes on the sockets of a handshake, against a worker that listens or one that connects.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use ucp::transport::is_readable;
use ucp::{Builder, ErrorKind, LocalWorker, TagPattern};

use crate::keys::assert_is_text;
use crate::script::Script;

/// The worker must say in plain text what went wrong, keep nothing, and serve an honest peer afterwards.
pub fn handshake(input: &[u8]) {
    let mut script = Script(input);
    let (mode, worker) = (script.byte(), worker());
    let key = (mode & 1 == 1).then_some("key");
    let listener =
        key.map_or_else(|| worker.listen(ANY_PORT), |key| worker.listen_with_key(ANY_PORT, key));
    let listener = listener.unwrap();
    let connect =
        |to| key.map_or_else(|| worker.connect(to), |key| worker.connect_with_key(to, key));
    let endpoint = if mode & 2 == 0 {
        let accept = listener.accept();
        speak(&worker, script, || TcpStream::connect(listener.local_addr()).ok());
        accept.abort();
        accept.wait()
    } else {
        let server = TcpListener::bind(ANY_PORT).unwrap();
        server.set_nonblocking(true).unwrap();
        let connect = connect(server.local_addr().unwrap());
        speak(&worker, script, move || server.accept().ok().map(|(socket, _)| socket));
        connect.wait()
    };
    assert_is_text(&endpoint.map_or_else(|error| error, |it| it.closed().wait()));
    while let Some(result) = worker.tag_recv(TagPattern::ANY).test() {
        assert!(result.is_ok() || result.is_err_and(|it| it.kind() == ErrorKind::TooLarge));
    }

    let (near, far) = (connect(listener.local_addr()), listener.accept().wait().unwrap());
    assert_eq!(far.peer_id(), Some(worker.id()), "a stranger that has gone was accepted");
    let near = near.wait().unwrap();
    near.tag_send(1, "hello").detach();
    assert_eq!(far.tag_recv(1).wait().unwrap()[..], *b"hello");
    assert_eq!((worker.usage().open_endpoints, worker.usage().requests), (2, 0));
    [near, far].iter().for_each(ucp::Endpoint::force_close);
}

fn speak(
    worker: &LocalWorker,
    mut script: Script<'_>,
    mut open: impl FnMut() -> Option<TcpStream>,
) {
    let mut sockets = [None, None];
    while let Some(step) = script.step() {
        settle(worker);
        let [first, second] = &mut sockets;
        let (socket, other) = if step & 1 == 0 { (first, second) } else { (second, first) };
        if socket.is_none() {
            *socket = open().map(brusque);
        }
        let bytes = match step >> 1 & 3 {
            0 => script.bytes().to_vec(),
            // A frame whose lengths are right.
            1 => {
                let (kind, words, payload) = (script.byte(), script.bytes(), script.bytes());
                let words = &words[..words.len().min(56) & !7];
                let lead = [kind, words.len() as u8 / 8, 0, 0, payload.len() as u8, 0, 0, 0];
                [&lead, words, payload].concat()
            }
            // A Join, with the secret of the Welcome that the other socket has got.
            2 => {
                let mut welcome = [0; 56];
                _ = other.as_mut().map(|it| it.read(&mut welcome));
                [&[7, 2, 0, 0, 0, 0, 0, 0], &welcome[40..]].concat()
            }
            _ => {
                *socket = None;
                continue;
            }
        };
        // The worker may hang up at the first bad byte.
        _ = socket.as_mut().map(|it| it.write(&bytes));
    }
    settle(worker);
    drop((sockets, open));
    settle(worker);
}

/// Drives the worker until it would sleep.
fn settle(worker: &LocalWorker) {
    let rests = |_| !worker.progress() && worker.arm() && !is_readable(worker);
    assert!((0..100_000).any(rests), "the worker spins");
}

fn worker() -> LocalWorker {
    let builder = Builder::new().transports(["shm", "tcp"]).max_message(1 << 20);
    builder.linger(Duration::ZERO).build_local().unwrap()
}

/// It never waits, and ends with a reset, so that no port lingers.
pub fn brusque(socket: TcpStream) -> TcpStream {
    set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
    socket.set_nodelay(true).and(socket.set_nonblocking(true)).unwrap();
    socket
}

const ANY_PORT: &str = "127.0.0.1:0";
