//! Many ranges that move as one request.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use crate::memory::Held;
use crate::protocol::{Direction, Posted};
use crate::{
    Access, Destination, Endpoint, Error, ErrorKind, Key, Mode, Request, Result, Source, op,
};

/// A list of [pieces](Piece) to get or put, over any number of keys and local buffers.
///
/// It holds no memory and no endpoint, so it can be posted any number of times, with other buffers.
/// Posting it costs nothing per piece, and cloning it nothing at all.
///
/// ```
/// # use ucp::{Access, Batch, Piece, Worker};
/// # let worker = Worker::new()?;
/// # let listener = worker.listen("127.0.0.1:0")?;
/// # let connecting = worker.connect(listener.local_addr());
/// # let (_accepted, peer) = (listener.accept().wait()?, connecting.wait()?);
/// let pool = worker.expose(b"aaaabbbbccccdddd".to_vec(), Access::Read)?;
/// let key = pool.key();
///
/// let blocks: Batch = [3, 0].map(|block| Piece::new(&key, 4 * block, 4)).into_iter().collect();
/// assert_eq!(peer.get_batch(&blocks, vec![0; 8]).wait()?, b"ddddaaaa");
///
/// let column = Batch::from_iter([Piece::new(&key, 1, 1).strided(4, 4, 1)]);
/// assert_eq!(peer.get_batch(&column, vec![0; 4]).wait()?, b"abcd");
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Batch(Arc<Plan>);

/// A range of a peer's window or lease, and where it lies on this side.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Piece {
    key: Key,
    /// The buffer and the offset, if they have been given.
    local: Option<(usize, usize)>,
    rows: Rows,
}

#[derive(Clone, Default)]
struct Plan {
    legs: Vec<Leg>,
    leg_of: HashMap<Key, usize>,
    /// How much is needed from the start of each local buffer: of that alone, and of the rest of the list.
    ends: BTreeMap<usize, [usize; 2]>,
    /// Where the last piece ends on this side.
    next: (usize, usize),
    len: usize,
    /// An offset has gone past what a `usize` holds, or the length past [`MAX_LEN`].
    overflowed: bool,
}

/// The pieces of one key.
#[derive(Clone)]
pub(crate) struct Leg {
    pub key: Key,
    /// How much of the key's bytes is needed.
    pub end: usize,
    pub len: usize,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    /// How many of the leg's bytes come before it.
    start: usize,
    buffer: usize,
    local: usize,
    rows: Rows,
}

/// `count` ranges of `len` bytes, of which the first starts at `remote`.
#[derive(Clone, Copy, Debug)]
struct Rows {
    remote: usize,
    len: usize,
    count: usize,
    remote_stride: usize,
    local_stride: usize,
}

impl Piece {
    /// `len` bytes from `offset` on. On this side they follow the piece before, or for the first one,
    /// start the first buffer. They run on from one buffer of a list into the next.
    pub fn new(key: &Key, offset: usize, len: usize) -> Self {
        let rows = Rows { remote: offset, len, count: 1, remote_stride: len, local_stride: len };
        Self { key: *key, local: None, rows }
    }

    /// Puts it at `offset` in one buffer of the local list, in which it must fit. A single buffer is
    /// number 0.
    pub fn local(self, buffer: usize, offset: usize) -> Self {
        Self { local: Some((buffer, offset)), ..self }
    }

    /// Repeats it `count` times, each this many bytes after the last one's start on either side.
    pub fn strided(self, count: usize, remote_stride: usize, local_stride: usize) -> Self {
        Self { rows: Rows { count, remote_stride, local_stride, ..self.rows }, ..self }
    }
}

impl Batch {
    /// One with no pieces.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a piece. It is merged with the last one of its key if they are neighbours on both sides.
    /// Requests that are using the batch are not affected.
    pub fn push(&mut self, piece: Piece) {
        self.extend([piece]);
    }

    /// The number of bytes.
    pub fn total_len(&self) -> usize {
        self.0.len
    }

    /// The number of pieces that are left after merging, not counting empty ones.
    pub fn count(&self) -> usize {
        self.0.legs.iter().map(|leg| leg.entries.len()).sum()
    }

    /// Whether it has no piece.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub(crate) fn legs(&self) -> &[Leg] {
        &self.0.legs
    }

    /// Whether every piece fits its key and its buffer.
    pub(crate) fn check(&self, access: Access, data: &Held) -> Result<()> {
        let outside = |cause: String| Err(Error::new(ErrorKind::OutOfBounds, cause));
        if self.0.overflowed {
            return outside("the batch is longer than any memory, or ends beyond it".into());
        }
        for (&buffer, &[alone, onwards]) in &self.0.ends {
            let Some(range) = data.range_of(buffer) else {
                return outside(format!("the batch needs buffer {buffer}, of {}", data.count()));
            };
            let needs = [(alone, range.len(), "of"), (onwards, data.len() - range.start, "from")];
            if let Some((end, len, how)) = needs.into_iter().find(|(end, len, _)| end > len) {
                return outside(format!(
                    "the batch needs {end} bytes {how} buffer {buffer}, and there are {len}"
                ));
            }
        }
        Ok(self.legs().iter().try_for_each(|leg| leg.key.check(access, 0, leg.end))?)
    }
}

impl Plan {
    /// None if something overflows.
    fn push(&mut self, Piece { key, local, mut rows }: Piece) -> Option<()> {
        let (runs_on, (buffer, local)) = (local.is_none(), local.unwrap_or(self.next));
        let len = rows.len.checked_mul(rows.count)?;
        if rows.count <= 1 || (rows.remote_stride, rows.local_stride) == (rows.len, rows.len) {
            rows = Rows { len, count: 1, ..rows };
        }
        let end = |start: usize, stride: usize| {
            start.checked_add(stride.checked_mul(rows.count - 1)?)?.checked_add(rows.len)
        };
        let (remote_end, local_end) =
            (end(rows.remote, rows.remote_stride)?, end(local, rows.local_stride)?);
        self.len = self.len.checked_add(len).filter(|len| *len <= MAX_LEN)?;
        self.next = (buffer, local_end);
        let needed = &mut self.ends.entry(buffer).or_default()[usize::from(runs_on)];
        *needed = local_end.max(*needed);

        let leg = self.leg(key);
        match leg.entries.last_mut() {
            _ if len == 0 => {}
            Some(last)
                if (last.rows.count, rows.count, last.buffer) == (1, 1, buffer)
                    && (last.local + last.rows.len, last.rows.remote + last.rows.len)
                        == (local, rows.remote) =>
            {
                last.rows.len += len;
            }
            _ => leg.entries.push(Entry { start: leg.len, buffer, local, rows }),
        }
        (leg.len, leg.end) = (leg.len + len, leg.end.max(remote_end));
        Some(())
    }

    fn leg(&mut self, key: Key) -> &mut Leg {
        let index = match self.legs.last() {
            Some(last) if last.key == key => self.legs.len() - 1,
            _ => *self.leg_of.entry(key).or_insert_with(|| {
                self.legs.push(Leg { key, end: 0, len: 0, entries: Vec::new() });
                self.legs.len() - 1
            }),
        };
        &mut self.legs[index]
    }
}

impl Leg {
    /// A local buffer and the offset from its start of the byte at `position`, and the remote bytes from that one on that
    /// are neighbours. `hint` is the last entry that was found.
    #[inline]
    pub fn locate(&self, position: usize, hint: &Cell<usize>) -> (usize, usize, Range<usize>) {
        let has = |index: &usize| {
            let entry = self.entries.get(*index);
            entry.is_some_and(|it| {
                (it.start..it.start + it.rows.len * it.rows.count).contains(&position)
            })
        };
        let near = [hint.get() + 1, hint.get()].into_iter().find(has);
        hint.set(
            near.unwrap_or_else(|| self.entries.partition_point(|it| it.start <= position) - 1),
        );
        let Entry { start, buffer, local, rows } = self.entries[hint.get()];
        let row = if rows.count == 1 { 0 } else { (position - start) / rows.len };
        let (within, remote) =
            (position - start - row * rows.len, rows.remote + row * rows.remote_stride);
        (buffer, local + row * rows.local_stride + within, remote + within..remote + rows.len)
    }
}

impl Extend<Piece> for Batch {
    fn extend<I: IntoIterator<Item = Piece>>(&mut self, pieces: I) {
        let plan = Arc::make_mut(&mut self.0);
        for piece in pieces {
            plan.overflowed |= plan.push(piece).is_none();
        }
    }
}

impl FromIterator<Piece> for Batch {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        let mut batch = Self::new();
        batch.extend(pieces);
        batch
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pieces, keys, len) = (self.count(), self.legs().len(), self.total_len());
        f.debug_struct("Batch")
            .field("pieces", &pieces)
            .field("keys", &keys)
            .field("len", &len)
            .finish()
    }
}

/// Batches. Their pieces move in any order. One that does not fit its key or its buffer fails the
/// whole batch before anything moves, and one that fails later stops the rest.
impl<M: Mode> Endpoint<M> {
    /// Gets the pieces into `buffers`, whose other bytes are left alone.
    ///
    /// # Cancel safety
    /// As [`get`](Self::get).
    pub fn get_batch<D: Destination>(
        &self,
        batch: &Batch,
        buffers: D,
    ) -> Request<op::Transfer<D>, M> {
        self.batch(Direction::Get, batch, buffers, None)
    }

    /// Puts the pieces from `buffers`. It ends as [`put`](Self::put) does.
    ///
    /// # Cancel safety
    /// As [`put`](Self::put).
    pub fn put_batch<S: Source>(&self, batch: &Batch, buffers: S) -> Request<op::Transfer<S>, M> {
        self.batch(Direction::Put, batch, buffers, None)
    }

    /// As [`get_batch`](Self::get_batch), and once every byte is here, sends `notice` as a tagged
    /// message. The request ends when that send does.
    ///
    /// # Cancel safety
    /// If the batch is aborted or a piece fails, the notice is never sent. Once the notice has been
    /// posted it is too late: the request succeeds, and the notice goes on as if detached.
    pub fn get_batch_notify<D: Destination>(
        &self,
        batch: &Batch,
        buffers: D,
        tag: u64,
        notice: impl Into<Bytes>,
    ) -> Request<op::Transfer<D>, M> {
        self.batch(Direction::Get, batch, buffers, Some((tag, notice.into())))
    }

    /// As [`put_batch`](Self::put_batch), and once every byte is in the peer's memory, sends `notice`
    /// as a tagged message. It fails if a key is stale, so it needs no flush to tell that.
    ///
    /// # Cancel safety
    /// As [`get_batch_notify`](Self::get_batch_notify).
    pub fn put_batch_notify<S: Source>(
        &self,
        batch: &Batch,
        buffers: S,
        tag: u64,
        notice: impl Into<Bytes>,
    ) -> Request<op::Transfer<S>, M> {
        self.batch(Direction::Put, batch, buffers, Some((tag, notice.into())))
    }

    fn batch<B: Source>(
        &self,
        direction: Direction,
        batch: &Batch,
        buffers: B,
        // It is only borrowed under the lock, since dropping it may run user code.
        mut notice: Option<(u64, Bytes)>,
    ) -> Request<op::Transfer<B>, M> {
        self.post(direction.verb(), buffers, |engine, data| {
            Posted::Slot(engine.protocol.batch(direction, self.id().0, batch, &mut notice, data))
        })
    }
}

/// Pieces may overlap, so no buffer bounds their sum. This keeps an endpoint's load from wrapping.
const MAX_LEN: usize = 1 << 48;
