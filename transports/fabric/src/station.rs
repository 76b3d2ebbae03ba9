//! What a worker's lanes on one device share.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use ucp_transport::{Device, Token, Wake};

use crate::channel::{Channel, PLACES};
use crate::ofi::{Domain, Info, Rest};
use crate::post::{Event, Post};
use crate::profile::{Profile, Reads};
use crate::reader::Reader;

pub(crate) struct Station {
    /// Before the post, whose buffers it uses.
    pub reader: Option<Reader>,
    channels: Slab<Channel>,
    pub common: Common,
    device: Arc<dyn Device>,
    completions: u64,
    has_failed: bool,
}

/// The part of a station that its channels and its reader use.
pub(crate) struct Common {
    pub post: Post,
    pub profile: Profile,
    pub is_ordered: bool,
    /// How long something may be missing.
    pub patience: Duration,
    /// By name: the channels that the provider has refused, and those that miss a segment.
    pub retries: Vec<u64>,
    pub overdue: Vec<u64>,
    pub sends: u64,
    wakes: Vec<Wake>,
}

/// Owns a channel in a station.
pub(crate) struct Seat {
    pub station: Arc<Mutex<Station>>,
    place: usize,
}

impl Common {
    #[inline]
    pub fn wake(&mut self, token: Option<Token>) {
        if let Some(token) = token
            && self.wakes.last().is_none_or(|last| last.token != token)
        {
            self.wakes.push(Wake { token, hint: 0 });
        }
    }
}

impl Station {
    pub fn open(info: &Info, epoll: &Arc<OwnedFd>, patience: Duration) -> io::Result<Self> {
        let (domain, profile) = (Domain::open(info)?, Profile::of(info));
        let mut post = Post::open(&domain, profile.slot, epoll)?;
        let reads = profile.reads.filter(|it| *it != Reads::Efa || post.efa_reads_with_device());
        let reader = reads.map(|_| Reader::new(domain, &post.registry, epoll.clone()));
        Ok(Self {
            reader: reader.transpose()?,
            channels: Slab::new(),
            device: Arc::new(post.registry.clone()),
            common: Common {
                post,
                profile,
                is_ordered: info.ordered,
                patience,
                retries: Vec::new(),
                overdue: Vec::new(),
                sends: 0,
                wakes: Vec::new(),
            },
            completions: 0,
            has_failed: false,
        })
    }

    /// Whether new lanes need another.
    pub fn is_spent(&mut self) -> bool {
        let orphaned = || self.channels.iter().map(|(_, it)| it.orphaned_sends()).sum();
        self.has_failed || self.common.post.is_worn(orphaned)
    }

    pub fn has_lanes(&self) -> bool {
        self.channels.iter().any(|(_, it)| !it.is_orphan())
            || self.reader.as_ref().is_some_and(Reader::has_rails)
    }

    /// With which memory is registered, if the station reads.
    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.reader.as_ref().map(|_| self.device.clone())
    }

    /// A count that stands while nothing happens.
    pub fn activity(&self) -> u64 {
        self.completions + self.common.sends + self.reader.as_ref().map_or(0, |it| it.reads)
    }

    /// Those that [`COUNTS`] names.
    pub fn counts(&self) -> [u64; COUNTS.len()] {
        let Common { post, sends, .. } = &self.common;
        let (reads, zero_copy) = self.reader.as_ref().map_or((0, 0), |it| (it.reads, it.zero_copy));
        let copied = post.sends.copied + post.receives.copied;
        [sends + reads, self.completions, copied, zero_copy, post.registry.made()]
    }

    /// A thorough turn has the time that has passed since the last one.
    #[inline]
    pub fn turn(&mut self, step: Option<Duration>, wakes: &mut Vec<Wake>) {
        if step.is_some() || !self.channels.is_empty() {
            self.poll();
        }
        if let Some(reader) = self.reader.as_mut().filter(|it| step.is_some() || it.is_busy()) {
            reader.tend(step.unwrap_or_default(), &mut self.common);
        }
        if let Some(step) = step {
            for name in std::mem::take(&mut self.common.overdue) {
                if find(&mut self.channels, name).is_some_and(|it| it.wait(step, &mut self.common))
                {
                    self.common.overdue.push(name);
                }
            }
        }
        if !self.common.wakes.is_empty() {
            wakes.append(&mut self.common.wakes);
        }
    }

    /// Deals with one batch of completions, and returns whether there was any.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let polled =
            !self.has_failed && self.common.post.poll().unwrap_or_else(|it| self.fail(&it));
        if polled {
            self.complete();
        }
        if !self.common.retries.is_empty() {
            self.retry();
        }
        polled
    }

    fn complete(&mut self) {
        while let Some(event) = self.common.post.take() {
            self.completions += 1;
            let (channels, common) = (&mut self.channels, &mut self.common);
            match event {
                Event::Arrived(trailer, segment) => match find(channels, trailer.lane) {
                    Some(channel) => channel.receive(&trailer, segment, common),
                    None => _ = segment.map(|it| it.free(&mut common.post.receives)),
                },
                Event::Sent(place, error) => {
                    channels[place].complete(error, common);
                    self.remove_if_done(place);
                }
                Event::Trouble => channels.iter_mut().for_each(|(_, it)| it.ask(common)),
            }
        }
    }

    #[inline(never)]
    fn retry(&mut self) {
        let count = self.common.retries.len();
        for index in 0..count {
            if let Some(channel) = find(&mut self.channels, self.common.retries[index]) {
                channel.retry(&mut self.common);
            }
        }
        self.common.retries.drain(..count);
    }

    pub fn arm(&mut self) -> Rest {
        // A provider may be holding work for which no descriptor will become readable.
        let is_busy = self.poll();
        let reader = self.reader.as_mut().map_or(Rest::Sleep, |it| it.arm(&mut self.common));
        let Common { post, retries, overdue, wakes, .. } = &mut self.common;
        if is_busy || !wakes.is_empty() {
            return Rest::None;
        }
        let must_nap = !retries.is_empty() || !overdue.is_empty();
        match if self.has_failed { Rest::Sleep } else { post.arm() }.max(reader) {
            Rest::Nap if !self.has_lanes() => Rest::Sleep,
            Rest::Sleep if must_nap => Rest::Nap,
            rest => rest,
        }
    }

    #[inline]
    fn remove_if_done(&mut self, place: usize) {
        if self.channels[place].is_orphan() && self.channels[place].is_idle() {
            self.channels.remove(place).leave(&mut self.common);
        }
    }

    #[cold]
    fn fail(&mut self, error: &io::Error) -> bool {
        self.has_failed = true;
        self.common.post.stop_waking();
        for (_, channel) in &mut self.channels {
            channel.fail(io::Error::other(error.to_string()), &mut self.common);
        }
        false
    }
}

#[inline]
fn find(channels: &mut Slab<Channel>, name: u64) -> Option<&mut Channel> {
    channels.get_mut(Channel::place(name)).filter(|it| it.name == name && !it.is_orphan())
}

impl Seat {
    pub fn new(station: Arc<Mutex<Station>>) -> io::Result<Self> {
        let secret = getrandom::u64().map_err(io::Error::other)? / PLACES * PLACES;
        let mut locked = station.lock();
        let place = locked.channels.vacant_key();
        if place as u64 >= PLACES {
            return Err(io::Error::other("the device has a million endpoints of this worker's"));
        }
        locked.channels.insert(Channel::new(secret + place as u64));
        drop(locked);
        Ok(Self { station, place })
    }

    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut Channel, &mut Common) -> R) -> R {
        self.with_news(|_, _| false, work)
    }

    /// The same, after taking the station's completions if the channel `needs` them.
    #[inline]
    pub fn with_news<R>(
        &self,
        needs: impl FnOnce(&mut Channel, &mut Common) -> bool,
        work: impl FnOnce(&mut Channel, &mut Common) -> R,
    ) -> R {
        let station = &mut *self.station.lock();
        if needs(&mut station.channels[self.place], &mut station.common) {
            // A failure is reported only after all that has arrived, which others' messages may hide.
            let is_hiding = |it: &Channel| it.has_failed() && it.is_empty();
            (0..LAST_LOOKS).all(|_| station.poll() && is_hiding(&station.channels[self.place]));
        }
        work(&mut station.channels[self.place], &mut station.common)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let station = &mut *self.station.lock();
        station.channels[self.place].orphan(&mut station.common);
        station.remove_if_done(self.place);
    }
}

const LAST_LOOKS: usize = 1024;

pub(crate) const COUNTS: [&str; 5] =
    ["work_requests", "completions", "copied_bytes", "zero_copy_bytes", "registrations"];
