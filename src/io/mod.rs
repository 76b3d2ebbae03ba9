//! An endpoint's stream as asynchronous readers and writers, for code that expects a socket.
//!
//! They implement the traits of `futures-io`, and with the feature `tokio` those of tokio. They need
//! no runtime: polling one drives progress as awaiting a [`Request`](crate::Request) does. So that other
//! tasks get to run, each half yields after 128 calls or 4 MiB, even if it has no need to wait.
//!
//! ```
//! use futures_lite::{AsyncBufReadExt, AsyncWriteExt, future};
//!
//! # future::block_on(async {
//! let worker = ucp::Worker::new()?;
//! let listener = worker.listen("127.0.0.1:0")?;
//! let (near, far) = future::try_zip(worker.connect(listener.local_addr()), listener.accept()).await?;
//!
//! let (mut writer, mut reader) = (near.writer(), far.reader());
//! writer.write_all(b"one\ntwo").await?;
//! writer.close().await?;
//!
//! let mut line = String::new();
//! reader.read_line(&mut line).await?;
//! assert_eq!(line, "one\n");
//! drop(reader); // What it had read ahead goes back.
//! assert_eq!(far.stream_recv_exact(vec![0; 3]).await?.0, b"two");
//! # std::io::Result::Ok(()) }).unwrap();
//! ```
//!
//! Each error is an [`std::io::Error`] that wraps an [`Error`](crate::Error).

mod futures;
mod reader;
mod slice;
#[cfg(feature = "tokio")]
mod tokio;
mod writer;

use std::fmt;

pub use self::reader::Reader;
pub use self::writer::Writer;
use crate::{Endpoint, Mode, Shared};

/// The stream as a socket. Each of these is a handle, which keeps the endpoint open.
impl<M: Mode> Endpoint<M> {
    /// Both directions of the stream, as one value.
    pub fn stream(&self) -> Stream<M> {
        Stream::join(self.reader(), self.writer())
    }

    /// The half of the stream that comes from the peer.
    pub fn reader(&self) -> Reader<M> {
        Reader::new(self.clone())
    }

    /// The half of the stream that goes to the peer.
    pub fn writer(&self) -> Writer<M> {
        Writer::new(self.clone())
    }
}

/// A [`Reader`] and a [`Writer`] as one value.
///
/// # Cancel safety
/// As for the halves.
pub struct Stream<M: Mode = Shared> {
    reader: Reader<M>,
    writer: Writer<M>,
}

impl<M: Mode> Stream<M> {
    /// Joins two halves, which need not be of one endpoint.
    pub fn join(reader: Reader<M>, writer: Writer<M>) -> Self {
        Self { reader, writer }
    }

    /// The halves, each of which can go to a task of its own. They share no lock but the worker's.
    pub fn into_split(self) -> (Reader<M>, Writer<M>) {
        (self.reader, self.writer)
    }

    /// The endpoint that it reads from.
    pub fn endpoint(&self) -> &Endpoint<M> {
        self.reader.endpoint()
    }
}

impl<M: Mode> fmt::Debug for Stream<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.reader).field(&self.writer).finish()
    }
}
