//! The bytes that a test moves.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use ucp::{Buffer, Mode, Source};

use super::footprint;
use super::link::Link;
use super::settings::Content;

/// Knows what each iteration's bytes are.
///
/// Verified payloads are cut from a tape of noise that both sides make alike, each one byte further
/// along. So one that is stale, misplaced or out of order differs from the one that is due.
pub struct Payload {
    size: usize,
    tape: Option<Buffer>,
    /// The same for the headers of active messages.
    header_tape: Buffer,
}

impl Payload {
    pub fn new<M: Mode>(link: &Link<M>) -> Result<Self> {
        let size = link.settings.size;
        let verified = link.settings.content == Content::Verified;
        let tape = verified.then(|| link.worker.alloc(size + SHIFTS)).transpose()?;
        let mut header_tape = with_noise(vec![0; link.settings.header + SHIFTS].into());
        // Or a header would be the start of its payload.
        header_tape.reverse();
        Ok(Self { size, tape: tape.map(with_noise), header_tape })
    }

    pub fn is_verified(&self) -> bool {
        self.tape.is_some()
    }

    /// Writes every byte of `source` for an iteration.
    pub fn write(&self, iteration: u64, source: &mut [u8]) {
        match self.due(iteration) {
            Some(due) => source.copy_from_slice(due),
            None => source.fill(iteration as u8),
        }
    }

    /// Checks what an iteration delivered, if payloads are verified.
    #[inline(always)]
    pub fn check(&self, iteration: u64, arrived: &[u8]) -> Result<()> {
        self.check_as(iteration, iteration, arrived)
    }

    /// The same for bytes that were [written](Self::write) as those of iteration `written`.
    #[inline(always)]
    pub fn check_as(&self, written: u64, iteration: u64, arrived: &[u8]) -> Result<()> {
        self.due(written).map_or(Ok(()), |due| compare(iteration, due, arrived))
    }

    #[inline(always)]
    pub fn header(&self, iteration: u64) -> &[u8] {
        &self.header_tape[self.offset(iteration)..][..self.header_tape.len() - SHIFTS]
    }

    #[inline(always)]
    pub fn check_header(&self, iteration: u64, arrived: &[u8]) -> Result<()> {
        if !self.is_verified() {
            return Ok(());
        }
        compare(iteration, self.header(iteration), arrived).context("a header is wrong")
    }

    /// Memory in which a get finds each iteration's payload at its [`offset`](Self::offset).
    pub fn for_gets<M: Mode>(&self, link: &Link<M>) -> Result<Buffer> {
        match &self.tape {
            Some(tape) => Ok(with_noise(link.alloc(tape.len(), 0)?)),
            None => link.alloc(self.size, FILLER),
        }
    }

    #[inline(always)]
    pub fn offset(&self, iteration: u64) -> usize {
        if self.is_verified() { (iteration % SHIFTS as u64) as usize } else { 0 }
    }

    /// The byte that an iteration's get brings to `index`.
    pub fn byte_of_get(&self, iteration: u64, index: usize) -> u8 {
        self.due(iteration).map_or(FILLER, |due| due[index])
    }

    #[inline(always)]
    fn due(&self, iteration: u64) -> Option<&[u8]> {
        self.tape.as_ref().map(|tape| &tape[self.offset(iteration)..][..self.size])
    }
}

/// What a test sends from: [`Bytes`] for an unchanged payload, and otherwise a [`Buffer`].
pub trait Outgoing: Source + Sized {
    fn one<M: Mode>(link: &Link<M>) -> Result<Self>;

    /// One for each operation in flight.
    fn window<M: Mode>(link: &Link<M>) -> Result<Vec<Self>>;

    fn prepare(&mut self, payload: &Payload, iteration: u64);
}

impl Outgoing for Bytes {
    fn one<M: Mode>(link: &Link<M>) -> Result<Self> {
        Buffer::one(link).map(Self::from)
    }

    fn window<M: Mode>(link: &Link<M>) -> Result<Vec<Self>> {
        Ok(vec![Self::one(link)?; link.settings.outstanding])
    }

    #[inline(always)]
    fn prepare(&mut self, _: &Payload, _: u64) {}
}

impl Outgoing for Buffer {
    fn one<M: Mode>(link: &Link<M>) -> Result<Self> {
        link.alloc(link.settings.bytes(), FILLER)
    }

    fn window<M: Mode>(link: &Link<M>) -> Result<Vec<Self>> {
        (0..footprint::buffers(link)).map(|_| Self::one(link)).collect()
    }

    fn prepare(&mut self, payload: &Payload, iteration: u64) {
        payload.write(iteration, self);
    }
}

/// Buffers for payloads to arrive in, or to be written to.
pub fn blanks<M: Mode>(link: &Link<M>, count: usize) -> Result<Vec<Buffer>> {
    (0..count).map(|_| link.alloc(link.settings.bytes(), 0)).collect()
}

/// No byte equals the next, so successive payloads differ everywhere.
fn with_noise(mut tape: Buffer) -> Buffer {
    let (mut state, mut previous) = (1_u64, 0_u8);
    for byte in tape.iter_mut() {
        state = state.wrapping_mul(NOISE_MULTIPLIER).wrapping_add(1);
        previous = previous.wrapping_add(((state >> 56) as u8).max(1));
        *byte = previous;
    }
    tape
}

#[inline(never)]
fn compare(iteration: u64, due: &[u8], arrived: &[u8]) -> Result<()> {
    if due == arrived {
        return Ok(());
    }
    let fault = match due.iter().zip(arrived).position(|(due, arrived)| due != arrived) {
        Some(at) => format!("byte {at} is {:#04x} instead of {:#04x}", arrived[at], due[at]),
        None => format!("{} bytes arrived instead of {}", arrived.len(), due.len()),
    };
    bail!("verification failed in iteration {iteration}: {fault}")
}

/// The number of different payloads. As a prime, it shares no factor with a window's size.
const SHIFTS: usize = 4093;
const FILLER: u8 = 0xa5;
/// Knuth's, for a linear congruential generator of 64 bits.
const NOISE_MULTIPLIER: u64 = 6_364_136_223_846_793_005;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_length_or_iteration_is_caught() {
        let tape = |len| with_noise(vec![0; len + SHIFTS].into());
        let payload = Payload { size: 33, tape: Some(tape(33)), header_tape: tape(3) };
        payload.check_header(5, payload.header(5)).unwrap();
        payload.check_header(6, payload.header(5)).unwrap_err();
        let mut bytes = [0; 33];
        payload.write(5, &mut bytes);
        payload.check(5, &bytes).unwrap();
        payload.check(6, &bytes).unwrap_err();
        payload.check(5, &bytes[..32]).unwrap_err();
        for at in 0..bytes.len() {
            let mut damaged = bytes;
            damaged[at] ^= 1;
            let error = payload.check(5, &damaged).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {at} is")), "{error}");
        }
    }
}
