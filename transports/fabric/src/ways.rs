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

/// Its locks, and its stations', are only ever taken under the worker's, so nobody waits for them.
pub(crate) struct Ways {
    /// Best first.
    pub infos: Vec<Info>,
    /// A station stays for as long as the worker, since memory is registered with it.
    stations: Mutex<Vec<Option<Arc<Mutex<Station>>>>>,
    changed: AtomicBool,
    epoll: Arc<OwnedFd>,
    patience: Duration,
}

impl Ways {
    pub fn new(infos: Vec<Info>, epoll: Arc<OwnedFd>, patience: Duration) -> Self {
        let stations = Mutex::new(vec![None; infos.len()]);
        Self { infos, stations, changed: AtomicBool::new(false), epoll, patience }
    }

    /// Opens it if need be, or in place of one that has failed.
    pub fn station(&self, way: usize) -> io::Result<Arc<Mutex<Station>>> {
        let (place, info) = (&mut self.stations.lock()[way], &self.infos[way]);
        if let Some(station) = place.as_ref().filter(|it| !it.lock().has_failed()) {
            return Ok(station.clone());
        }
        check_descriptors::<14>()?;
        let station = Station::open(info, &self.epoll, self.patience).map_err(|error| {
            io::Error::new(error.kind(), format!("{} on {}: {error}", info.provider, info.device))
        })?;
        self.changed.store(true, Relaxed);
        Ok(place.insert(Arc::new(Mutex::new(station))).clone())
    }

    /// The open ones, if they are not those of the last call.
    #[inline]
    pub fn changed_stations(&self) -> Option<Vec<Arc<Mutex<Station>>>> {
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
        let counts: Vec<_> = self.open().iter().map(|station| station.lock().counts()).collect();
        let sum = |index: usize| counts.iter().map(|it| it[index]).sum();
        COUNTS.into_iter().enumerate().map(|(index, name)| (name, sum(index))).collect()
    }

    fn open(&self) -> Vec<Arc<Mutex<Station>>> {
        self.stations.lock().iter().flatten().cloned().collect()
    }
}
