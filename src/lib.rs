//! UCX's UCP semantics without UCX: tagged and active messages, streams, RMA and atomics over shared
//! memory, TCP and RDMA.
//!
//! Every request holds a count on its memory, so anything can be aborted, timed out or dropped.
//!
//! ```
//! use ucp::{Access, Key, Worker};
//!
//! # fn main() -> Result<(), ucp::Error> {
//! let (server, client) = (Worker::new()?, Worker::new()?);
//! let listener = server.listen("127.0.0.1:0")?;
//! let connecting = client.connect(listener.local_addr());
//! let to_client = listener.accept().wait()?;
//! let to_server = connecting.wait()?;
//!
//! let window = server.expose(b"a block of cache".to_vec(), Access::Read)?;
//! to_client.tag_send(7, window.key().to_bytes()).wait()?;
//!
//! let key = Key::from_bytes(&to_server.tag_recv(7).wait()?)?;
//! assert_eq!(to_server.get(&key, 2, vec![0; 5]).wait()?, b"block");
//! # Ok(()) }
//! ```
//!
//! A [`Worker`] makes [`Endpoint`]s. Each of their operations returns a [`Request`], which is a
//! future for any executor and can also be waited for. `SPEC.md` states the guarantees.
#![deny(unsafe_code)]

mod active;
mod address;
mod atomic;
mod batch;
mod builder;
mod claim;
mod connect;
mod context;
mod counters;
mod endpoint;
mod engine;
mod error;
mod failure;
pub mod io;
mod lanes;
mod lease;
mod listener;
mod memory;
mod message;
pub mod op;
mod protocol;
mod request;
#[cfg(feature = "serde")]
mod serde;
mod window;
mod worker;

/// What RDMA devices this machine has, and why any cannot be used.
#[cfg(feature = "verbs")]
pub mod verbs {
    pub use ucp_verbs::{DeviceReport, Limits, PortReport, Survey, survey};
}

/// What providers libfabric has on this machine, and why any cannot be used.
#[cfg(feature = "fabric")]
pub mod fabric {
    pub use ucp_fabric::{ProviderReport, Survey, survey};
}

pub use bytes::Bytes;
pub use ucp_tcp::TcpDriver;
/// All that a transport of one's own needs.
#[doc(inline)]
pub use ucp_transport as transport;
pub use ucp_transport::{Counter, Memory, MemoryKind, Obstacle};

pub use crate::active::{ActiveMessage, ActiveQueue};
pub use crate::address::{Address, WorkerAddress};
pub use crate::atomic::{Atomic, Word};
pub use crate::batch::{Batch, Piece};
pub use crate::builder::{Builder, Origin, Setting, unknown_variables};
pub use crate::claim::Claim;
pub use crate::context::Context;
pub use crate::counters::{Counters, Usage};
pub use crate::endpoint::{Endpoint, EndpointId, PassedOver};
pub use crate::engine::{Local, Mode, Shared};
pub use crate::error::{Error, ErrorKind, Outcome, Result};
pub use crate::failure::{Failure, Reclaim};
pub use crate::lease::Lease;
pub use crate::listener::{ConnectionRequest, Listener};
pub use crate::memory::{Access, Buffer, Destination, Key, Source, WindowRange};
pub use crate::message::{Envelope, Message, Received, TagPattern};
pub use crate::request::{AbortHandle, CompletionQueue, Contents, Mixed, Queued, Request};
pub use crate::window::Window;
pub use crate::worker::{GenericWorker, LocalWorker, Worker, WorkerId};

/// The manual's examples are compiled, and run unless they only define functions.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/cancellation.md")]
#[doc = include_str!("../docs/transports.md")]
#[doc = include_str!("../docs/coming-from-ucx.md")]
#[doc = include_str!("../docs/security.md")]
struct Manual;

/// A secret that cannot be guessed.
fn random() -> std::io::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(u128::from_le_bytes(bytes))
}
