//! The io_uring driver: a multishot poll per descriptor.
//!
//! The kernel cancels an operation when the thread that submitted it exits, and interrupts that
//! thread to complete it. So only the worker's own thread submits; any thread may reap.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use io_uring::{IoUring, cqueue, opcode, types};
use parking_lot::Mutex;
use ucp_transport::{Epoll, Token, Wake};

pub(crate) struct Uring {
    state: Mutex<State>,
    fd: RawFd,
    /// A poll holds its file, and a dead process's ring takes tens of milliseconds to go. That would
    /// keep its successor from the port, so the ring watches listeners through this.
    pub listeners: Epoll,
}

struct State {
    ring: IoUring,
    watches: BTreeMap<RawFd, Watch>,
    /// What is waiting for the worker's own thread.
    changes: VecDeque<Change>,
    serial: u32,
}

struct Watch {
    /// The descriptor and a serial number, since descriptors are reused.
    id: u64,
    token: Token,
    interest: u8,
}

enum Change {
    Add(u64),
    Remove(u64),
}

impl Uring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().dontfork().setup_cqsize(COMPLETIONS).build(SUBMISSIONS)?;
        // That feature came in the same release as multishot polls, which have no flag of their own.
        if !ring.params().is_feature_resource_tagging() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "it needs Linux 5.13"));
        }
        let fd = ring.as_raw_fd();
        let state = State { ring, watches: BTreeMap::new(), changes: VecDeque::new(), serial: 0 };
        let uring = Self { state: Mutex::new(state), fd, listeners: Epoll::new()? };
        uring.watch(uring.listeners.as_fd(), LISTENERS, Epoll::READABLE);
        Ok(uring)
    }

    pub fn watch(&self, fd: BorrowedFd<'_>, token: Token, interest: u8) {
        // A new poll reports what is ready already, as epoll does when a watch is changed.
        self.forget(fd);
        let mut state = self.state.lock();
        state.serial = state.serial.wrapping_add(1);
        let id = u64::from(state.serial) << 32 | fd.as_raw_fd() as u64;
        state.watches.insert(fd.as_raw_fd(), Watch { id, token, interest });
        state.changes.push_back(Change::Add(id));
    }

    pub fn forget(&self, fd: BorrowedFd<'_>) {
        let mut state = self.state.lock();
        if let Some(watch) = state.watches.remove(&fd.as_raw_fd()) {
            state.changes.push_back(Change::Remove(watch.id));
        }
    }

    pub fn poll(&self, home: bool, wakes: &mut Vec<Wake>) {
        let state = &mut *self.state.lock();
        if home && state.needs_entering() {
            state.submit();
        }
        for completion in state.ring.completion() {
            let id = completion.user_data();
            let Some(watch) = find(&state.watches, id) else { continue };
            if !cqueue::more(completion.flags()) {
                state.changes.push_back(Change::Add(id));
            }
            if watch.token == LISTENERS {
                self.listeners.poll(wakes);
            } else if let Ok(events) = u32::try_from(completion.result()) {
                wakes.push(Wake { token: watch.token, hint: Epoll::hint(events) });
            }
        }
    }

    /// Whether the ring's descriptor will report all that happens from here on.
    pub fn is_idle(&self) -> bool {
        !self.state.lock().needs_entering()
    }
}

impl AsFd for Uring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns this descriptor, and lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl State {
    fn needs_entering(&mut self) -> bool {
        !self.changes.is_empty() || self.ring.submission().cq_overflow()
    }

    /// Hands the kernel a ring's worth of changes, and has it move overflowed completions in.
    fn submit(&mut self) {
        let mut queue = self.ring.submission();
        while !queue.is_full()
            && let Some(change) = self.changes.pop_front()
        {
            let entry = match change {
                Change::Add(id) => {
                    let Some(watch) = find(&self.watches, id) else { continue };
                    let (fd, events) = (types::Fd(id as RawFd), Epoll::events(watch.interest));
                    opcode::PollAdd::new(fd, events).multi(true).build().user_data(id)
                }
                // Unlike a poll removal, a cancellation also ends a poll that is firing just then.
                Change::Remove(id) => opcode::AsyncCancel::new(id).build().user_data(u64::MAX),
            };
            // SAFETY: neither operation refers to any memory.
            unsafe { queue.push(&entry) }.expect("the queue is not full");
        }
        drop(queue);
        if self.ring.submit().is_err() || !self.ring.submission().is_empty() {
            // What the kernel did not take stays in the ring. This brings another attempt.
            self.changes.push_back(Change::Remove(u64::MAX));
        }
    }
}

fn find(watches: &BTreeMap<RawFd, Watch>, id: u64) -> Option<&Watch> {
    watches.get(&(id as RawFd)).filter(|watch| watch.id == id)
}

/// Larger than any token of the worker's.
const LISTENERS: Token = Token(u64::MAX);
const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 1024;
