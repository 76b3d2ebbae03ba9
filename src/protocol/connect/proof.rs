//! Proving a key without sending it: a listener's pre-shared key, or a worker address's secret.
//!
//! The connecting side proves first, so a stranger gets nothing from a listener against which to
//! test guesses.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::protocol::wire::{MAGIC, VERSION};

/// A key's hash. HMAC by itself would take a key and the same with zeros after it for one.
#[derive(Clone, Copy)]
pub(super) struct SharedKey([u8; 32]);

/// One side's part in what is signed.
#[derive(Clone, Copy)]
pub(super) struct Party {
    pub worker: u128,
    pub nonce: u128,
}

/// All that the two proofs of a handshake depend on.
pub(super) struct Transcript {
    pub key: SharedKey,
    pub connecting: Party,
    pub listening: Party,
}

/// It is signed too, so that one side's proof is of no use as the other's.
#[derive(Clone, Copy)]
pub(super) enum Prover {
    Connecting = 1,
    Listening = 2,
}

impl SharedKey {
    pub fn new(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl Party {
    pub fn to_bytes(self) -> Vec<u8> {
        [self.worker, self.nonce].map(u128::to_le_bytes).concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[worker, nonce], []) = bytes.as_chunks() else { return None };
        Some(Self { worker: u128::from_le_bytes(worker), nonce: u128::from_le_bytes(nonce) })
    }
}

impl Transcript {
    pub fn prove(&self, prover: Prover) -> [u8; 32] {
        self.mac(prover).finalize().into_bytes().into()
    }

    /// It takes the same time wherever the proof is wrong.
    pub fn verify(&self, prover: Prover, proof: &[u8]) -> bool {
        self.mac(prover).verify_slice(proof).is_ok()
    }

    fn mac(&self, prover: Prover) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.key.0)
            .expect("HMAC takes a key of any length")
            .chain_update([MAGIC, VERSION, prover as u64].map(u64::to_le_bytes).as_flattened())
            .chain_update(self.connecting.to_bytes())
            .chain_update(self.listening.to_bytes())
    }
}
