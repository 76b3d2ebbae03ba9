//! The lane's races, in every interleaving. `tools/test-races` runs them.
#![cfg(loom)]

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use loom::thread::{self, JoinHandle};
use ucp_shm::Shm;
use ucp_transport::sync::model::{self, Copies};
use ucp_transport::{
    Driver, Grant, Header, Incoming, Lane, Memory, Pool, Sent, Span, SpanMut, Token, Transport,
    Turn, is_readable,
};

/// P5.1. One payload fits its slot, and the other does not.
#[test]
fn a_frame_is_whole_once_it_is_seen() {
    explore([0, 1, 2], |[mut writer, mut reader]| {
        let _model = model::begin(Copies::Ordered);
        let writing = spawn(move || (writer.send(1, 2) && writer.send(2, 7), writer));
        let seen = [(1, 2), (2, 7)].into_iter().take_while(|it| reader.receive(it.0, it.1)).count();
        assert!(writing.join().unwrap().0);
        seen
    });
}

/// P9.2.
#[test]
fn a_reader_that_parks_sees_the_frame_or_is_woken() {
    explore([false, true], |[mut writer, mut reader]| {
        let _model = model::begin(Copies::Ordered);
        let writing = spawn(move || (writer.send(1, 1), writer));
        reader.park();
        let seen = reader.receive(1, 1);
        let (sent, _writer) = writing.join().unwrap();
        assert!(sent && (seen || reader.is_woken()), "the wake-up was lost");
        seen
    });
}

/// P5.1, P9.2. The reader frees the slot that the writer then fills.
#[test]
fn a_writer_that_parks_finds_room_or_is_woken() {
    explore([false, true], |[mut writer, mut reader]| {
        let full = (0..).find(|number| !writer.send(*number, 1)).unwrap();
        let _model = model::begin(Copies::Ordered);
        let reading = spawn(move || {
            let read = reader.receive(0, 1);
            // It tells of free slots an eighth of the ring at a time.
            model::aside(|| assert!((1..full / 8 - 1).all(|number| reader.receive(number, 1))));
            (read && reader.receive(full / 8 - 1, 1), reader)
        });
        writer.park();
        let sent = writer.send(full, 1);
        let (read, _reader) = reading.join().unwrap();
        assert!(read && (sent || writer.is_woken()), "the wake-up was lost");
        sent
    });
}

/// P2.3, A1.
#[test]
fn a_pull_and_an_abort_agree_on_who_won() {
    explore([false, true], |[mut sender, mut receiver]| {
        let block = Block::new();
        let mut grant = sender.lane.lend(block.span(), block.arena().as_ref()).unwrap();
        let ticket = receiver.meet(&*grant);
        let _model = model::begin(Copies::Racy);
        let pulling = spawn(move || {
            let bytes = receiver.get(&ticket).filter(|_| receiver.lane.claim(&ticket, 16));
            (bytes, receiver)
        });
        let claimed = grant.revoke();
        block.fill(REUSED);
        let (bytes, _receiver) = pulling.join().unwrap();
        assert_eq!(bytes, (claimed == 16).then_some(FIRST));
        bytes.is_some()
    });
}

/// P6.2.
#[test]
fn a_get_that_succeeds_has_nothing_from_after_the_revoke() {
    explore([false, true], |[mut owner, mut reader]| {
        let block = Block::new();
        let mut grant = block.expose(&mut owner, false);
        let ticket = reader.meet(&*grant);
        let _model = model::begin(Copies::Racy);
        let getting = spawn(move || (reader.get(&ticket), reader));
        grant.revoke();
        assert!(grant.is_quiet());
        block.fill(REUSED);
        let (bytes, _reader) = getting.join().unwrap();
        assert!(bytes.is_none_or(|bytes| bytes == FIRST), "{bytes:?}");
        bytes.is_some()
    });
}

/// P6.1. The outcome is whether the put succeeded, and whether the grant was quiet.
#[test]
fn nothing_lands_once_a_revoked_grant_is_quiet() {
    let outcomes = [(false, false), (false, true), (true, false), (true, true)];
    explore(outcomes, |[mut owner, mut writer]| {
        let block = Block::new();
        let mut grant = block.expose(&mut owner, true);
        let ticket = writer.meet(&*grant);
        let _model = model::begin(Copies::Racy);
        let putting = spawn(move || {
            let bytes = Words([7; 16]);
            (writer.lane.put(&ticket, 0, Span::new(&bytes.0), 16).is_ok(), writer)
        });
        grant.revoke();
        let kept = grant.is_quiet().then(|| block.read());
        let (landed, _writer) = putting.join().unwrap();
        assert!(kept.is_none_or(|kept| kept == if landed { [7; 16] } else { FIRST }), "{kept:?}");
        (landed, kept.is_some())
    });
}

/// Runs a race in every order, with `membarrier` and without. Each must come to all the `outcomes`.
fn explore<T: Ord + Debug + Send + 'static>(
    outcomes: impl Into<BTreeSet<T>>,
    race: fn([Side; 2]) -> T,
) {
    // The model lists the mappings of the process.
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, outcomes) = (ALONE.lock(), outcomes.into());
    for has_barriers in [true, false] {
        model::HAS_BARRIERS.set(has_barriers);
        let seen = Arc::new(Mutex::new(BTreeSet::new()));
        let record = seen.clone();
        loom::model(move || {
            let outcome = spawn(move || race(connect())).join().unwrap();
            record.lock().unwrap().insert(outcome);
        });
        assert_eq!(*seen.lock().unwrap(), outcomes);
    }
}

/// loom's own stacks are too small to print a panic.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 14).spawn(work).unwrap()
}

struct Side {
    lane: Box<dyn Lane>,
    shm: Shm,
}

fn connect() -> [Side; 2] {
    let [mut one, mut other] = [(); 2].map(|()| Shm::new().unwrap());
    let (offered, offer) = one.offer().unwrap();
    let (answered, answer) = other.answer(&offer, 0).unwrap();
    let (first, confirmation) = offered.finish(&answer).unwrap();
    let (second, _) = answered.finish(&confirmation).unwrap();
    [(first, one), (second, other)].map(|(mut lane, shm)| {
        lane.watch(Token(1)).unwrap();
        Side { lane, shm }
    })
}

impl Side {
    /// A frame whose one word and `len` words of payload all tell its number.
    fn send(&mut self, number: u64, len: usize) -> bool {
        let header = Header { kind: 1, count: 1, words: [number; 7] };
        let payload = Words([number as u8; 56]);
        self.lane.send(&header, Span::new(&payload.0[..8 * len]), false) == Sent::Gone
    }

    /// Returns whether there was a frame, which must be that one.
    fn receive(&mut self, number: u64, len: usize) -> bool {
        let (mut frame, mut payload) = (Incoming::default(), Words([0xff; 56]));
        let is_there = self.lane.peek(&mut frame).unwrap();
        if is_there {
            assert_eq!((frame.header.words(), frame.len), (&[number][..], 8 * len));
            self.lane.read(SpanMut::new(&mut payload.0));
            assert_eq!(payload.0[..8 * len], [number as u8; 56][..8 * len]);
        }
        is_there
    }

    fn park(&mut self) {
        self.lane.park();
        self.shm.settle();
    }

    /// Both for a worker that sleeps and for one that spins.
    fn is_woken(&mut self) -> bool {
        let (mut wakes, is_readable) = (Vec::new(), self.shm.descriptor().is_some_and(is_readable));
        self.shm.poll(Turn { thorough: false, home: true }, &mut wakes);
        is_readable && !wakes.is_empty()
    }

    /// Maps the grant's arena, which the model must know of.
    fn meet(&mut self, grant: &dyn Grant) -> ucp_transport::Ticket {
        assert_eq!(self.get(&grant.ticket()), Some(FIRST));
        grant.ticket()
    }

    fn get(&mut self, ticket: &ucp_transport::Ticket) -> Option<[u8; 16]> {
        let mut bytes = Words([0; 16]);
        self.lane.get(ticket, 0, SpanMut::new(&mut bytes.0), 16).ok().map(|()| bytes.0)
    }
}

/// Two words of library memory.
struct Block(Memory, Pool);

impl Block {
    fn new() -> Self {
        let pool = Pool::default();
        let block = Self(pool.alloc(16, true).unwrap(), pool);
        block.fill(FIRST);
        block
    }

    fn arena(&self) -> Option<Arc<ucp_transport::Arena>> {
        self.1.arena_of(self.span())
    }

    fn expose(&self, owner: &mut Side, write: bool) -> Box<dyn Grant> {
        // SAFETY: no reference covers the bytes, and each test joins its peer before it frees them.
        unsafe { owner.lane.expose(self.span(), self.arena().as_ref(), write) }.unwrap()
    }

    fn span(&self) -> Span<'_> {
        // SAFETY: the memory has these bytes, which are reached only through spans.
        unsafe { Span::from_raw(self.0.as_ptr().as_ptr(), 16) }
    }

    fn fill(&self, bytes: [u8; 16]) {
        // SAFETY: as in `span`.
        unsafe { SpanMut::from_raw(self.0.as_ptr().as_ptr(), 16) }.fill(Span::new(&Words(bytes).0));
    }

    fn read(&self) -> [u8; 16] {
        let mut bytes = Words([0; 16]);
        SpanMut::new(&mut bytes.0).fill(self.span());
        bytes.0
    }
}

#[repr(align(8))]
struct Words<const LEN: usize>([u8; LEN]);

const FIRST: [u8; 16] = [1; 16];
const REUSED: [u8; 16] = [0xee; 16];
