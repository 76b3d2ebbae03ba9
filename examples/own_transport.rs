//! A transport of one's own, over abstract Unix sockets, and two workers that use it.
//!
//! It only moves frames, and the library does tagged messages and RMA on top. The sockets are of
//! the type `SOCK_SEQPACKET`, which takes a packet whole or not at all, as a lane must a frame.
//!
//! Run it with `cargo run --example own_transport`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use ucp::transport::{
    Driver, Epoll, Header, Incoming, Lane, Opening, Sent, Span, SpanMut, Token, Traits, Transport,
    Turn, Wake, malformed,
};
use ucp::{Access, Builder, ErrorKind, Key};

const NAME: &str = "unix";
/// A packet must fit in the socket's send buffer, which is about 200 KiB by default.
const MAX_PAYLOAD: usize = 32 << 10;
const WORD: usize = size_of::<u64>();
/// A packet is a frame: the lead word, the header's words and the payload.
const MAX_PACKET: usize = WORD * (1 + Header::MAX_WORDS) + MAX_PAYLOAD;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// One worker's instance of the transport. All its lanes share the `Epoll`.
struct Unix(Arc<Epoll>);

impl Driver for Unix {
    fn name(&self) -> &'static str {
        NAME
    }

    // An idle worker sleeps until this is readable.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    // The kernel is the only source of news, so every turn asks it, thorough or not.
    fn poll(&mut self, _: Turn, wakes: &mut Vec<Wake>) {
        self.0.poll(wakes);
    }
}

impl Transport for Unix {
    fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        let name = format!("{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let socket = new_socket()?;
        net::bind(&socket, &address(name.as_bytes())?)?;
        net::listen(&socket, 1)?;
        let opening = HalfOpen { socket, listens: true, epoll: self.0.clone() };
        Ok((Box::new(opening), name.into_bytes()))
    }

    // A peer on another host fails here, and the library tries its next transport.
    fn answer(&mut self, offer: &[u8], _: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        let socket = new_socket()?;
        net::connect(&socket, &address(offer)?)?;
        let opening = HalfOpen { socket, listens: false, epoll: self.0.clone() };
        Ok((Box::new(opening), Vec::new()))
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// The prefix keeps a peer's offer from naming some other program's socket.
fn address(name: &[u8]) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(&[b"ucp-own-transport-", name].concat())
}

struct HalfOpen {
    socket: OwnedFd,
    listens: bool,
    epoll: Arc<Epoll>,
}

impl Opening for HalfOpen {
    fn finish(self: Box<Self>, _: &[u8]) -> io::Result<(Box<dyn Lane>, Vec<u8>)> {
        // The peer connected before it answered, so there is nothing to wait for. A stranger that
        // came first gets nowhere, since the library checks a secret in the lane's first frame.
        let socket =
            if self.listens { net::accept_with(&self.socket, FLAGS)? } else { self.socket };
        let lane = UnixLane {
            socket,
            epoll: self.epoll,
            outgoing: Vec::with_capacity(MAX_PACKET),
            packet: vec![0; MAX_PACKET],
            front: None,
            send_error: None,
        };
        Ok((Box::new(lane), Vec::new()))
    }
}

struct UnixLane {
    socket: OwnedFd,
    epoll: Arc<Epoll>,
    /// A span cannot be borrowed as a slice, so safe code copies each frame on its way.
    outgoing: Vec<u8>,
    /// The last packet that was received.
    packet: Vec<u8>,
    /// Its frame, until that has been read or skipped.
    front: Option<Incoming>,
    /// `send` cannot fail, so its error waits here for `peek`.
    send_error: Option<Errno>,
}

impl UnixLane {
    fn receive(&mut self) -> io::Result<Option<Incoming>> {
        loop {
            // With `TRUNC`, the second length is the real one even if the packet did not fit.
            return match net::recv(&self.socket, &mut self.packet[..], RecvFlags::TRUNC) {
                Ok((_, 0)) => {
                    let end = io::Error::new(io::ErrorKind::UnexpectedEof, "the peer has gone");
                    Err(self.send_error.map_or(end, Into::into))
                }
                Ok((_, len)) => match self.packet.get(..len).and_then(parse) {
                    Some(frame) => Ok(Some(frame)),
                    None => Err(malformed("a packet that is not one frame")),
                },
                Err(Errno::AGAIN) => Ok(None),
                // A reset is reported once, ahead of the packets that had arrived before it.
                Err(Errno::INTR | Errno::CONNRESET) => continue,
                Err(error) => Err(error.into()),
            };
        }
    }
}

fn parse(packet: &[u8]) -> Option<Incoming> {
    let mut words = packet.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let mut frame = Incoming::default();
    frame.start(words.next()?);
    for word in frame.header.words.get_mut(..frame.header.count.into())? {
        *word = words.next()?;
    }
    (frame.len <= MAX_PAYLOAD && payload_start(&frame) + frame.len == packet.len()).then_some(frame)
}

fn payload_start(frame: &Incoming) -> usize {
    WORD * (1 + frame.header.words().len())
}

impl Lane for UnixLane {
    fn traits(&self) -> Traits {
        Traits {
            eager: MAX_PAYLOAD,
            chunk: MAX_PAYLOAD,
            // The driver reports every arrival, so the worker need not keep looking.
            polled: false,
            // A packet that has been sent is in the peer's socket, and outlives this process.
            durable: true,
            direct: None,
        }
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        // It is edge-triggered, so a socket that stays writable does not keep the worker awake.
        self.epoll.watch(self.socket.as_fd(), token, Epoll::READABLE | Epoll::WRITABLE)
    }

    // Hints could save system calls, but this lane simply tries the socket each time.
    fn notify(&mut self, _: u8) {}

    fn send(&mut self, header: &Header, payload: Span<'_>, _: bool) -> Sent {
        self.outgoing.clear();
        self.outgoing.extend(header.lead(payload.len()).to_le_bytes());
        self.outgoing.extend(header.words().iter().flat_map(|word| word.to_le_bytes()));
        payload.append_to(&mut self.outgoing);
        match rustix::io::retry_on_intr(|| {
            net::send(&self.socket, &self.outgoing, SendFlags::NOSIGNAL)
        }) {
            Ok(_) => Sent::Gone,
            Err(Errno::AGAIN) => Sent::Full,
            Err(error) => {
                // The shutdown wakes both workers, and ends `peek` after what has arrived.
                self.send_error.get_or_insert(error);
                let _ = net::shutdown(&self.socket, Shutdown::Both);
                Sent::Full
            }
        }
    }

    // No frame is ever held.
    fn flush(&mut self) -> bool {
        true
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        if self.front.is_none() {
            self.front = self.receive()?;
        }
        let Some(front) = self.front else { return Ok(false) };
        *frame = front;
        Ok(true)
    }

    fn read(&mut self, mut into: SpanMut<'_>) -> usize {
        let Some(front) = &mut self.front else { return 0 };
        let rest = &self.packet[payload_start(front) + front.done..][..front.left()];
        let len = into.fill(Span::new(rest));
        front.done += len;
        if front.left() == 0 {
            self.front = None;
        }
        len
    }

    fn skip(&mut self) {
        self.front = None;
    }
}

impl Drop for UnixLane {
    fn drop(&mut self) {
        // Closing the socket is not enough while a forked child has a copy of it.
        self.epoll.forget(self.socket.as_fd());
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Naming it rules out the built-in transports, whatever `UCP_TRANSPORTS` says.
    let builder = || {
        Epoll::new()
            .map(|epoll| Builder::new().add_transport(Unix(Arc::new(epoll))).transports([NAME]))
    };
    let (server, client) = (builder()?.build()?, builder()?.build()?);
    let listener = server.listen("127.0.0.1:0")?;
    let connecting = client.connect(listener.local_addr());
    let to_client = listener.accept().wait()?;
    let to_server = connecting.wait()?;
    assert_eq!(to_server.transport(), Some(NAME));

    to_server.tag_send(1, "hello").wait()?;
    assert_eq!(&to_client.tag_recv(1).wait()?[..], b"hello");

    // This is far more than a socket holds. Its send cannot end before its receive is posted.
    let long: Vec<u8> = (0..8 << 20).map(|index| (index % 251) as u8).collect();
    let receiving = to_client.tag_recv(2);
    let long = to_server.tag_send(2, long).wait()?;
    assert!(receiving.wait()?[..] == long);

    let window = server.expose(long.clone(), Access::Read)?;
    to_client.tag_send(3, window.key().to_bytes()).wait()?;
    let key = Key::from_bytes(&to_server.tag_recv(3).wait()?)?;
    assert!(to_server.get(&key, 1000, vec![0; 1 << 20]).wait()? == long[1000..][..1 << 20]);

    to_client.force_close();
    assert_eq!(to_server.closed().wait().kind(), ErrorKind::PeerLost);
    println!("two messages and a get went over {NAME}");
    Ok(())
}
