//! The two parsers that cut bytes into frames: TCP's, and that of verbs and libfabric.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use ucp::TcpDriver;
use ucp::transport::staging::{Block, Inbox, Segment, Slots};
use ucp::transport::{Driver, Header, Incoming, Network, Socket, Span, SpanMut, Token, Turn};
use ucp_tcp::Tcp;

use crate::script::Script;

/// However the bytes arrive and are read, a parser must show the frames that a plain reading finds.
pub fn frames(input: &[u8]) {
    let mut script = Script(input);
    if script.byte().is_multiple_of(2) {
        compare(&mut Sockets::new(), script);
    } else {
        let slots = Slots::new((), SLOT);
        compare(&mut Segments { inbox: Inbox::default(), slots, ends: Vec::new() }, script);
    }
}

trait Parser {
    /// Returns how many bytes it took.
    fn feed(&mut self, bytes: &[u8]) -> usize;
    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool>;
    /// With no room, it skips.
    fn read(&mut self, into: Option<SpanMut<'_>>) -> usize;
    /// The longest payload that is shown whole, and the longest of all.
    fn limits(&self) -> (usize, usize);
    /// Whether a header cannot lie in this range of the stream.
    fn cuts(&self, _header: std::ops::Range<usize>) -> bool {
        false
    }
}

fn compare(parser: &mut impl Parser, mut script: Script<'_>) {
    let (mut stream, mut fed, mut start, mut done) = (Vec::new(), 0, 0, 0);
    let (whole, longest) = parser.limits();
    while let Some(step) = script.step() {
        match step % 8 {
            0 => stream.extend(script.bytes()),
            1 if stream.len() < 2 << 20 => {
                let header = Header { kind: step, count: script.byte() % 8, words: [7; 7] };
                let len = usize::from(script.short()) >> (step >> 4) << (step >> 3 & 1);
                let words = [&[header.lead(len)], header.words()].concat();
                stream.extend(words.iter().flat_map(|word| word.to_le_bytes()));
                stream.extend((0..len).map(|at| (at % 251) as u8));
            }
            2 => fed += parser.feed(&stream[fed..stream.len().min(fed + 1 + usize::from(step))]),
            3 => fed += parser.feed(&stream[fed..]),
            _ => {
                let (mut frame, rest) =
                    (Incoming::default(), stream.get(start..fed).unwrap_or(&[]));
                let words: Vec<_> =
                    rest.as_chunks().0.iter().take(8).map(|it| u64::from_le_bytes(*it)).collect();
                let lead = words.first().copied().unwrap_or(0);
                let (count, len) = ((lead >> 8 & 7) as usize, (lead >> 32) as usize);
                let payload = start + 8 * (1 + count);
                let is_bad = lead & Header::SPARE_BITS != 0 || len > longest;
                let is_bad = is_bad || parser.cuts(start..payload);
                // The kernel may take a moment to pass on what it has been given.
                let is_due = fed >= payload + len;
                let looks = std::iter::repeat_with(|| parser.peek(&mut frame));
                let mut looks = looks.take(if is_due { 10_000_000 } else { 1 });
                match looks.find(|it| !matches!(it, Ok(false))).unwrap_or(Ok(false)) {
                    Err(_) => return assert!(is_bad, "a good frame was refused"),
                    Ok(false) => assert!(!is_due, "a whole frame was not shown"),
                    Ok(true) => {
                        assert!(!is_bad && (len > whole || payload + len <= fed));
                        assert_eq!((frame.header.lead(frame.len), frame.done), (lead, done));
                        assert_eq!(frame.header.words(), &words[1..=count]);
                        let mut room = vec![0; frame.left().min(1 << (step >> 3))];
                        let skips = step % 8 == 4;
                        let moved = parser.read((!skips).then(|| SpanMut::new(&mut room)));
                        assert!(skips || len > whole || moved == room.len());
                        assert!(skips || room[..moved] == stream[payload + done..][..moved]);
                        done += moved;
                        if skips || done == len {
                            (start, done) = (payload + len, 0);
                        }
                    }
                }
            }
        }
    }
}

struct Sockets {
    // It goes first, and with a reset, so that no port lingers.
    writer: TcpStream,
    socket: Box<dyn Socket>,
    tcp: Tcp,
}

impl Sockets {
    fn new() -> Self {
        let mut tcp = Tcp::new(TcpDriver::Epoll, Duration::from_secs(20)).unwrap();
        let mut acceptor = tcp.listen(([127, 0, 0, 1], 0).into(), Token(0)).unwrap();
        let writer = crate::handshake::brusque(TcpStream::connect(acceptor.address()).unwrap());
        let mut socket =
            std::iter::repeat_with(|| acceptor.accept().unwrap()).flatten().next().unwrap();
        socket.watch(Token(1)).unwrap();
        Self { writer, socket, tcp }
    }
}

impl Parser for Sockets {
    fn feed(&mut self, bytes: &[u8]) -> usize {
        self.writer.write(bytes).unwrap_or(0)
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        let mut wakes = Vec::new();
        self.tcp.poll(Turn { thorough: true, home: true }, &mut wakes);
        wakes.iter().for_each(|wake| self.socket.notify(wake.hint));
        self.socket.peek(frame)
    }

    fn read(&mut self, into: Option<SpanMut<'_>>) -> usize {
        let Some(into) = into else {
            self.socket.skip();
            return 0;
        };
        self.socket.read(into)
    }

    fn limits(&self) -> (usize, usize) {
        (self.socket.traits().eager, self.socket.traits().chunk)
    }
}

struct Segments {
    inbox: Inbox,
    slots: Slots<Plain>,
    /// Where in the stream each segment has ended.
    ends: Vec<usize>,
}

impl Parser for Segments {
    fn feed(&mut self, bytes: &[u8]) -> usize {
        for piece in bytes.chunks(SLOT) {
            let slot = self.slots.take_or_grow().unwrap();
            self.slots.span_mut(&slot).fill(Span::new(piece));
            self.inbox.push(Segment::Received(slot, piece.len()));
            self.ends.push(self.ends.last().unwrap_or(&0) + piece.len());
        }
        if bytes.len().is_multiple_of(3) {
            self.inbox.spill(&mut self.slots);
        }
        bytes.len()
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        self.inbox.peek(frame, 4 * SLOT, &self.slots)
    }

    fn read(&mut self, into: Option<SpanMut<'_>>) -> usize {
        self.inbox.read(into, &mut self.slots).0
    }

    fn limits(&self) -> (usize, usize) {
        (4 * SLOT, 4 * SLOT)
    }

    fn cuts(&self, header: std::ops::Range<usize>) -> bool {
        self.ends.iter().any(|end| header.start < *end && *end < header.end)
    }
}

struct Plain(Vec<u8>);

impl Block for Plain {
    type Device = ();

    fn for_slots((): &(), len: usize) -> io::Result<Self> {
        Ok(Self(vec![0; len]))
    }

    fn span(&self) -> Span<'_> {
        Span::new(&self.0)
    }

    fn span_mut(&mut self) -> SpanMut<'_> {
        SpanMut::new(&mut self.0)
    }
}

const SLOT: usize = 2 << 10;
