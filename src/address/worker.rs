//! What a peer needs in order to reach one worker.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::{Error, ErrorKind, Result, WorkerId};

/// The way to one run of one worker, and the right to connect to it, as a plain value.
///
/// [`GenericWorker::address`](crate::GenericWorker::address) makes one. Its bytes and its text
/// (`ucp://` and hex digits) hold a secret, so give them only to those who may connect.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WorkerAddress {
    worker: WorkerId,
    pub(crate) secret: [u8; 16],
    sockets: Vec<SocketAddr>,
}

impl WorkerAddress {
    pub(super) const SCHEME: &str = "ucp://";

    /// The worker that it leads to.
    pub fn worker_id(&self) -> WorkerId {
        self.worker
    }

    /// Where a peer looks for the worker, in that order.
    pub fn socket_addrs(&self) -> &[SocketAddr] {
        &self.sockets
    }

    /// The bytes to send to a peer. There are at most 646.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            [&MAGIC[..], &[VERSION], &self.worker.0.to_le_bytes(), &self.secret].concat();
        bytes.push(self.sockets.len() as u8);
        for socket in &self.sockets {
            match socket.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.extend(socket.port().to_le_bytes());
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let address = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) => Self::parse(rest),
            Some([other, ..]) => {
                let cause =
                    format!("the address is of version {other}, and this library reads {VERSION}");
                return Err(Error::new(ErrorKind::Incompatible, cause).during(READING));
            }
            _ => None,
        };
        address.ok_or_else(|| malformed(bytes.len(), "bytes"))
    }

    /// Keeps as many of `sockets` as there is room for.
    pub(crate) fn new(worker: WorkerId, secret: [u8; 16], sockets: &[SocketAddr]) -> Self {
        // An IPv6 scope means nothing on another host.
        let plain = |socket: &SocketAddr| SocketAddr::new(socket.ip(), socket.port());
        Self { worker, secret, sockets: sockets.iter().take(MAX_SOCKETS).map(plain).collect() }
    }

    fn parse(mut rest: &[u8]) -> Option<Self> {
        let worker = WorkerId(u128::from_le_bytes(take(&mut rest)?));
        let (secret, [count]) = (take(&mut rest)?, take(&mut rest)?);
        let socket = |_| {
            let ip = match take(&mut rest)? {
                [4] => IpAddr::from(take::<4>(&mut rest)?),
                [6] => IpAddr::from(take::<16>(&mut rest)?),
                _ => return None,
            };
            Some(SocketAddr::new(ip, u16::from_le_bytes(take(&mut rest)?)))
        };
        let sockets: Vec<_> = (0..count).map(socket).collect::<Option<_>>()?;
        let is_whole = rest.is_empty() && (1..=MAX_SOCKETS).contains(&sockets.len());
        is_whole.then_some(Self { worker, secret, sockets })
    }
}

/// Leaves out the secret.
impl fmt::Debug for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerAddress")
            .field("worker", &format_args!("{}", self.worker))
            .field("sockets", &self.sockets)
            .finish_non_exhaustive()
    }
}

/// The whole address, secret included, for a command line or a variable. Log it with `{:?}`.
impl fmt::Display for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::SCHEME)?;
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for WorkerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digit = |digit: &u8| char::from(*digit).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8);
        let digits = text.trim().strip_prefix(Self::SCHEME);
        let bytes: Option<Vec<_>> =
            digits.and_then(|digits| digits.as_bytes().chunks(2).map(byte).collect());
        Self::from_bytes(&bytes.ok_or_else(|| malformed(text.chars().count(), "characters"))?)
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// It quotes nothing, since a damaged address may still hold the secret.
fn malformed(len: usize, units: &str) -> Error {
    let cause = format!("these {len} {units} are not a worker address");
    Error::new(ErrorKind::InvalidInput, cause).during(READING)
}

const MAGIC: &[u8; 4] = b"ucpa";
const VERSION: u8 = 1;
const MAX_SOCKETS: usize = 32;
const READING: &str = "reading a worker address";
