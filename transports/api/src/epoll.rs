//! Readiness of descriptors, for the drivers that are built on it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::{Token, Wake};

/// An edge-triggered epoll instance that reports [`Wake`]s.
#[derive(Debug)]
pub struct Epoll(OwnedFd);

impl Epoll {
    /// In a hint: the descriptor may be readable.
    pub const READABLE: u8 = 1;
    /// In a hint: the descriptor may be writable.
    pub const WRITABLE: u8 = 2;
    /// In a hint: the other end may be gone.
    pub const HUNG_UP: u8 = 4;

    /// Creates an instance that watches nothing.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Reports `token` whenever `fd` becomes ready for `interest`, or hangs up. A second call
    /// replaces the first.
    pub fn watch(&self, fd: BorrowedFd<'_>, token: Token, interest: u8) -> io::Result<()> {
        let flags = EventFlags::from_bits_retain(Self::events(interest)) | EventFlags::ET;
        let data = EventData::new_u64(token.0);
        match epoll::add(&self.0, fd, data, flags) {
            Err(Errno::EXIST) => Ok(epoll::modify(&self.0, fd, data, flags)?),
            other => Ok(other?),
        }
    }

    /// Stops watching `fd`. Closing it is not enough while a forked child has a copy.
    pub fn forget(&self, fd: BorrowedFd<'_>) {
        // The only failure is that it was not being watched.
        let _ = epoll::delete(&self.0, fd);
    }

    /// Appends what has become ready, without blocking.
    pub fn poll(&self, wakes: &mut Vec<Wake>) {
        const BATCH: usize = 64;
        loop {
            let mut events = [MaybeUninit::uninit(); BATCH];
            let now = Timespec::default();
            let Ok((ready, _)) = epoll::wait(&self.0, &mut events, Some(&now)) else { return };
            wakes.extend(ready.iter().map(|event| Wake {
                token: Token({ event.data }.u64()),
                hint: Self::hint({ event.flags }.bits()),
            }));
            if ready.len() < BATCH || wakes.len() >= 64 * BATCH {
                return;
            }
        }
    }

    /// The `poll(2)` events to ask for, given the hints of interest.
    pub fn events(interest: u8) -> u32 {
        let mut flags = EventFlags::IN | EventFlags::RDHUP;
        flags.set(EventFlags::OUT, interest & Self::WRITABLE != 0);
        flags.bits()
    }

    /// The hint for a set of `poll(2)` events.
    pub fn hint(events: u32) -> u8 {
        let events = EventFlags::from_bits_retain(events);
        if events.intersects(EventFlags::ERR | EventFlags::HUP | EventFlags::RDHUP) {
            return Self::READABLE | Self::WRITABLE | Self::HUNG_UP;
        }
        (u8::from(events.contains(EventFlags::IN)) * Self::READABLE)
            | (u8::from(events.contains(EventFlags::OUT)) * Self::WRITABLE)
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether `fd` is readable now. A pidfd is, once its process has exited.
pub fn is_readable(fd: impl AsFd) -> bool {
    is(fd.as_fd(), PollFlags::IN)
}

/// Whether the other end of a socket has stopped sending for good.
pub fn has_hung_up(fd: impl AsFd) -> bool {
    is(fd.as_fd(), PollFlags::RDHUP)
}

fn is(fd: BorrowedFd<'_>, flags: PollFlags) -> bool {
    let mut fds = [PollFd::new(&fd, flags)];
    let poll = || rustix::event::poll(&mut fds, Some(&Timespec::default()));
    rustix::io::retry_on_intr(poll).is_ok() && fds[0].revents().intersects(flags)
}
