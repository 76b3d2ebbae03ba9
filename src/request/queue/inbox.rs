//! How a queue learns which of its requests have ended, from whichever thread ends them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use crate::engine::News;

#[derive(Default)]
pub(super) struct Inbox {
    shared: Arc<Shared>,
    /// For each place, the waker that reports it. They are kept, so that a push allocates nothing.
    reporters: Vec<Waker>,
    /// The list that changes places with the shared one.
    taken: Vec<usize>,
}

/// The flags change only under the lock, and save taking it.
#[derive(Default)]
struct Shared {
    reports: Mutex<Reports>,
    has_places: AtomicBool,
    has_listener: AtomicBool,
}

#[derive(Default)]
struct Reports {
    places: Vec<usize>,
    listener: Option<Waker>,
}

struct Reporter {
    shared: Arc<Shared>,
    place: usize,
}

impl Inbox {
    pub fn reporter(&mut self, place: usize) -> Waker {
        let new = |place| Waker::from(Arc::new(Reporter { shared: self.shared.clone(), place }));
        self.reporters.extend((self.reporters.len()..=place).map(new));
        self.reporters[place].clone()
    }

    /// The places that have been reported, which the caller must drain, and every place's reporter.
    pub fn take(&mut self) -> Option<(&mut Vec<usize>, &[Waker])> {
        self.has_come().then(|| {
            let mut reports = self.shared.reports.lock();
            std::mem::swap(&mut reports.places, &mut self.taken);
            self.shared.has_places.store(false, Relaxed);
            (&mut self.taken, &self.reporters[..])
        })
    }

    /// Tells of a request that needs no report.
    pub fn wake_listener(&self) {
        if self.shared.has_listener.load(Relaxed) {
            self.shared.report(None);
        }
    }
}

impl News for Inbox {
    fn has_come(&self) -> bool {
        self.shared.has_places.load(Relaxed)
    }

    fn listen(&self, waker: &Waker) -> bool {
        // Cloning and dropping a waker are user code, so both are done outside the lock.
        let mut spare = Some(waker.clone());
        let mut reports = self.shared.reports.lock();
        let listens = reports.places.is_empty();
        if listens {
            std::mem::swap(&mut reports.listener, &mut spare);
            self.shared.has_listener.store(true, Relaxed);
        }
        drop(reports);
        listens
    }
}

impl Shared {
    fn report(&self, place: Option<usize>) {
        let mut reports = self.reports.lock();
        reports.places.extend(place);
        self.has_places.store(!reports.places.is_empty(), Relaxed);
        self.has_listener.store(false, Relaxed);
        let listener = reports.listener.take();
        drop(reports);
        if let Some(listener) = listener {
            listener.wake();
        }
    }
}

impl Wake for Reporter {
    fn wake(self: Arc<Self>) {
        self.shared.report(Some(self.place));
    }
}
