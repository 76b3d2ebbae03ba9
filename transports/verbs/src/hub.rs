//! One worker's stations, and the handles by which lanes and rails reach their queue pairs.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use ucp_transport::{Epoll, Token, Wake};

use crate::ibv::Context;
use crate::station::{Common, Counts, Member, Station};

/// Its lock is only ever taken under the worker's, so nobody waits for it.
pub(crate) struct Hub {
    epoll: Arc<Epoll>,
    stations: Slab<Station>,
    events: Vec<Wake>,
    /// Those of the stations that have gone.
    counts: Counts,
}

/// Owns a queue pair in a station. Dropping it waits until the device has let go of all its work.
pub(crate) struct Seat<T: Member> {
    hub: Arc<Mutex<Hub>>,
    station: usize,
    number: u32,
    member: PhantomData<T>,
}

impl Hub {
    pub fn new(epoll: Arc<Epoll>) -> Self {
        Self { epoll, stations: Slab::new(), events: Vec::new(), counts: Counts::default() }
    }

    #[inline]
    pub fn poll(&mut self, thorough: bool, wakes: &mut Vec<Wake>) {
        if thorough {
            self.epoll.poll(&mut self.events);
            for event in self.events.drain(..) {
                if let Some(station) = self.stations.get_mut((event.token.0 >> 1) as usize) {
                    if event.token.0 & 1 == 0 {
                        station.take_completion_events()
                    } else {
                        station.take_events()
                    }
                }
            }
        }
        for (_, station) in &mut self.stations {
            if station.common.alarms.has_rung() {
                station.take_events();
            }
            station.poll();
            wakes.append(&mut station.common.wakes);
        }
    }

    pub fn arm(&mut self) -> bool {
        self.stations.iter_mut().all(|(_, station)| station.arm())
    }

    pub fn counts(&self) -> [(&'static str, u64); 6] {
        let mut counts = self.counts;
        self.stations.iter().for_each(|(_, station)| counts.add(&station.common.all_counts()));
        counts.named()
    }

    fn station_for(&mut self, context: &Arc<Context>, entries: usize) -> io::Result<usize> {
        let fits = |it: &Station| Arc::ptr_eq(&it.common.context, context) && it.has_room(entries);
        if let Some((key, _)) = self.stations.iter().find(|(_, station)| fits(station)) {
            return Ok(key);
        }
        let key = self.stations.insert(Station::new(context)?);
        let mut descriptors = self.stations[key].descriptors().into_iter().enumerate();
        let watched = descriptors.try_for_each(|(index, descriptor)| {
            let token = Token((key as u64) << 1 | u64::from(index > 0));
            self.epoll.watch(descriptor, token, Epoll::READABLE)
        });
        drop(descriptors);
        watched.map(|()| key).inspect_err(|_| self.remove_if_empty(key))
    }

    fn remove_if_empty(&mut self, key: usize) {
        if self.stations[key].is_empty() {
            let station = self.stations.remove(key);
            station.descriptors().into_iter().for_each(|descriptor| self.epoll.forget(descriptor));
            self.counts.add(&station.common.all_counts());
        }
    }
}

impl<T: Member> Seat<T> {
    pub fn new(
        hub: &Arc<Mutex<Hub>>,
        context: &Arc<Context>,
        create: impl FnOnce(&mut Common) -> io::Result<T>,
    ) -> io::Result<Self> {
        let mut locked = hub.lock();
        let station = locked.station_for(context, T::ENTRIES)?;
        let created = create(&mut locked.stations[station].common);
        let member = created.inspect_err(|_| locked.remove_if_empty(station))?;
        let number = locked.stations[station].admit(member);
        Ok(Self { hub: hub.clone(), station, number, member: PhantomData })
    }

    pub fn hub(&self) -> &Arc<Mutex<Hub>> {
        &self.hub
    }

    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut T, &mut Common) -> R) -> R {
        self.with_news(|_| false, work)
    }

    /// The same, after taking the station's completions if the member `needs` them.
    #[inline]
    pub fn with_news<R>(
        &self,
        needs: impl FnOnce(&T) -> bool,
        work: impl FnOnce(&mut T, &mut Common) -> R,
    ) -> R {
        let station = &mut self.hub.lock().stations[self.station];
        let (member, common) = station.member(self.number);
        if !needs(member) {
            return work(member, common);
        }
        station.poll();
        let (member, common) = station.member(self.number);
        work(member, common)
    }
}

impl<T: Member> Drop for Seat<T> {
    fn drop(&mut self) {
        let mut hub = self.hub.lock();
        let (station, start) = (&mut hub.stations[self.station], Instant::now());
        let (member, common) = station.member::<T>(self.number);
        member.halt(common);
        // The device flushes by itself, whatever the network does. Destroying the queue pair first
        // would lose receive buffers, and crashes the kernel under soft-RoCE.
        while !station.member::<T>(self.number).0.is_drained() && start.elapsed() < WEDGED {
            std::thread::yield_now();
            station.poll();
        }
        // Destroying it also removes its completions, and with them its receive buffers.
        station.poll_all();
        station.dismiss::<T>(self.number);
        hub.remove_if_empty(self.station);
    }
}

/// A device that takes this long to flush has stopped working, and the kernel must deal with it.
const WEDGED: Duration = Duration::from_secs(5);
