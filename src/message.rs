//! What tagged receives ask for, and what they yield.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use crate::memory::Payload;
use crate::{Buffer, EndpointId};

/// Which tags a receive takes: those where `(sent ^ tag) & mask == 0`. A plain `u64` converts to
/// the pattern for that tag alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagPattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl TagPattern {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that agree with `tag` in the bits that `mask` sets.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask }
    }
}

impl From<u64> for TagPattern {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender's tag, or an active message's id.
    pub tag: u64,
    /// The message's length.
    pub len: usize,
    /// The endpoint on which it came.
    pub sender: EndpointId,
}

/// A tagged message in memory that the library chose. It dereferences to its bytes.
pub struct Message {
    pub(crate) envelope: Envelope,
    pub(crate) payload: Payload,
}

impl Message {
    /// The sender's tag.
    pub fn tag(&self) -> u64 {
        self.envelope.tag
    }

    /// The endpoint on which it came. [`Worker::endpoint`](crate::GenericWorker::endpoint) gives a
    /// handle on which to reply.
    pub fn sender(&self) -> EndpointId {
        self.envelope.sender
    }

    /// Its tag, length and sender.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// The bytes, which are copied only if there are 64 or fewer.
    pub fn into_buffer(self) -> Buffer {
        match self.payload {
            Payload::Memory(buffer) => buffer,
            _ => self.into_vec().into(),
        }
    }

    /// The bytes, which are copied only if there are 64 or fewer.
    pub fn into_bytes(self) -> Bytes {
        self.into_buffer().into()
    }

    /// The bytes, which are copied if the message is a large one.
    pub fn into_vec(self) -> Vec<u8> {
        match self.payload {
            Payload::Heap { len, mut block } => {
                // The spare room holds bytes of earlier messages.
                block.truncate(len);
                block
            }
            other => other.bytes().to_vec(),
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.payload.bytes()
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.payload.bytes_mut()
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Message> for Buffer {
    fn from(message: Message) -> Self {
        message.into_buffer()
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        message.into_bytes()
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.into_vec()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.envelope).finish()
    }
}

/// A message in the buffer that its receive was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received<D> {
    /// The whole buffer, with the message at its front.
    pub buffer: D,
    /// The message's length.
    pub len: usize,
    /// The sender's tag, or an active message's id.
    pub tag: u64,
    /// The endpoint on which it came.
    pub sender: EndpointId,
}

impl<D: AsRef<[u8]>> Received<D> {
    /// The message's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.len]
    }
}
