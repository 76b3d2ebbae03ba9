//! Opens a lane. The offer is the random name of an abstract Unix socket that lives only this long.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use ucp_transport::{Lane, Opening, malformed};

use crate::Home;
use crate::channel::{Channel, Note};
use crate::lane::{Link, ShmLane};
use crate::remote::Remote;
use crate::segment::{Doorbell, Segment};

type Started = io::Result<(Box<dyn Opening>, Vec<u8>)>;
type Finished = io::Result<(Box<dyn Lane>, Vec<u8>)>;

pub(crate) fn offer(home: Arc<Home>) -> Started {
    let mut name = [0; 16];
    getrandom::fill(&mut name).map_err(io::Error::other)?;
    let listener = socket()?;
    net::bind(&listener, &address(name)?)?;
    net::listen(&listener, BACKLOG)?;
    Ok((Box::new(Offered { listener, home }), name.to_vec()))
}

pub(crate) fn answer(offer: &[u8], home: impl FnOnce() -> io::Result<Arc<Home>>) -> Started {
    let name = offer.try_into().map_err(|_| malformed("an offer of the wrong length"))?;
    let channel = Channel(socket()?);
    net::connect(&channel, &address(name)?).map_err(|error| match error {
        Errno::CONNREFUSED => io::Error::other("the peer is on another host or network namespace"),
        other => other.into(),
    })?;
    if !is_same_user(&channel)? {
        return Err(io::Error::other("the peer runs as another user"));
    }
    let home = home()?;
    let (segment, segment_fd) = Segment::create()?;
    greet(&channel, &home, &segment, Some(segment_fd.as_fd()))?;
    Ok((Box::new(Answered { channel, segment, home }), Vec::new()))
}

struct Offered {
    listener: OwnedFd,
    home: Arc<Home>,
}

impl Opening for Offered {
    fn finish(self: Box<Self>, _: &[u8]) -> Finished {
        // Anyone can connect to an abstract socket. The peer did before it answered.
        for stranger in 0..=BACKLOG {
            let channel = match net::accept_with(&self.listener, FLAGS) {
                Err(Errno::AGAIN) if stranger > 0 => break,
                accepted => Channel(accepted?),
            };
            if is_same_user(&channel)? {
                let mut greeting = Greeting::receive(&channel)?;
                let segment = Segment::open(&greeting.next_fd()?)?;
                greet(&channel, &self.home, &segment, None)?;
                return greeting.into_lane(channel, segment, self.home);
            }
        }
        Err(io::Error::other("the peer runs as another user"))
    }
}

struct Answered {
    channel: Channel,
    segment: Segment,
    home: Arc<Home>,
}

impl Opening for Answered {
    fn finish(self: Box<Self>, _: &[u8]) -> Finished {
        Greeting::receive(&self.channel)?.into_lane(self.channel, self.segment, self.home)
    }
}

fn greet(
    channel: &Channel,
    home: &Home,
    segment: &Segment,
    segment_fd: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let cookie = &segment.own().cookie;
    cookie.store(getrandom::u64().map_err(io::Error::other)?, Relaxed);
    // A pidfd made here names this process in any PID namespace. Some sandboxes deny the call, and
    // then the socket alone reports an exit.
    let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
    let fds = [segment_fd, Some(home.doorbell_fd.as_fd()), process.as_ref().map(AsFd::as_fd)];
    let cookie_address = cookie.as_ptr().addr() as u64;
    let hello = Note::Hello { asymmetric: home.asymmetric, cookie_address };
    channel.send(hello, &fds.into_iter().flatten().collect::<Vec<_>>())
}

struct Greeting {
    asymmetric: bool,
    cookie_address: u64,
    fds: std::vec::IntoIter<OwnedFd>,
}

impl Greeting {
    fn receive(channel: &Channel) -> io::Result<Self> {
        let Some((Note::Hello { asymmetric, cookie_address }, fds)) = channel.receive()? else {
            return Err(malformed("no greeting on the lane's socket"));
        };
        Ok(Self { asymmetric, cookie_address, fds: fds?.into_iter() })
    }

    fn next_fd(&mut self) -> io::Result<OwnedFd> {
        self.fds.next().ok_or_else(|| malformed("a greeting without its descriptors"))
    }

    fn into_lane(mut self, channel: Channel, segment: Segment, home: Arc<Home>) -> Finished {
        let doorbell = Doorbell::open(&self.next_fd()?)?;
        let remote = Remote::new(credentials(&channel)?.pid, self.cookie_address, &segment);
        let asymmetric = self.asymmetric && home.asymmetric;
        let link = Link { segment, channel, process: self.fds.next(), asymmetric };
        Ok((Box::new(ShmLane::new(link, remote, doorbell, home)), Vec::new()))
    }
}

fn is_same_user(channel: &Channel) -> io::Result<bool> {
    let uid = credentials(channel)?.uid;
    Ok(uid == geteuid().as_raw() && !may_be_anyone(uid))
}

/// In a user namespace, every user that it does not map has one and the same id.
fn may_be_anyone(uid: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let maps_all = || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534) == uid && !maps_all()
}

/// rustix's form of this call cannot hold the pid 0, which a peer in another PID namespace has.
fn credentials(channel: &Channel) -> io::Result<nix::libc::ucred> {
    let found = nix::sys::socket::getsockopt(channel, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok(found.into())
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// The prefix keeps a peer from pointing this process at some other program's socket.
fn address(name: [u8; 16]) -> io::Result<SocketAddrUnix> {
    let name = format!("ucp-rs/{:032x}", u128::from_le_bytes(name));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 8;
