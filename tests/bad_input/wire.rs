//! Section 5 of `SPEC.md`, spoken over a plain socket.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use ucp::Key;

pub const MAGIC: u64 = u64::from_le_bytes(*b"ucp-rs\r\n");
pub const VERSION: u64 = 1;

/// A kind of frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub number: u8,
    pub words: usize,
    /// On TCP, which has no rails and so no lists of keys.
    pub has_payload: bool,
}

macro_rules! kinds {
    ($($name:ident $number:literal $words:literal $has_payload:literal,)*) => {
        $(pub const $name: Kind = Kind { number: $number, words: $words, has_payload: $has_payload };)*
        pub const KINDS: &[Kind] = &[$($name),*];
    };
}

kinds! {
    HELLO 1 4 true, WELCOME 2 6 true, OFFER 3 0 true, ANSWER 4 0 true, DECLINE 5 0 true,
    CONFIRM 6 0 false, JOIN 7 2 false, ACCEPT 8 0 false, REJECT 9 1 true,
    CHALLENGE 10 0 true, PROOF 11 0 true,
    CREDIT 16 3 false, FLUSH 17 0 false, FLUSHED 18 4 false, CLOSE 19 0 false,
    EAGER 32 1 true, ANNOUNCE 33 7 false, WITHDRAW 34 1 false, FETCH 35 4 false, STOP 36 1 false,
    DATA 37 3 true, DONE 38 2 false, HASTEN 39 1 false, LENT 40 6 false,
    SYNC 41 2 true, RECALL 42 1 false, ACTIVE 43 3 true, HEAD 44 3 true,
    STREAM 48 0 true, STREAM_LENT 49 5 false, STREAM_TAKEN 50 2 false, STREAM_END 51 1 false,
    PUT 64 5 true, GET 65 5 false, GET_DATA 66 2 true, GET_CANCEL 67 1 false, RESOLVE 68 3 false,
    RESOLVED 69 7 false, REFUSED 70 2 false, GET_LIST 71 3 true, CHECK 72 4 false,
    UPDATE 73 7 false, FETCH_UPDATE 74 7 false, FETCHED 75 2 false, GATE 76 5 false,
    EXTENTS 77 1 true,
    RAIL_OPEN 80 4 false, RAIL_OPENED 81 5 false, RAIL_SHUT 82 1 false,
}

impl Kind {
    pub fn is_handshake(&self) -> bool {
        self.number < CREDIT.number
    }

    pub fn with(self, words: &[u64]) -> Vec<u8> {
        self.carrying(words, &[])
    }

    pub fn carrying(self, words: &[u64], payload: &[u8]) -> Vec<u8> {
        [&self.claiming(words, payload.len() as u32), payload].concat()
    }

    /// A header that promises `len` bytes of payload.
    pub fn claiming(self, words: &[u64], len: u32) -> Vec<u8> {
        let lead = u64::from(self.number) | (words.len() as u64) << 8 | u64::from(len) << 32;
        bytes_of(&[&[lead], words].concat())
    }

    /// Valid as far as its shape goes.
    pub fn zeroed(self) -> Vec<u8> {
        self.with(&[0; 7][..self.words])
    }
}

pub fn hello() -> Vec<u8> {
    HELLO.carrying(&[MAGIC, VERSION, 7, 7], b"tcp\0")
}

pub fn welcome() -> Vec<u8> {
    WELCOME.carrying(&[MAGIC, VERSION, 7, 7, 8, 8], b"shm,tcp\0")
}

pub fn announce(seq: u64, tag: u64, len: u64) -> Vec<u8> {
    ANNOUNCE.with(&[seq, tag, len, 0, 0, 0, 0])
}

/// An active message with no header and `len` bytes, whose head says that its parts have `lens`.
pub fn active(id: u64, lens: &[u64], len: usize) -> Vec<u8> {
    ACTIVE.carrying(&[id, 0, lens.len() as u64], &[bytes_of(lens), vec![7; len]].concat())
}

pub fn announce_active(seq: u64, id: u64, len: u64) -> Vec<u8> {
    ANNOUNCE.with(&[seq, id, len, 0, 0, 0, 2])
}

/// The whole head of an active message with no header, and parts of these lengths.
pub fn head(lens: &[u64]) -> Vec<u8> {
    HEAD.carrying(&[0, 0, lens.len() as u64], &bytes_of(lens))
}

pub fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The two words of a key's name.
pub fn name(key: &Key) -> [u64; 2] {
    [6, 14].map(|at| u64::from_le_bytes(*key.to_bytes()[at..].first_chunk().unwrap()))
}

#[derive(Debug)]
pub struct Frame {
    pub number: u8,
    pub words: Vec<u64>,
    pub payload: Vec<u8>,
}

pub struct Wire(pub TcpStream);

impl Wire {
    pub fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    pub fn accept(listener: &TcpListener) -> Self {
        Self::new(listener.accept().unwrap().0)
    }

    /// A first socket that has been offered TCP, and its secret.
    pub fn greet(address: SocketAddr) -> (Self, Vec<u64>) {
        let mut first = Self::connect(address);
        first.send(&hello());
        let secret = first.expect(WELCOME).words.split_off(4);
        assert_eq!(first.expect(OFFER).payload, b"tcp\0");
        (first, secret)
    }

    /// Returns whether it all went. The other side may hang up at the first bad byte.
    pub fn send(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).is_ok()
    }

    pub fn hang_up(&self) {
        // It fails if the other side already has.
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }

    /// The next frame of a kind, or None if the other side hangs up first.
    pub fn next_of(&mut self, kind: Kind) -> Option<Frame> {
        self.find_map(|frame| (frame.number == kind.number).then_some(frame))
    }

    #[track_caller]
    pub fn expect(&mut self, kind: Kind) -> Frame {
        self.next_of(kind).unwrap_or_else(|| panic!("the socket closed before a {kind:?}"))
    }

    /// Waits until the other side hangs up, which it must do without accepting.
    #[track_caller]
    pub fn expect_end(&mut self) {
        assert!(self.next_of(ACCEPT).is_none());
    }

    fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    fn word(&mut self) -> Option<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).ok().map(|()| u64::from_le_bytes(bytes))
    }
}

impl Iterator for Wire {
    type Item = Frame;

    fn next(&mut self) -> Option<Frame> {
        let lead = self.word()?;
        let words = (0..lead >> 8 & 7).map(|_| self.word()).collect::<Option<_>>()?;
        let mut payload = vec![0; (lead >> 32) as usize];
        self.0.read_exact(&mut payload).ok()?;
        Some(Frame { number: lead as u8, words, payload })
    }
}
