//! Keys, addresses and ids with serde.

use std::fmt;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::{Address, Key, WorkerAddress, WorkerId};

macro_rules! as_bytes {
    ($($type:ty: $name:literal, $write:expr, $read:expr;)*) => {$(
        /// As its bytes.
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(&$write(self))
            }
        }

        /// From bytes, or from a sequence of numbers, which is how JSON writes them.
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $read(&deserializer.deserialize_byte_buf(Bytes($name))?).map_err(de::Error::custom)
            }
        }
    )*};
}

as_bytes! {
    Key: "a key", Key::to_bytes, Key::from_bytes;
    WorkerAddress: "a worker address", WorkerAddress::to_bytes, WorkerAddress::from_bytes;
    WorkerId: "a worker id", |id: &WorkerId| id.0.to_le_bytes(), read_id;
}

fn read_id(bytes: &[u8]) -> Result<WorkerId, String> {
    let id = bytes.as_array().map(|bytes| WorkerId(u128::from_le_bytes(*bytes)));
    id.ok_or_else(|| format!("these {} bytes are not a worker id", bytes.len()))
}

/// As the text that it can be made from, which for a worker address holds the secret.
impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.worker().map_err(ser::Error::custom)? {
            Some(worker) => serializer.collect_str(worker),
            None => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let address = Self::from(String::deserialize(deserializer)?);
        address.worker().map_err(de::Error::custom)?;
        Ok(address)
    }
}

/// Collects the bytes of the thing that it names.
struct Bytes(&'static str);

impl<'de> Visitor<'de> for Bytes {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the bytes of {}", self.0)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<u8>, A::Error> {
        let mut bytes = Vec::new();
        while let Some(byte) = sequence.next_element()? {
            if bytes.len() == MAX_LEN {
                return Err(de::Error::invalid_length(MAX_LEN + 1, &self));
            }
            bytes.push(byte);
        }
        Ok(bytes)
    }
}

/// Ends an endless sequence, and leaves a later version room to be recognised as one.
const MAX_LEN: usize = 4 << 10;
