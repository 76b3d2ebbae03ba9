//! A lane of any transport, as the protocol holds it.

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut};

use ucp_shm::ShmLane;
use ucp_transport::{Denied, Header, Incoming, Lane, Sent, Span, SpanMut, Ticket, Update};

/// On shared memory, a call through a pointer with its arguments in memory is a third of what a short
/// message costs. So the calls that such a message makes are direct there, and are inlined.
#[expect(clippy::large_enum_variant, reason = "a box would be one more pointer to follow")]
pub(crate) enum AnyLane {
    Shm(ShmLane),
    Other(Box<dyn Lane>),
}

macro_rules! direct {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline(always)]
        pub fn $name(&mut self, $($argument: $type),*) -> $output {
            match self {
                Self::Shm(lane) => lane.$name($($argument),*),
                Self::Other(lane) => lane.$name($($argument),*),
            }
        }
    )*};
}

impl AnyLane {
    direct! {
        fn peek(frame: &mut Incoming) -> io::Result<bool>;
        fn read(into: SpanMut<'_>) -> usize;
        fn get(from: &Ticket, offset: u64, into: SpanMut<'_>, whole: usize) -> Result<(), Denied>;
        fn put(to: &Ticket, offset: u64, from: Span<'_>, whole: usize) -> Result<(), Denied>;
        fn update(at: &Ticket, offset: u64, update: &Update) -> Result<Option<u64>, Denied>;
    }

    /// Each arm makes its own header, so that the direct one's stays in registers.
    #[inline(always)]
    pub fn send(&mut self, header: impl FnOnce() -> Header, payload: Span<'_>, more: bool) -> Sent {
        match self {
            Self::Shm(lane) => lane.send(&header(), payload, more),
            Self::Other(lane) => lane.send(&header(), payload, more),
        }
    }

    #[inline(always)]
    pub fn send_list(&mut self, header: Header, payload: &[Span<'_>], more: bool) -> Sent {
        match self {
            Self::Shm(lane) => lane.send_list(&header, payload, more),
            Self::Other(lane) => lane.send_list(&{ header }, payload, more),
        }
    }

    /// The front frame, with no more than the three words that a short message has. If `patient`, it
    /// waits a moment for one that would come unannounced.
    #[inline(always)]
    pub fn front(&mut self, patient: bool) -> io::Result<Option<Incoming>> {
        #[inline(always)]
        fn front(lane: &mut (impl Lane + ?Sized)) -> io::Result<Option<Incoming>> {
            let mut frame = Incoming::default();
            if !lane.peek(&mut frame)? {
                return Ok(None);
            }
            let Incoming { header: Header { kind, count, words: [a, b, c, ..] }, len, done } =
                frame;
            Ok(Some(Incoming {
                header: Header { kind, count, words: [a, b, c, 0, 0, 0, 0] },
                len,
                done,
            }))
        }
        match self {
            Self::Shm(lane) => {
                if patient {
                    lane.linger();
                }
                front(lane)
            }
            Self::Other(lane) => front(&mut **lane),
        }
    }
}

impl From<Box<dyn Lane>> for AnyLane {
    fn from(lane: Box<dyn Lane>) -> Self {
        if !(&*lane as &dyn Any).is::<ShmLane>() {
            return Self::Other(lane);
        }
        Self::Shm(*(lane as Box<dyn Any>).downcast().expect("it is one"))
    }
}

impl Deref for AnyLane {
    type Target = dyn Lane;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(lane) => lane,
            Self::Other(lane) => &**lane,
        }
    }
}

impl DerefMut for AnyLane {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(lane) => lane,
            Self::Other(lane) => &mut **lane,
        }
    }
}
