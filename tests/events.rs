//! Events reach a `tracing` subscriber, which is the whole process's and so has a test of its own.

use std::fmt::{Debug, Write};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use ucp::{Access, Worker};

struct Recorder {
    events: Sender<(Level, String)>,
    /// It calls these, which would never return under their locks.
    workers: [Worker; 2],
}

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "ucp"
    }

    fn event(&self, event: &Event<'_>) {
        self.workers.iter().for_each(|worker| _ = worker.usage());
        let mut text = String::new();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(text, "{field}={value:?} ").unwrap();
        });
        _ = self.events.send((*event.metadata().level(), text));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// O2, P7.1.
#[test]
fn an_endpoint_tells_of_its_life_outside_the_lock() {
    let server = ucp::Builder::new().bind("127.0.0.1:0").build().unwrap();
    let client = Worker::new().unwrap();
    let (events, recorded) = mpsc::channel();
    let recorder = Recorder { events, workers: [server.clone(), client.clone()] };
    tracing::subscriber::set_global_default(recorder).unwrap();
    let expect = |level: Level, words: &[&str]| loop {
        let (found, text) = recorded.recv_timeout(Duration::from_secs(60)).expect(words[0]);
        if words.iter().all(|word| text.contains(word)) {
            break assert_eq!(found, level, "{text}");
        }
    };

    let listener = server.listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr().to_string();
    expect(Level::DEBUG, &["listening", &address]);
    let connecting = client.connect(listener.local_addr());
    let (accepted, peer) = (listener.accept().wait().unwrap(), connecting.wait().unwrap());
    expect(Level::DEBUG, &["endpoint opened", &address, peer.transport().unwrap()]);

    let window = server.expose(vec![0; 8], Access::Read).unwrap();
    let lease = window.lease([2..4, 6..7], Access::Read).unwrap();
    lease.expire_after(Duration::ZERO);
    expect(Level::DEBUG, &["lease expired", "len=3"]);
    peer.get(&lease.key(), 0, vec![0; 1]).wait().unwrap_err();
    expect(Level::DEBUG, &["request failed", "get with"]);

    // A socket address that is passed over is no endpoint that has failed.
    let bytes = server.address().unwrap().to_bytes();
    let port = listener.local_addr().port().to_le_bytes();
    let detour = [&bytes[..37], &[2, 4, 127, 0, 0, 1], &port, &bytes[38..]].concat();
    let _other = client.connect(ucp::WorkerAddress::from_bytes(&detour).unwrap()).wait().unwrap();
    expect(Level::DEBUG, &["another worker is there"]);

    drop(std::net::TcpStream::connect(listener.local_addr()).unwrap());
    expect(Level::DEBUG, &["handshake ended", "exited, or dropped"]);

    accepted.force_close();
    expect(Level::WARN, &["endpoint failed", &address]);
}
