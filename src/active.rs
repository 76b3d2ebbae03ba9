//! Active messages: an id, a header and a list of parts.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use ucp_transport::Traits;

use crate::claim::Scope;
use crate::engine::Handle;
use crate::memory::Held;
use crate::op::{Opened, Operation};
use crate::protocol::{Parcel, Posted, Protocol, Shape, Verb};
use crate::{
    Buffer, Destination, Endpoint, EndpointId, Error, ErrorKind, GenericWorker, Mode, Request,
    Result, Shared, Source, op,
};

/// An active message that has not been received. If it is large, its parts are still with its sender.
///
/// Dropping it [rejects](Self::reject) it.
#[must_use = "dropping an active message rejects it"]
pub struct ActiveMessage<M: Mode = Shared> {
    worker: Handle<M>,
    /// None once a receive has it.
    parcel: Option<Box<Parcel>>,
}

impl ActiveMessage {
    /// The most bytes in a header: 8 KiB.
    pub const MAX_HEADER: usize = Shape::MAX.header;
    /// The most parts in a message: 4,096.
    pub const MAX_PARTS: usize = Shape::MAX.parts;
}

impl<M: Mode> ActiveMessage<M> {
    /// The id that it was sent to.
    pub fn id(&self) -> u64 {
        self.parcel().envelope.tag
    }

    /// The endpoint on which it came. [`Worker::endpoint`](GenericWorker::endpoint) gives a handle on
    /// which to reply.
    pub fn sender(&self) -> EndpointId {
        self.parcel().envelope.sender
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.parcel().header()
    }

    /// The length of each part.
    pub fn part_lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.parcel().lens()
    }

    /// The length of all the parts together.
    pub fn total_len(&self) -> usize {
        self.parcel().envelope.len
    }

    /// Receives each part as a buffer of its own, which starts at a multiple of 64 and becomes
    /// [`Bytes`](bytes::Bytes) without a copy. They share one allocation. A message over
    /// [`max_message`](crate::Builder::max_message) is refused, which fails its send too unless a
    /// flush has brought the parts.
    ///
    /// # Cancel safety
    /// The message goes back to its queue. After a drop a transfer that is under way goes on; after an
    /// abort it starts again.
    pub fn recv(self) -> Request<op::Parts, M> {
        match self.allocate() {
            Ok(parts) => self.receive(parts, in_a_slot),
            Err(error) => self.receive(Vec::new(), |protocol, parcel, _| {
                Posted::Slot(protocol.refuse_active(parcel, error))
            }),
        }
    }

    /// Receives the parts into `buffers`, one after another with no gaps. So with a list of buffers
    /// that have the [parts' lengths](Self::part_lens), each has its own. If they are too short, the
    /// message is consumed and the receive fails as [`Truncated`](ErrorKind::Truncated).
    ///
    /// # Cancel safety
    /// As [`recv`](Self::recv).
    #[inline(always)]
    pub fn recv_into<D: Destination>(self, buffers: D) -> Request<op::ActiveInto<D>, M> {
        self.receive(
            buffers,
            #[inline(always)]
            |protocol, parcel, data| {
                if !D::ANCHORED && parcel.unpack(&data) {
                    Posted::Ended(Opened::AtOnce(parcel))
                } else {
                    in_a_slot(protocol, parcel, data)
                }
            },
        )
    }

    /// Discards the message. If its parts had not come, its send fails as
    /// [`Rejected`](ErrorKind::Rejected).
    pub fn reject(self) {}

    #[inline(always)]
    pub(crate) fn new(worker: Handle<M>, parcel: Box<Parcel>) -> Self {
        Self { worker, parcel: Some(parcel) }
    }

    #[inline(always)]
    fn parcel(&self) -> &Parcel {
        self.parcel.as_ref().expect("a message has its parcel until it is consumed")
    }

    #[inline(always)]
    fn receive<O: Operation>(
        mut self,
        buffers: O::Buffer,
        receive: impl FnOnce(&mut Protocol, Box<Parcel>, Held) -> Posted<O::Brief>,
    ) -> Request<O, M> {
        let request = Request::post(
            &self.worker,
            (Verb::ActiveReceive, None),
            buffers,
            #[inline(always)]
            |engine, data| {
                receive(
                    &mut engine.protocol,
                    self.parcel.take().expect("it is received once"),
                    data,
                )
            },
        );
        // The buffers could not be used.
        if let Some(parcel) = self.parcel.take() {
            self.worker.enter(|engine| engine.protocol.give_back_active(parcel));
        }
        request
    }

    fn allocate(&self) -> Result<Vec<Buffer>> {
        let padded = |len: usize| len.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let (len, size) =
            (self.total_len(), self.part_lens().map(padded).fold(0, usize::saturating_add));
        let mut rest = if len <= Traits::MAX_EAGER {
            let mut heap = Buffer::from(vec![0; size + ALIGNMENT]);
            heap.split_off(heap.as_ptr().addr().wrapping_neg() % ALIGNMENT).expect("there is room")
        } else {
            let room = self.worker.enter(|engine| engine.protocol.make_room(len, size));
            room.unwrap_or_else(|| Err(Error::forked()))?
        };
        let part = |len| {
            let mut part = rest.split_to(padded(len)).expect("there is room");
            part.truncate(len);
            part
        };
        Ok(self.part_lens().map(part).collect())
    }
}

impl<M: Mode> Drop for ActiveMessage<M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(parcel) = self.parcel.take() {
            self.worker.enter(|engine| engine.protocol.reject_active(parcel));
        }
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("id", &self.id())
            .field("sender", &self.sender())
            .field("parts", &self.part_lens().len())
            .field("len", &self.total_len())
            .finish_non_exhaustive()
    }
}

/// Active messages. Those of one endpoint reach each id's queue in the order in which they were
/// posted, and have no order with tagged ones.
impl<M: Mode> Endpoint<M> {
    /// Sends a message to the peer's queue `id`. Each buffer of `parts` is one part, empty ones too,
    /// and the header is copied. It arrives whole or not at all.
    ///
    /// It ends as [`tag_send`](Self::tag_send) does. The header and the parts' lengths, at 8 bytes each,
    /// count towards [`max_eager`](Self::max_eager). While the peer's budget is full, it waits.
    ///
    /// ```
    /// # let worker = ucp::Worker::new()?;
    /// # let listener = worker.listen("127.0.0.1:0")?;
    /// # let connecting = worker.connect(listener.local_addr());
    /// # let (_accepted, peer) = (listener.accept().wait()?, connecting.wait()?);
    /// peer.am_send(3, b"partition 7", ["keys", "", "values"]).detach();
    ///
    /// let message = worker.am_recv(3).wait()?;
    /// assert_eq!(message.header(), b"partition 7");
    /// assert!(message.part_lens().eq([4, 0, 6]));
    /// assert_eq!(&message.recv().wait()?[2][..], b"values");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// # Cancel safety
    /// As [`tag_send`](Self::tag_send). If the receiver has seen the message, its receive fails.
    #[inline(always)]
    pub fn am_send<S: Source>(
        &self,
        id: u64,
        header: &[u8],
        parts: S,
    ) -> Request<op::Transfer<S>, M> {
        self.post(
            Verb::ActiveSend,
            parts,
            #[inline(always)]
            |engine, data| engine.protocol.am_send(self.id().0, id, header, data),
        )
    }

    /// Takes this peer's oldest message from the queue `id`.
    ///
    /// # Cancel safety
    /// The message stays in the queue.
    #[inline(always)]
    pub fn am_recv(&self, id: u64) -> Request<op::Active, M> {
        take(self.scope(), id)
    }

    /// The same as a stream, which ends after a graceful close, or after the endpoint's error.
    pub fn am_queue(&self, id: u64) -> ActiveQueue<M> {
        ActiveQueue { from: Some(Senders::One(self.clone())), id, next: None }
    }
}

impl<M: Mode> GenericWorker<M> {
    /// Takes the oldest active message of any peer from the queue `id`. A queue keeps messages whether
    /// or not anyone has asked for them.
    ///
    /// # Cancel safety
    /// The message stays in the queue.
    #[inline(always)]
    pub fn am_recv(&self, id: u64) -> Request<op::Active, M> {
        take(self.scope(), id)
    }

    /// The same as a stream, which no peer's failure ends.
    pub fn am_queue(&self, id: u64) -> ActiveQueue<M> {
        ActiveQueue { from: Some(Senders::Any(self.clone())), id, next: None }
    }
}

/// Lists and window ranges need one from the start.
fn in_a_slot<T>(protocol: &mut Protocol, parcel: Box<Parcel>, data: Held) -> Posted<T> {
    Posted::Slot(protocol.receive_parcel(parcel, data))
}

#[inline(always)]
fn take<M: Mode>((worker, from): Scope<'_, M>, id: u64) -> Request<op::Active, M> {
    Request::post(
        worker,
        (Verb::ActiveClaim, from),
        (),
        #[inline(always)]
        |engine, _| engine.protocol.am_recv(from, id),
    )
}

/// The active messages with one id, as a [`Stream`]. Dropping it loses none.
#[must_use = "a stream does nothing unless it is polled"]
pub struct ActiveQueue<M: Mode = Shared> {
    next: Option<Request<op::Active, M>>,
    /// None once it has ended.
    from: Option<Senders<M>>,
    id: u64,
}

enum Senders<M: Mode> {
    Any(GenericWorker<M>),
    One(Endpoint<M>),
}

impl<M: Mode> Stream for ActiveQueue<M> {
    type Item = Result<ActiveMessage<M>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(from) = &this.from else { return Poll::Ready(None) };
        let next = this.next.get_or_insert_with(|| match from {
            Senders::Any(worker) => worker.am_recv(this.id),
            Senders::One(endpoint) => endpoint.am_recv(this.id),
        });
        let result = ready!(Pin::new(next).poll(cx));
        this.next = None;
        this.from.take_if(|_| result.is_err());
        Poll::Ready(
            Some(result).filter(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Closed)),
        )
    }
}

impl<M: Mode> FusedStream for ActiveQueue<M> {
    fn is_terminated(&self) -> bool {
        self.from.is_none()
    }
}

impl<M: Mode> Unpin for ActiveQueue<M> {}

impl<M: Mode> fmt::Debug for ActiveQueue<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveQueue").field("id", &self.id).finish_non_exhaustive()
    }
}

const ALIGNMENT: usize = 64;
