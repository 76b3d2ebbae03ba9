//! What the two sides tell each other, and what the blocks hold.

use ucp::Key;

use crate::Result;
use crate::mishap::Mishap;

pub const BLOCK: usize = 128 << 10;
/// The most blocks of one request.
pub const MAX_BLOCKS: usize = 64;

/// A request's blocks, on offer to a decoder. The message's tag is the request's number.
pub struct Offer {
    /// The lease, in which the blocks follow one another.
    pub key: Key,
    pub mishap: Mishap,
}

/// A decoder's one answer to an offer, under the same tag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    /// The batch's notice.
    Pulled,
    /// With `midway`, some of the blocks had arrived.
    Aborted { midway: bool },
    /// The lease had ended.
    Refused { midway: bool },
}

impl Offer {
    pub fn to_bytes(&self) -> Vec<u8> {
        [vec![self.mishap as u8], self.key.to_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (&mishap, key) = bytes.split_first().ok_or("an offer is empty")?;
        let mishap = *Mishap::ALL.get(usize::from(mishap)).ok_or("an offer is malformed")?;
        Ok(Self { key: Key::from_bytes(key)?, mishap })
    }
}

impl Reply {
    pub fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Pulled => vec![b'p'],
            Self::Aborted { midway } => vec![b'a', midway.into()],
            Self::Refused { midway } => vec![b'r', midway.into()],
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match *bytes {
            [b'p'] => Ok(Self::Pulled),
            [b'a', midway] => Ok(Self::Aborted { midway: midway != 0 }),
            [b'r', midway] => Ok(Self::Refused { midway: midway != 0 }),
            _ => Err("a decoder sent a bad reply".into()),
        }
    }
}

/// Stands in for a model's keys and values. Every block of every request is different.
pub fn contents(request: u64, block: usize) -> Vec<u8> {
    // Its length is odd, so that bytes which are out of place show.
    let mut motif = [0; 251];
    fastrand::Rng::with_seed(request * MAX_BLOCKS as u64 + block as u64).fill(&mut motif);
    let mut bytes = motif.repeat(BLOCK.div_ceil(motif.len()));
    bytes.truncate(BLOCK);
    bytes
}
