//! One side's endpoint, and the messages that steer a run.

use std::sync::Once;

use anyhow::{Context, Result};
use ucp::op::Operation;
use ucp::{Access, Buffer, Endpoint, Error, ErrorKind, GenericWorker, Key, Mode, Request, Window};

use super::counts::Counts;
use super::settings::{Settings, Waiting};
use crate::console;

pub struct Link<M: Mode> {
    pub worker: GenericWorker<M>,
    pub endpoint: Endpoint<M>,
    pub settings: Settings,
    pub medium: Medium,
    spin: Spin,
}

/// What carries the payloads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    SharedMemory,
    Rdma,
    Sockets,
}

impl<M: Mode> Link<M> {
    pub fn new(worker: GenericWorker<M>, endpoint: Endpoint<M>, settings: Settings) -> Self {
        let has_rails = !endpoint.rails().is_empty();
        let (medium, turns_per_yield) = match endpoint.transport() {
            Some("shm") => (Medium::SharedMemory, SELDOM),
            // A software device runs on these CPUs too. Bulk transfers need the waiter's, but a yield
            // in the middle of a round trip only has the device's threads preempt it more often.
            _ if has_rails && settings.test.legs() > 1.0 => (Medium::Rdma, SELDOM),
            _ if has_rails => (Medium::Rdma, OFTEN),
            Some("fabric") => (Medium::Sockets, SELDOM),
            _ => (Medium::Sockets, OFTEN),
        };
        Self { worker, endpoint, settings, medium, spin: Spin { turns_per_yield, turns: 0 } }
    }

    /// Runs `work` and closes: by force after a failure, so that the peer fails too.
    pub fn run<T>(self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let result = work(&self).and_then(|value| {
            self.endpoint.close().wait()?;
            Ok(value)
        });
        result.map_err(|error| {
            self.endpoint.force_close();
            if is_peer_gone(&error) { error.context(PEER_GONE) } else { error }
        })
    }

    /// Waits for a request in the way that the settings ask for.
    #[inline(always)]
    pub fn finish<O, T, E>(&self, mut request: Request<O, M>) -> Result<T, Error>
    where
        O: Operation<Output<M> = Result<T, E>>,
        E: Into<Error>,
    {
        if self.settings.waiting == Waiting::Sleep {
            return request.wait().map_err(E::into);
        }
        let mut spin = self.spin;
        loop {
            if let Some(result) = request.test() {
                return result.map_err(E::into);
            }
            spin.turn();
        }
    }

    /// Drives progress until `arrived` is true of memory that the peer writes. No request stands for
    /// that, so nothing would wake a sleeper, or fail when the peer does.
    #[inline]
    pub fn poll_until(
        &self,
        mut arrived: impl FnMut() -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let mut spin = self.spin;
        while !arrived()? {
            self.worker.progress();
            if spin.turn() && self.endpoint.is_closed() {
                return Err(self.endpoint.closed().wait());
            }
        }
        Ok(())
    }

    pub fn flush(&self) -> Result<(), Error> {
        self.finish(self.endpoint.flush())
    }

    /// Memory for transfers. It is registered, or the first ones would be copied while that is done.
    pub fn alloc(&self, len: usize, fill: u8) -> Result<Buffer> {
        static WARNING: Once = Once::new();
        let buffer = self.scratch(len, fill)?;
        if self.medium != Medium::Rdma {
            return Ok(buffer);
        }
        self.worker.register(buffer).wait().or_else(|failure| {
            let (error, buffer) = failure.into_parts();
            WARNING.call_once(|| console::note(format_args!("note: expect copies, since {error}")));
            buffer.map_err(|_| error.into())
        })
    }

    /// Library memory whose pages are real: untouched ones would fault while the clock runs.
    pub fn scratch(&self, len: usize, fill: u8) -> Result<Buffer> {
        let mut buffer = self.worker.alloc(len)?;
        buffer.fill(fill);
        Ok(buffer)
    }

    /// Exposes `buffer`, and sends the key to the peer's [`peer_key`](Self::peer_key).
    pub fn share(&self, buffer: Buffer, access: Access) -> Result<Window<M>> {
        let window = self.worker.expose(buffer, access).map_err(Error::from)?;
        self.send(window.key().to_bytes())?;
        Ok(window)
    }

    pub fn peer_key(&self) -> Result<Key> {
        Ok(Key::from_bytes(&self.receive()?)?)
    }

    /// Asks the server for a round of `count` iterations. 0 ends the run.
    pub fn request_round(&self, count: u64) -> Result<()> {
        self.send(count.to_le_bytes().to_vec())
    }

    pub fn requested_round(&self) -> Result<u64> {
        let count = self.receive()?[..].try_into().context("the client sent a malformed round")?;
        Ok(u64::from_le_bytes(count))
    }

    pub fn send_counts(&self, counts: &Counts) -> Result<()> {
        self.send(serde_json::to_vec(counts)?)
    }

    pub fn peer_counts(&self) -> Result<Counts> {
        serde_json::from_slice(&self.receive()?).context("the server sent malformed counts")
    }

    /// Releases the peer from [`await_signal`](Self::await_signal).
    pub fn signal(&self) -> Result<()> {
        self.send(Vec::new())
    }

    pub fn await_signal(&self) -> Result<()> {
        self.receive().map(drop)
    }

    fn send(&self, message: Vec<u8>) -> Result<()> {
        self.finish(self.endpoint.tag_send(CONTROL_TAG, message))?;
        Ok(())
    }

    fn receive(&self) -> Result<ucp::Message> {
        Ok(self.finish(self.endpoint.tag_recv(CONTROL_TAG))?)
    }
}

pub fn error_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref().map(Error::kind)
}

pub fn is_peer_gone(error: &anyhow::Error) -> bool {
    matches!(error_kind(error), Some(ErrorKind::PeerLost | ErrorKind::Closed))
}

/// Counts the turns of a busy wait.
#[derive(Clone, Copy)]
struct Spin {
    turns_per_yield: u32,
    turns: u32,
}

impl Spin {
    /// Now and then yields, since the peer may be waiting for this very CPU, and returns true.
    #[inline(always)]
    fn turn(&mut self) -> bool {
        self.turns += 1;
        let long = self.turns == self.turns_per_yield;
        if long {
            self.turns = 0;
            std::thread::yield_now();
        }
        long
    }
}

pub const PEER_GONE: &str = "the peer died or gave up";
pub const DATA_TAG: u64 = 1;
const CONTROL_TAG: u64 = 0;
/// Turns per yield. The first is about 100 µs of turns that make no system call, and the second of
/// turns that do: far more than an answer takes from a peer that is running.
const SELDOM: u32 = 4096;
const OFTEN: u32 = 256;
