//! One-sided access to a peer's memory that completes later, as a network adapter's does.

use std::io;
use std::sync::Arc;

use crate::{Device, Reach, Span, SpanMut, Token};

/// The most rails that one lane has.
pub const MAX_RAILS: usize = 4;

/// A path through one device to a peer's registered memory. Both ends list their rails in the same
/// order. Striping, retrying and aborting are the protocol's work.
///
/// Each direction is opened when it is first needed, and again after it has broken: one end calls
/// [`open`](Self::open), the other [`serve`](Self::serve), and the first [`connect`](Self::connect).
///
/// # Safety
/// A rail may touch a piece's bytes only until it has reported the piece or been dropped, those of a
/// put that is not registered only while it is being posted, and write only those of a get.
/// Its [device](Self::device) must be the one through which it works.
pub unsafe trait Rail: Send {
    /// The rail's fixed properties.
    fn traits(&self) -> RailTraits;

    /// The local port, as settings name it.
    fn name(&self) -> &str;

    /// With which memory must be registered.
    fn device(&self) -> &Arc<dyn Device>;

    /// Has the transport's driver report `token` whenever there is something to [poll](Self::poll),
    /// or room after a refused piece.
    fn watch(&mut self, token: Token);

    /// Starts to open the direction in which this end posts.
    fn open(&mut self) -> io::Result<Card>;

    /// Starts to serve the peer's `open`, in place of any earlier one. A report has the answer.
    fn serve(&mut self, card: Card) -> io::Result<()>;

    /// Once this returns, nothing that the peer has posted so far lands.
    fn stop_serving(&mut self);

    /// Takes the peer's answer and starts a round trip, or with no answer, gives up.
    fn connect(&mut self, card: Option<Card>) -> io::Result<()>;

    /// Returns whether there was room for the piece, which needs a [`flush`](Self::flush).
    ///
    /// # Safety
    /// The bytes must stay valid, and a get's free of references, for as long as the rail may touch
    /// them. `local` must describe those very bytes.
    unsafe fn post(&mut self, piece: Piece<'_>) -> bool;

    /// Returns whether there was room for a read that ends only when the puts before it are in the
    /// peer's memory. It needs a `flush`.
    fn read_back(&mut self) -> bool;

    /// Starts the pieces that have been posted.
    fn flush(&mut self);

    /// Breaks this end's direction, so that every piece is reported soon whatever the network does.
    fn stop(&mut self);

    /// The next thing that has happened.
    fn poll(&mut self) -> Option<Report>;
}

/// What the protocol must know about a rail.
#[derive(Clone, Copy, Debug)]
pub struct RailTraits {
    /// The longest piece of registered memory.
    pub chunk: usize,
    /// The longest piece of other memory, which the rail copies.
    pub staged: usize,
    /// The bytes in flight that keep the path busy.
    pub window: usize,
    /// Whether the peer's device enforces a registration's rights and its end, and never takes a stale
    /// key for another. If not, the rail is given only long gets, each is checked by a
    /// [guard](crate::Lane::guard), and one that it refuses is done again in frames.
    pub enforces: bool,
}

/// What one end of a rail tells the other, to open a direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Card(pub [u64; 3]);

/// A part of a transfer.
#[derive(Debug)]
pub struct Piece<'a> {
    /// Comes back in the [`Report`].
    pub id: usize,
    /// This end's bytes, which are not empty.
    pub bytes: Load<'a>,
    /// How the device reaches them, if they are registered.
    pub local: Option<Reach>,
    /// The other end's bytes.
    pub remote: Reach,
}

/// The local side of a [`Piece`].
#[derive(Debug)]
pub enum Load<'a> {
    /// To be written to the peer.
    Put(Span<'a>),
    /// To be filled from the peer.
    Get(SpanMut<'a>),
}

impl Load<'_> {
    /// The bytes, whichever way they go.
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Put(bytes) => *bytes,
            Self::Get(bytes) => bytes.as_span(),
        }
    }

    /// As [`Span::part`].
    pub fn part(self, offset: usize, max: usize) -> Self {
        match self {
            Self::Put(bytes) => Self::Put(bytes.part(offset, max)),
            Self::Get(bytes) => Self::Get(bytes.part(offset, max)),
        }
    }
}

/// What has happened on a rail.
#[derive(Debug)]
pub enum Report {
    /// The answer to the peer's `open`, unless it cannot be served.
    Served(Option<Card>),
    /// The round trip has worked, so pieces can be posted.
    Proved,
    /// The oldest [`Rail::read_back`] has ended.
    ReadBack,
    /// The rail is done with this piece.
    Piece(usize, Fate),
    /// The direction has broken, and every piece has been reported. There is an error unless that
    /// was due to [`Rail::stop`] or to a refusal.
    Ended(Option<io::Error>),
}

/// What became of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// A get's bytes are here, or a put's have been acknowledged.
    Done,
    /// The peer's memory is not registered any more. Some bytes may have moved before that.
    Refused,
    /// It never reached the peer's memory, and never will.
    Skipped,
    /// Any of its bytes may have moved, and a put's may until the peer stops serving.
    Unknown,
}
