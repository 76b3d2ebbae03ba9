//! What the user's handles hold. When the last of them goes, so does the worker.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::core::Core;
use super::mode::Parts;
use super::{Engine, Shared, Sleeper};
use crate::Context;

/// A count on a worker.
pub(crate) type Handle<M> = <M as Parts>::Handle;

pub struct Owner<M: Parts> {
    core: Arc<Core<M>>,
    /// With a channel that closes when it is done.
    thread: Option<(JoinHandle<()>, Mutex<Receiver<()>>)>,
    linger: Duration,
}

impl<M: Parts> Owner<M> {
    pub(crate) fn new(
        engine: Engine,
        descriptors: [OwnedFd; 2],
        context: Context,
        linger: Duration,
    ) -> Self {
        Self { core: Arc::new(Core::new(engine, descriptors, context)), thread: None, linger }
    }

    /// Lets the endpoints, which have no handles left, finish their closes.
    fn linger(&self) {
        let deadline = self.enter(|engine| engine.now().checked_add(self.linger)).flatten();
        let step = |engine: &mut Engine| {
            engine.disarm(Sleeper::Library);
            let busy = engine.progress(true);
            engine.protocol.tidy();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(engine.now()));
            let over = left == Some(Duration::ZERO) || engine.protocol.is_settled();
            (!over).then(|| (!busy && engine.arm(Sleeper::Library), left))
        };
        while let Some((armed, left)) = self.enter(step).flatten() {
            if armed {
                self.sleep(left);
            }
        }
    }
}

impl Owner<Shared> {
    pub(crate) fn spawn_thread(&mut self) -> io::Result<()> {
        let (core, (running, done)) = (self.core.clone(), mpsc::channel());
        let handle = thread::Builder::new().name("ucp-progress".into()).spawn(move || {
            super::thread::run(&core);
            drop((core, running));
        })?;
        let thread = handle.thread().clone();
        self.thread = Some((handle, Mutex::new(done)));
        self.enter(|engine| {
            (engine.waiters.thread, engine.protocol.has_thread) = (Some(thread), true)
        });
        Ok(())
    }
}

impl<M: Parts> Deref for Owner<M> {
    type Target = Core<M>;

    #[inline(always)]
    fn deref(&self) -> &Core<M> {
        &self.core
    }
}

impl<M: Parts> Drop for Owner<M> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Descriptors and shared memory are still the parent's, and the thread is not here.
            return std::mem::forget((self.core.clone(), self.thread.take()));
        }
        if let Some((progress, done)) = self.thread.take() {
            self.enter(|engine| {
                engine.waiters.stopping = true;
                engine.rouse(Sleeper::Library);
            });
            progress.thread().unpark();
            // The thread may be running a waker that held the last handle, or one that is waiting for
            // a lock of this thread's. It then ends by itself.
            if progress.thread().id() != thread::current().id()
                && done.into_inner().recv_timeout(JOIN_PATIENCE) != Err(RecvTimeoutError::Timeout)
            {
                // If it panicked, the hook has said so.
                let _ = progress.join();
            }
        }
        self.enter(|engine| engine.protocol.close_port());
        self.linger();
        self.enter(|engine| engine.protocol.shut_down());
    }
}

const JOIN_PATIENCE: Duration = Duration::from_secs(1);
