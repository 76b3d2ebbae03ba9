//! How each rail reaches a peer's bytes, and the payload that says so.

use bytes::{Buf, BufMut};
use smallvec::SmallVec;
use ucp_transport::{Lane, MAX_RAILS, Reach, SpanMut};

use crate::Error;

/// By rail. One whose device has not registered the bytes has none.
#[derive(Clone, Copy, Default)]
pub(in crate::protocol) struct Reaches(pub(super) [Option<Reach>; MAX_RAILS]);

impl Reaches {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// Those on the rails that `other` has too.
    pub fn common(self, other: &Self) -> Self {
        Self(std::array::from_fn(|rail| other.0[rail].and(self.0[rail])))
    }

    pub fn encode(&self) -> SmallVec<u8, LONGEST> {
        let mut bytes = SmallVec::new();
        for (rail, reach) in self.0.iter().enumerate() {
            if let Some(Reach { key, address }) = *reach {
                let mut entry = [0; ENTRY];
                let mut to = &mut entry[..];
                to.put_u8(rail as u8);
                to.put_u64_le(key);
                to.put_u64_le(address);
                bytes.extend(entry);
            }
        }
        bytes
    }

    /// Reads the front frame's payload, of `len` bytes, on a lane that has this many `rails`.
    pub fn read(lane: &mut dyn Lane, len: usize, rails: usize) -> Result<Self, Error> {
        let bad = || Error::protocol("a bad list of keys for rails");
        if len > rails * ENTRY || !len.is_multiple_of(ENTRY) {
            return Err(bad());
        }
        let (mut bytes, mut reaches) = ([0; LONGEST], Self::default());
        lane.read(SpanMut::new(&mut bytes[..len]));
        for mut entry in bytes[..len].chunks(ENTRY) {
            let reach = reaches.0[..rails].get_mut(usize::from(entry.get_u8())).ok_or_else(bad)?;
            *reach = Some(Reach { key: entry.get_u64_le(), address: entry.get_u64_le() });
        }
        Ok(reaches)
    }
}

const ENTRY: usize = 17;
const LONGEST: usize = MAX_RAILS * ENTRY;
