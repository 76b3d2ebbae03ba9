//! Dealing out the requests, and counting what became of them.

use std::fmt;

use crate::Result;
use crate::messages::Reply;
use crate::mishap::Mishap;

#[derive(Default)]
pub struct Tally {
    wanted: u64,
    stopped: bool,
    started: u64,
    pulled: u64,
    aborted: Cancelled,
    revoked: Cancelled,
    expired: u64,
    killed: u64,
}

#[derive(Default)]
struct Cancelled {
    all: u64,
    midway: u64,
}

impl Tally {
    pub fn new(wanted: u64) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// The next request's number and mishap. A mishap races with the transfer, so they go on past
    /// the wanted number for a while, until each has been seen to win.
    pub fn next(&mut self) -> Option<(u64, Mishap)> {
        let (request, extra) = (self.started, if self.is_complete() { 0 } else { EXTRA_REQUESTS });
        if self.stopped || request >= self.wanted.saturating_add(extra) {
            return None;
        }
        self.started += 1;
        let mishap = match request % 50 {
            20 => Mishap::DecoderIsLate,
            40 if self.killed == 0 => Mishap::DecoderHangs,
            n if n % 5 == 1 => Mishap::DecoderAborts,
            n if n % 5 == 3 => Mishap::PrefillRevokes,
            _ => Mishap::None,
        };
        Some((request, mishap))
    }

    /// Deals out no more.
    pub fn stop(&mut self) {
        self.stopped = true;
    }

    /// There is no reply if the decoder was lost.
    pub fn record(&mut self, mishap: Mishap, reply: Option<Reply>) -> Result<()> {
        match (mishap, reply) {
            (_, Some(Reply::Pulled)) => self.pulled += 1,
            (Mishap::DecoderAborts, Some(Reply::Aborted { midway })) => self.aborted.add(midway),
            (Mishap::PrefillRevokes, Some(Reply::Refused { midway })) => self.revoked.add(midway),
            (Mishap::DecoderIsLate, Some(Reply::Refused { .. })) => self.expired += 1,
            (Mishap::DecoderHangs, None) => self.killed += 1,
            (_, None) => return Err("a decoder was lost".into()),
            (_, Some(reply)) => return Err(format!("{reply:?} is no reply to {mishap:?}").into()),
        }
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        ![self.pulled, self.aborted.midway, self.revoked.midway, self.expired, self.killed]
            .contains(&0)
    }
}

impl Cancelled {
    fn add(&mut self, midway: bool) {
        self.all += 1;
        self.midway += u64::from(midway);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { started, pulled, aborted, revoked, expired, killed, .. } = self;
        writeln!(f, "{started:5} requests")?;
        writeln!(f, "{pulled:5} pulled and checked")?;
        writeln!(f, "{:5} aborted by the decoder, {} mid-transfer", aborted.all, aborted.midway)?;
        writeln!(f, "{:5} revoked by the prefill, {} mid-transfer", revoked.all, revoked.midway)?;
        writeln!(f, "{expired:5} expired")?;
        write!(f, "{killed:5} lost with a decoder, which was killed and restarted")
    }
}

const EXTRA_REQUESTS: u64 = 5000;
