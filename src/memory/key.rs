//! What a peer needs in order to reach a window.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// What peers may do to a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Get.
    Read = 1,
    /// Put, and atomics that do not fetch.
    Write = 2,
    /// Get and put. An atomic that fetches needs both.
    ReadWrite = 3,
}

impl Access {
    /// Whether this includes all of `other`.
    #[inline]
    pub fn allows(self, other: Self) -> bool {
        self as u8 & other as u8 == other as u8
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        [Self::Read, Self::Write, Self::ReadWrite].into_iter().find(|it| *it as u64 == bits)
    }
}

/// The right to reach a window or a lease, as a plain value.
///
/// It works on any endpoint to a worker of the window's context, also one that connects later,
/// until it is revoked. Its random name cannot be guessed, so keep it as a secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) name: u128,
    pub(crate) len: usize,
    pub(crate) access: Access,
}

/// Why an access to a window is not allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Key,
    Bounds,
    Rights,
    Alignment,
}

impl Key {
    /// The length of a key's bytes.
    pub const ENCODED_LEN: usize = 30;

    /// The number of bytes that it reaches.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the window has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the window allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The bytes to send to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (name, len) = (self.name.to_le_bytes(), self.len.to_le_bytes());
        [&MAGIC[..], &[VERSION, self.access as u8], &name, &len].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// [`Incompatible`](ErrorKind::Incompatible) for a key of another version, and
    /// [`InvalidKey`](ErrorKind::InvalidKey) for any other bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let error = |kind, cause| Error::new(kind, cause).during("reading a key");
        let parse = |rest: &[u8]| {
            let (&access, rest) = rest.split_first()?;
            let (name, len) = rest.split_first_chunk()?;
            Some(Self {
                name: u128::from_le_bytes(*name),
                len: usize::from_le_bytes(*len.as_array()?),
                access: Access::from_bits(access.into())?,
            })
        };
        let key = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) => parse(rest),
            Some([other, ..]) => {
                let cause = format!("it is of version {other}, and this library reads {VERSION}");
                return Err(error(ErrorKind::Incompatible, cause));
            }
            _ => None,
        };
        let malformed = || format!("these {} bytes are not a key", bytes.len());
        key.ok_or_else(|| error(ErrorKind::InvalidKey, malformed()))
    }

    /// As `check`, with the figures in the error.
    pub(crate) fn admit(&self, access: Access, offset: usize, len: usize) -> Result<()> {
        self.check(access, offset, len).map_err(|refusal| match refusal {
            Refusal::Bounds => {
                let size = self.len;
                Error::from(refusal)
                    .because(format_args!("{len} bytes at offset {offset}, of {size}"))
            }
            _ => refusal.into(),
        })
    }

    #[inline]
    pub(crate) fn check(&self, access: Access, offset: usize, len: usize) -> Result<(), Refusal> {
        if !self.access.allows(access) {
            Err(Refusal::Rights)
        } else if offset.checked_add(len).is_none_or(|end| end > self.len) {
            Err(Refusal::Bounds)
        } else {
            Ok(())
        }
    }
}

/// Leaves out the name, which is a secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, access, .. } = self;
        f.debug_struct("Key").field("len", len).field("access", access).finish_non_exhaustive()
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Key => Self::new(
                ErrorKind::InvalidKey,
                "the key was revoked or its window dropped, or it has expired or is not this peer's; \
                 ask the peer for a new one",
            ),
            Refusal::Bounds => {
                Self::new(ErrorKind::OutOfBounds, "the range does not lie within the window")
            }
            Refusal::Rights => {
                Self::new(ErrorKind::AccessDenied, "the window does not allow this access")
            }
            Refusal::Alignment => Self::new(
                ErrorKind::InvalidInput,
                "the word is not in one piece at an address that is a multiple of its size",
            ),
        }
    }
}

const MAGIC: &[u8; 4] = b"ucpk";
const VERSION: u8 = 1;
