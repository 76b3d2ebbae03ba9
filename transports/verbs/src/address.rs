//! The addresses of ports, and which of them make the best paths to a peer's.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};

use bytes::{Buf, BufMut};

use crate::ibv::sys::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2};

/// What a peer must know to reach a port.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub kind: Kind,
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub partition: u16,
    /// The packet size is 128 times two to this power.
    pub mtu: u8,
    pub reads: u8,
    /// Whether packets need a global route header.
    pub needs_route: bool,
    /// In tenths of a Gb/s.
    pub speed: u16,
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    InfiniBand,
    RoceV2,
    RoceV1,
}

/// An address of this side's, with its place in the port's tables.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub address: Address,
    pub gid_index: u8,
    pub partition_index: u16,
}

/// An address, and a number that is the same for all of one port's.
pub(crate) type Listing = (usize, Address);

impl Kind {
    pub fn of(gid_type: u32) -> Option<Self> {
        match gid_type {
            IBV_GID_TYPE_IB => Some(Self::InfiniBand),
            IBV_GID_TYPE_ROCE_V2 => Some(Self::RoceV2),
            IBV_GID_TYPE_ROCE_V1 => Some(Self::RoceV1),
            _ => None,
        }
    }
}

impl Address {
    pub fn write(&self, to: &mut Vec<u8>) {
        to.put_slice(&[self.kind as u8, self.mtu, self.reads, self.needs_route.into()]);
        to.put_u128(self.gid.to_bits());
        for word in [self.lid, self.partition, self.speed] {
            to.put_u16_le(word);
        }
    }

    pub fn read(from: &mut &[u8]) -> Option<Self> {
        let kinds = [Kind::InfiniBand, Kind::RoceV2, Kind::RoceV1];
        Some(Self {
            kind: *kinds.get(usize::from(from.try_get_u8().ok()?))?,
            mtu: from.try_get_u8().ok().filter(|mtu| (1..=5).contains(mtu))?,
            reads: from.try_get_u8().ok().filter(|reads| *reads > 0)?,
            needs_route: from.try_get_u8().ok()? != 0,
            gid: from.try_get_u128().ok()?.into(),
            lid: from.try_get_u16_le().ok()?,
            partition: from.try_get_u16_le().ok()?,
            speed: from.try_get_u16_le().ok()?,
        })
    }

    /// Lower is better: routable before link-local, and full members of a partition first.
    pub fn preference(&self) -> impl Ord + use<> {
        (self.kind, self.scope(), Reverse(self.partition))
    }

    /// Whether a path between the two could exist.
    pub fn fits(&self, other: &Self) -> bool {
        let partitions = (self.partition ^ other.partition) & !FULL_MEMBER == 0
            && (self.partition | other.partition) & FULL_MEMBER != 0;
        let network = match self.kind {
            Kind::InfiniBand => self.common_prefix(other) >= 64,
            Kind::RoceV1 | Kind::RoceV2 => self.scope() == other.scope(),
        };
        self.kind == other.kind && partitions && network
    }

    fn scope(&self) -> u8 {
        match self.gid.to_canonical() {
            IpAddr::V4(_) => 0,
            IpAddr::V6(gid) => 1 + u8::from(gid.is_unicast_link_local()),
        }
    }

    fn common_prefix(&self, other: &Self) -> u32 {
        (self.gid.to_bits() ^ other.gid.to_bits()).leading_zeros()
    }

    /// The address from which the kernel would send to this one. No packet is sent.
    fn source(&self) -> Option<IpAddr> {
        let ip = (self.kind != Kind::InfiniBand).then(|| self.gid.to_canonical())?;
        let any: IpAddr = if ip.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
        socket.connect(SocketAddr::new(ip, ROCE_PORT)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::InfiniBand => write!(f, "LID {}, partition {:#06x}", self.lid, self.partition),
            Kind::RoceV2 => write!(f, "{} (RoCE v2)", self.gid.to_canonical()),
            Kind::RoceV1 => write!(f, "{} (RoCE v1)", self.gid.to_canonical()),
        }
    }
}

/// The paths for the `attempt`th try, as indices into the two lists. They share no port. The first
/// is the best between two ports that no earlier attempt had first.
///
/// The fastest come first; among those, the ones that the kernel would route; then those whose
/// addresses are most alike, since a rail is usually a subnet.
pub(crate) fn pair(ours: &[Listing], theirs: &[Listing], attempt: usize) -> Vec<(usize, usize)> {
    let mut ranked = Vec::new();
    for (j, (far_port, far)) in theirs.iter().enumerate() {
        let source = far.source();
        for (i, (port, near)) in ours.iter().enumerate().filter(|(_, it)| it.1.fits(far)) {
            let (speed, routed) =
                (near.speed.min(far.speed), source == Some(near.gid.to_canonical()));
            let alike = if near.kind == Kind::InfiniBand { 0 } else { near.common_prefix(far) };
            let rank = (Reverse(speed), !routed, near.preference(), Reverse(alike));
            ranked.push(((rank, port.abs_diff(*far_port)), (*port, *far_port), (i, j), speed));
        }
    }
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    for _ in 0..attempt {
        let tried = ranked.first().map(|best| best.1);
        ranked.retain(|it| Some(it.1) != tried);
    }
    // A much slower rail would only delay the last piece.
    let slowest = ranked.first().map_or(0, |best| best.3 / 4);
    let mut paths = Vec::new();
    while let Some(&(_, (port, far_port), indices, _)) = ranked.first() {
        paths.push(indices);
        ranked.retain(|it| it.1.0 != port && it.1.1 != far_port && it.3 >= slowest);
    }
    paths
}

const FULL_MEMBER: u16 = 0x8000;
const ROCE_PORT: u16 = 4791;
