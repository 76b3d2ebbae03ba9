//! The Unix socket beside a lane, which carries descriptors and wake-ups.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use ucp_transport::malformed;

pub(crate) struct Channel(pub OwnedFd);

/// What one side tells the other.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// The first note. It brings a doorbell, from the connecting side the segment, and a pidfd.
    Hello { asymmetric: bool, cookie_address: u64 },
    /// Look at the ring.
    Wake,
    /// Brings an arena, which tickets will call by this number.
    Arena(u32),
    /// The arena with this number is no more.
    Retired(u32),
}

/// The descriptors that came with a note, or why they did not.
pub(crate) type Descriptors = io::Result<Vec<OwnedFd>>;

impl Channel {
    pub fn send(&self, note: Note, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let (kind, value) = match note {
            Note::Hello { asymmetric, cookie_address } => (u8::from(asymmetric), cookie_address),
            Note::Wake => (2, 0),
            Note::Arena(id) => (3, id.into()),
            Note::Retired(id) => (4, id.into()),
        };
        let mut bytes = [kind; NOTE_LEN];
        bytes[1..].copy_from_slice(&value.to_le_bytes());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next note, if one is waiting. The peer's departure is an error.
    pub fn receive(&self) -> io::Result<Option<(Note, Descriptors)>> {
        let mut bytes = [0; NOTE_LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let received = match net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::CONNRESET) => return Err(departed()),
            other => other?,
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        let [kind, value @ ..] = bytes;
        let value = u64::from_le_bytes(value);
        let note = match (received.bytes, kind) {
            (0, _) => return Err(departed()),
            (NOTE_LEN, 0 | 1) => Note::Hello { asymmetric: kind == 1, cookie_address: value },
            (NOTE_LEN, 2) => Note::Wake,
            (NOTE_LEN, 3) => Note::Arena(value as u32),
            (NOTE_LEN, 4) => Note::Retired(value as u32),
            _ => return Err(malformed("an unknown note on the lane's socket")),
        };
        let lost = received.flags.contains(ReturnFlags::CTRUNC);
        Ok(Some((note, if lost { Err(Errno::MFILE.into()) } else { Ok(fds) })))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn departed() -> io::Error {
    let text = "the peer exited, or dropped the connection without closing it";
    io::Error::new(io::ErrorKind::UnexpectedEof, text)
}

const NOTE_LEN: usize = 9;
const MAX_FDS: usize = 3;
