//! Opens a lane. The offer lists the listening side's ways. The answer picks one, and it and the
//! reply each describe one end.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::{fs, io};

use bytes::{Buf, BufMut};
use ucp_transport::{Lane, Opening, malformed};

use crate::lane::FabricLane;
use crate::ofi::{Info, Scope};
use crate::profile::{Profile, Reads};
use crate::rail::FabricRail;
use crate::station::Seat;
use crate::ways::Ways;

type Started = (Box<dyn Opening>, Vec<u8>);
type Finished = io::Result<(Box<dyn Lane>, Vec<u8>)>;

/// A way, as an offer describes it.
#[derive(PartialEq, Eq)]
struct Listing {
    /// What both ends must have in common.
    kind: Vec<u8>,
    network: Vec<u8>,
}

impl Listing {
    fn of(info: &Info) -> Self {
        let Info { provider, address_format, scope, .. } = info;
        let reach = if *scope == Scope::Host { "host" } else { "world" };
        let kind = format!("{provider} {address_format} {} {reach}", Profile::of(info).slot);
        Self { kind: kind.into(), network: info.network.clone().into() }
    }
}

pub(crate) fn offer(ways: &Arc<Ways>) -> Started {
    let mut offer = host();
    for Listing { kind, network } in ways.infos.iter().take(256).map(Listing::of) {
        let entry = [&[0], &kind[..], &[0], &network].concat();
        if offer.len() + entry.len() > MAX_OFFER {
            break;
        }
        offer.extend(entry);
    }
    (Box::new(Offered(ways.clone())), offer)
}

pub(crate) fn answer(ways: &Ways, offer: &[u8], attempt: usize) -> io::Result<Started> {
    let mut fields = offer.split(|byte| *byte == 0).map(<[u8]>::to_vec);
    let (own_host, their_host) = (host(), fields.next().unwrap_or_default());
    let is_local = !own_host.is_empty() && own_host == their_host;
    let listing = || Some(Listing { kind: fields.next()?, network: fields.next()? });
    let theirs: Vec<_> = std::iter::from_fn(listing).take(256).collect();
    // A way that cannot be opened here is no reason to give up the others.
    let mut failure = None;
    let mut open = |(ours, theirs)| {
        let seat = ways.station(ours).and_then(Seat::new);
        Some((seat.map_err(|error| _ = failure.get_or_insert(error)).ok()?, ours, theirs))
    };
    let Some((seat, ours, theirs)) =
        pairs(&ways.infos, &theirs, is_local).skip(attempt).find_map(&mut open)
    else {
        return Err(failure.unwrap_or_else(|| {
            io::Error::other(match attempt {
                0 => "the two sides have no libfabric provider in common that reaches the other",
                _ => "there is no other way",
            })
        }));
    };
    let info = &ways.infos[ours];
    // EFA leaves peers under one kernel to the shm provider.
    let [own_boot, their_boot] = [&own_host, &their_host].map(|it| it.get(..BOOT_ID));
    let is_remote = own_boot.zip(their_boot).is_some_and(|(own, theirs)| own != theirs);
    let reads = is_remote || Profile::of(info).reads != Some(Reads::Efa);
    let end = End { seat, name: format!("{}/{}", info.provider, info.device), reads };
    let answer = [vec![theirs as u8], end.describe()].concat();
    Ok((Box::new(end), answer))
}

/// The indexes of the ways that fit, on this side and on the peer's. They are in the order of the
/// providers; within one, those that stay on this host come first, and then those on one network.
fn pairs(
    ours: &[Info],
    theirs: &[Listing],
    is_local: bool,
) -> impl Iterator<Item = (usize, usize)> {
    let mut pairs = Vec::new();
    for (i, info) in ours.iter().enumerate().filter(|(_, it)| is_local || it.scope != Scope::Host) {
        let (own, rank) =
            (Listing::of(info), ours.iter().position(|it| it.provider == info.provider));
        for (j, listing) in theirs.iter().enumerate().filter(|(_, it)| it.kind == own.kind) {
            pairs.push(((rank, info.scope != Scope::Host, listing.network != own.network), i, j));
        }
    }
    pairs.sort();
    pairs.into_iter().map(|(_, i, j)| (i, j))
}

/// Equal for processes that have the same loopback interface. Empty without `/proc`.
fn host() -> Vec<u8> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let host = |boot: Vec<u8>| {
        Ok([&boot, fs::read_link("/proc/thread-self/ns/net")?.as_os_str().as_bytes()].concat())
    };
    boot.and_then(host).unwrap_or_default()
}

struct Offered(Arc<Ways>);

impl Opening for Offered {
    fn finish(self: Box<Self>, mut answer: &[u8]) -> Finished {
        let way = usize::from(answer.try_get_u8().map_err(|_| bad())?);
        let info = self.0.infos.get(way).ok_or_else(bad)?;
        let seat = Seat::new(self.0.station(way)?)?;
        let mut end = End { seat, name: format!("{}/{}", info.provider, info.device), reads: true };
        let rail = end.connect(answer, false)?;
        let reply = end.describe();
        Ok((Box::new(FabricLane::new(end.seat, rail)), reply))
    }
}

struct End {
    seat: Seat,
    /// Of the provider and the device.
    name: String,
    /// Whether the lane may have a rail.
    reads: bool,
}

impl End {
    fn describe(&self) -> Vec<u8> {
        let mut bytes = vec![u8::from(self.reads && self.seat.station.lock().reader.is_some())];
        self.seat.with(|channel, common| {
            bytes.put_u64_le(channel.name);
            bytes.put_slice(common.post.name());
        });
        bytes
    }

    fn connect(&mut self, mut peer: &[u8], probes: bool) -> io::Result<Option<FabricRail>> {
        self.reads &= peer.try_get_u8().map_err(|_| bad())? != 0;
        let name = peer.try_get_u64_le().map_err(|_| bad())?;
        self.seat.with(|channel, common| {
            common.post.route_to(peer).map(|route| channel.connect(route, name, probes, common))
        })?;
        Ok(self.reads.then(|| FabricRail::new(&self.seat.station, peer, &self.name)).flatten())
    }
}

impl Opening for End {
    fn finish(mut self: Box<Self>, reply: &[u8]) -> Finished {
        let rail = self.connect(reply, true)?;
        Ok((Box::new(FabricLane::new(self.seat, rail)), Vec::new()))
    }
}

fn bad() -> io::Error {
    malformed("a bad description of its fabric endpoint")
}

/// Its length, at the start of a host's name.
const BOOT_ID: usize = 36;
/// It must fit in a handshake's payload of 1 KiB, after the transport's name.
const MAX_OFFER: usize = 1000;
