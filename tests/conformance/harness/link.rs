//! Connected workers.

use std::ops::Deref;

use ucp::{Access, Buffer, Builder, Endpoint, ErrorKind, GenericWorker, Key, Listener, Mode};
use ucp::{Request, Window, op};

use super::setup::Fabric;
use super::{BLANK, Lab, Store, assert_same, failed, pattern};

/// One end of a connection. It dereferences to its endpoint.
pub struct Side<M: Mode> {
    pub endpoint: Endpoint<M>,
    pub worker: GenericWorker<M>,
}

/// The connecting side and the accepting one.
pub type Pair<M> = (Side<M>, Side<M>);

impl<M: Mode> Deref for Side<M> {
    type Target = Endpoint<M>;

    fn deref(&self) -> &Endpoint<M> {
        &self.endpoint
    }
}

impl<M: Mode> Side<M> {
    pub fn eager(&self) -> usize {
        self.max_eager().expect("the endpoint is connected")
    }

    /// A copy of `bytes`.
    pub fn copy(&self, store: Store, bytes: &[u8]) -> Buffer {
        let Store::Library = store else { return bytes.to_vec().into() };
        let mut buffer = self.worker.alloc(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// `len` bytes of [`BLANK`].
    pub fn blank(&self, store: Store, len: usize) -> Buffer {
        let Store::Library = store else { return vec![BLANK; len].into() };
        let mut buffer = self.worker.alloc(len).unwrap();
        buffer.fill(BLANK);
        buffer
    }

    /// A window that peers may read and write.
    pub fn expose(&self, buffer: Buffer) -> Window<M> {
        self.worker.expose(buffer, Access::ReadWrite).unwrap()
    }
}

/// A connection that nobody has accepted yet.
pub struct Pending<M: Mode> {
    pub request: Request<op::Connect, M>,
    pub listener: Listener<M>,
    pub server: GenericWorker<M>,
}

impl<M: Mode> Lab<M> {
    pub fn pair(&self) -> Pair<M> {
        self.pair_with(|it| it)
    }

    /// A pair whose second worker has other settings.
    pub fn pair_with(&self, settings: impl FnOnce(Builder) -> Builder) -> Pair<M> {
        self.link(&self.worker(), &self.worker_with(settings))
    }

    /// A pair whose second worker is [manual](Self::manual).
    pub fn staged(&self) -> Pair<M> {
        self.link(&self.worker(), &self.manual())
    }

    /// Connects two workers, and waits until each has its first credit.
    pub fn link(&self, client: &GenericWorker<M>, server: &GenericWorker<M>) -> Pair<M> {
        let (a, pending) = self.dial(client, server);
        let b = self.answer(pending);
        self.sync(&a, &b);
        (a, b)
    }

    /// Starts to connect.
    pub fn dial(
        &self,
        client: &GenericWorker<M>,
        server: &GenericWorker<M>,
    ) -> (Side<M>, Pending<M>) {
        let listener = server.listen(LOOPBACK).unwrap();
        let request = client.connect(listener.local_addr());
        let side = self.side(client, request.endpoint().unwrap());
        (side, Pending { request, listener, server: server.clone() })
    }

    pub fn answer(&self, pending: Pending<M>) -> Side<M> {
        let side = self.side(&pending.server, self.ok(pending.listener.accept()));
        self.ok(pending.request);
        side
    }

    pub fn side(&self, worker: &GenericWorker<M>, endpoint: Endpoint<M>) -> Side<M> {
        self.track(worker, endpoint.id());
        Side { endpoint, worker: worker.clone() }
    }

    /// Waits until each side has handled what the other had put on the lane, and the replies to it.
    #[track_caller]
    pub fn sync(&self, a: &Endpoint<M>, b: &Endpoint<M>) {
        for endpoint in [a, b, a] {
            self.round_trip(endpoint);
        }
    }

    /// Only the peer can refuse a key, and asking it needs no credit and touches no message or
    /// stream, so this works whatever a test has left waiting.
    #[track_caller]
    pub fn round_trip(&self, endpoint: &Endpoint<M>) {
        self.fails(endpoint.get(&unknown_key(), 0, vec![0]), ErrorKind::InvalidKey);
    }

    /// Returns a wait for the frames that `from` has sent to arrive, which needs nothing of `to`.
    /// Only verbs loses frames that have gone. There, the validation of a message follows them.
    pub fn prepare_arrival<'a>(
        &'a self,
        from: &'a Side<M>,
        to: &Side<M>,
    ) -> impl FnOnce() + use<'a, M> {
        const TAG: u64 = 0x6172_7276;
        let needed = matches!(self.fabric(), Fabric::Verbs | Fabric::Striped);
        if needed {
            let send = || to.tag_send(TAG, to.blank(Store::Library, 256 << 10)).detach();
            send();
            self.ok(from.tag_recv(TAG));
            send();
            self.sync(from, to);
        }
        move || drop(needed.then(|| self.ok(from.tag_recv(TAG))))
    }

    /// Checks that a small message and an announced one go each way.
    #[track_caller]
    pub fn assert_works(&self, a: &Side<M>, b: &Side<M>) {
        const TAG: u64 = 0x776f_726b;
        for (from, to) in [(a, b), (b, a)] {
            for bytes in [pattern(1, 9), pattern(2, from.eager() + 1)] {
                let send = from.tag_send(TAG, bytes);
                assert_same(&self.ok(to.tag_recv(TAG)), bytes);
                self.ok(send);
            }
        }
    }

    /// Checks that no message of `from`'s is waiting at `to`.
    #[track_caller]
    pub fn assert_no_message(&self, from: &Side<M>, to: &Side<M>) {
        self.sync(from, to);
        let marker = from.tag_send(u64::MAX, b"marker");
        assert_eq!(self.ok(to.tag_recv(ucp::TagPattern::ANY)).tag(), u64::MAX, "a stray message");
        self.ok(marker);
    }

    /// Checks that a request does not end, although the workers are exchanging frames.
    #[track_caller]
    pub fn assert_pending<O: op::Operation>(&self, request: &Request<O, M>, open: &Endpoint<M>) {
        for _ in 0..4 {
            self.round_trip(open);
        }
        assert!(!request.is_finished());
    }

    /// Checks that all new sends, puts and gets fail at once.
    #[track_caller]
    pub fn assert_refuses(&self, endpoint: &Endpoint<M>, key: &Key, kind: ErrorKind) {
        let transfers = [
            endpoint.tag_send(1, vec![1]),
            endpoint.stream_send(vec![1]),
            endpoint.put(key, 0, vec![1]),
            endpoint.get(key, 0, vec![1]),
        ];
        for request in transfers {
            assert!(request.is_finished());
            assert_eq!(self.fails(request, kind).into_buffer().unwrap(), [1]);
        }
        self.fails(endpoint.stream_shutdown(), kind);
        self.fails(endpoint.ready(), kind);
        failed(endpoint.try_tag_send(1, b"x"), kind);
        failed(endpoint.try_stream_send(b"x"), kind);
        failed(endpoint.try_put(key, 0, b"x"), kind);
    }

    /// Checks that the stream goes on with `expected`.
    #[track_caller]
    pub fn assert_reads(&self, reader: &Endpoint<M>, expected: &[u8]) {
        let (buffer, len) = self.ok(reader.stream_recv_exact(vec![BLANK; expected.len()]));
        assert_same(&buffer[..len], expected);
    }

    /// Checks that the stream has ended, with no byte left.
    #[track_caller]
    pub fn assert_eof(&self, reader: &Endpoint<M>) {
        assert_eq!(self.ok(reader.stream_recv(vec![BLANK; 8])).1, 0, "the stream has more bytes");
    }

    /// Uses a key once, which gives direct access where the transport has it.
    #[track_caller]
    pub fn resolve(&self, initiator: &Endpoint<M>, key: &Key) {
        self.ok(initiator.get(key, 0, vec![0; key.len().min(1)]));
    }
}

/// A well-formed key, for a gibibyte that no window has.
pub fn unknown_key() -> Key {
    Key::from_bytes(&[&b"ucpk\x01\x03"[..], &[7; 16], &(1_u64 << 30).to_le_bytes()].concat())
        .unwrap()
}

pub const LOOPBACK: &str = "127.0.0.1:0";
