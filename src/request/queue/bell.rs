//! A queue's descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

pub(super) struct Bell {
    event: Arc<Event>,
    ringer: Waker,
    /// Readable while the event is, or while a worker with no thread has work.
    work: Option<OwnedFd>,
}

struct Event(OwnedFd);

impl Bell {
    /// `work` is an epoll descriptor.
    pub fn new(work: Option<OwnedFd>) -> io::Result<Self> {
        let event = Arc::new(Event(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        if let Some(work) = &work {
            epoll::add(work, &event.0, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { ringer: event.clone().into(), event, work })
    }

    /// Silences it, and returns what rings it.
    pub fn reset(&self) -> &Waker {
        // It fails only when the bell has not rung.
        let _ = rustix::io::read(&self.event.0, &mut [0; 8]);
        &self.ringer
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.work.as_ref().unwrap_or(&self.event.0).as_fd()
    }
}

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        // It fails only when the counter is full, and so readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}
