//! The ways that a worker may use, each with its station once a lane has needed that.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use ucp_transport::{Device, check_descriptors};

use crate::ofi::Info;
use crate::profile::Profile;
use crate::station::{COUNTS, Station};

type Shared = Arc<Mutex<Station>>;

/// Its locks, and its stations', are only ever taken under the worker's, so nobody waits for them.
pub(crate) struct Ways {
    /// Best first.
    pub infos: Vec<Info>,
    /// A station stays although it has no lane, since memory is registered with it.
    stations: Mutex<Vec<Option<Shared>>>,
    /// Those that have been replaced.
    spent: Mutex<Vec<Shared>>,
    /// The counts of those that have gone.
    past: Mutex<[u64; COUNTS.len()]>,
    changed: AtomicBool,
    epoll: Arc<OwnedFd>,
    patience: Duration,
}

impl Ways {
    pub fn new(infos: Vec<Info>, epoll: Arc<OwnedFd>, patience: Duration) -> Self {
        let stations = Mutex::new(vec![None; infos.len()]);
        let (spent, past, changed) = <_>::default();
        Self { infos, stations, spent, past, changed, epoll, patience }
    }

    /// Opens it if need be, or in place of one that is spent.
    pub fn station(&self, way: usize) -> io::Result<Shared> {
        let (place, info) = (&mut self.stations.lock()[way], &self.infos[way]);
        if let Some(station) = place.as_ref().filter(|it| !it.lock().is_spent()) {
            return Ok(station.clone());
        }
        check_descriptors::<14>()?;
        let station = Station::open(info, &self.epoll, self.patience).map_err(|error| {
            io::Error::new(error.kind(), format!("{} on {}: {error}", info.provider, info.device))
        })?;
        self.changed.store(true, Relaxed);
        let station = Arc::new(Mutex::new(station));
        self.spent.lock().extend(place.replace(station.clone()));
        Ok(station)
    }

    /// Lets go of those that have been replaced, once their last lane has gone.
    pub fn prune(&self) {
        for gone in self.spent.lock().extract_if(.., |it| !it.lock().has_lanes()) {
            add(&mut self.past.lock(), &gone);
            self.changed.store(true, Relaxed);
        }
    }

    /// The open ones, if they are not those of the last call.
    #[inline]
    pub fn changed_stations(&self) -> Option<Vec<Shared>> {
        (self.changed.load(Relaxed) && self.changed.swap(false, Relaxed)).then(|| self.open())
    }

    /// Those of the open stations that read, or before any is open, the best one's.
    pub fn devices(&self) -> io::Result<Vec<Arc<dyn Device>>> {
        if self.open().is_empty() && Profile::of(&self.infos[0]).reads.is_some() {
            self.station(0)?;
        }
        Ok(self.open().iter().filter_map(|station| station.lock().device()).collect())
    }

    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        let mut sums = *self.past.lock();
        self.open().iter().for_each(|station| add(&mut sums, station));
        COUNTS.into_iter().zip(sums).collect()
    }

    fn open(&self) -> Vec<Shared> {
        self.stations.lock().iter().flatten().chain(&*self.spent.lock()).cloned().collect()
    }
}

fn add(sums: &mut [u64; COUNTS.len()], station: &Shared) {
    sums.iter_mut().zip(station.lock().counts()).for_each(|(sum, count)| *sum += count);
}
