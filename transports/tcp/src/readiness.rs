//! The two drivers behind one face. Both are edge-triggered.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ucp_transport::{Epoll, Token, Wake};

use crate::TcpDriver;
use crate::uring::Uring;

pub(crate) enum Readiness {
    Epoll(Epoll),
    Uring(Box<Uring>),
}

impl Readiness {
    pub fn new(driver: TcpDriver) -> io::Result<Self> {
        Ok(match driver {
            TcpDriver::Epoll => Self::Epoll(Epoll::new()?),
            TcpDriver::IoUring => Self::Uring(Box::new(Uring::new()?)),
        })
    }

    pub fn watch(&self, fd: BorrowedFd<'_>, token: Token, interest: u8) -> io::Result<()> {
        match self {
            Self::Epoll(epoll) => return epoll.watch(fd, token, interest),
            Self::Uring(uring) => uring.watch(fd, token, interest),
        }
        Ok(())
    }

    pub fn listeners(&self) -> &Epoll {
        match self {
            Self::Epoll(epoll) => epoll,
            Self::Uring(uring) => &uring.listeners,
        }
    }

    /// Must be called before a watched descriptor is closed.
    pub fn forget(&self, fd: BorrowedFd<'_>) {
        match self {
            Self::Epoll(epoll) => epoll.forget(fd),
            Self::Uring(uring) => uring.forget(fd),
        }
    }

    pub fn poll(&self, home: bool, wakes: &mut Vec<Wake>) {
        match self {
            Self::Epoll(epoll) => epoll.poll(wakes),
            Self::Uring(uring) => uring.poll(home, wakes),
        }
    }

    pub fn arm(&self) -> bool {
        match self {
            Self::Epoll(_) => true,
            Self::Uring(uring) => uring.is_idle(),
        }
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Epoll(epoll) => epoll.as_fd(),
            Self::Uring(uring) => uring.as_fd(),
        }
    }
}
