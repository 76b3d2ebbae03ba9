//! Each interface as a way to send and receive messages of one size.

use std::collections::VecDeque;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use ucp::op::{ReceiveInto, Transfer};
use ucp::{CompletionQueue, Destination, Endpoint, Mode, Request, Source, Worker};

macro_rules! finish {
    ($blocks:expr, $request:expr) => {
        if $blocks { $request.wait() } else { $request.await }
    };
}

pub trait Channel {
    async fn send(&mut self, count: u64);
    async fn receive(&mut self, count: u64);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    /// The library sizes the receives.
    Sized,
    /// Each window of messages has arrived before its first receive is posted.
    Unexpected,
}

pub struct Requests<S: Source, D, M: Mode> {
    pub endpoint: Endpoint<M>,
    pub blocks: bool,
    pub style: Style,
    pub sources: Vec<S>,
    /// Is called on each source before it is sent.
    pub write: Option<fn(&mut S, u8)>,
    pub sending: VecDeque<Request<Transfer<S>, M>>,
    pub destination: Option<D>,
}

impl<S: Source, D: Destination, M: Mode> Channel for Requests<S, D, M> {
    #[inline(always)]
    async fn send(&mut self, count: u64) {
        let window = self.sources.len() as u64;
        let mut unmarked = 0;
        for left in (0..count).rev() {
            let mut source = match self.sources.pop() {
                Some(source) => source,
                None => finish!(self.blocks, self.sending.pop_front().unwrap()).unwrap(),
            };
            self.write.inspect(|write| write(&mut source, left as u8));
            let send = self.endpoint.tag_send(DATA, source);
            if send.is_finished() {
                self.sources.push(finish!(self.blocks, send).unwrap());
            } else {
                self.sending.push_back(send);
            }
            unmarked += 1;
            if self.style == Style::Unexpected && (unmarked == window || left == 0) {
                self.endpoint.tag_send(MARK, b"").detach();
                unmarked = 0;
            }
        }
        while let Some(send) = self.sending.pop_front() {
            self.sources.push(finish!(self.blocks, send).unwrap());
        }
    }

    #[inline(always)]
    async fn receive(&mut self, count: u64) {
        let (endpoint, blocks) = (&self.endpoint, self.blocks);
        let mut buffer = self.destination.take().unwrap();
        for index in 0..count {
            if self.style == Style::Unexpected && index % self.sources.len() as u64 == 0 {
                finish!(blocks, endpoint.tag_recv(MARK)).unwrap();
            }
            if self.style == Style::Sized {
                std::hint::black_box(&finish!(blocks, endpoint.tag_recv(DATA)).unwrap()[..]);
            } else {
                buffer = finish!(blocks, endpoint.tag_recv_into(DATA, buffer)).unwrap().buffer;
            }
        }
        self.destination = Some(buffer);
    }
}

/// Keeps a window of requests in a queue, in each direction.
pub struct Queues {
    endpoint: Endpoint,
    sends: CompletionQueue<Transfer<Vec<u8>>>,
    receives: CompletionQueue<ReceiveInto<Vec<u8>>>,
    buffers: Vec<Vec<u8>>,
}

impl Queues {
    pub fn new(worker: &Worker, endpoint: Endpoint, buffers: Vec<Vec<u8>>) -> Self {
        let (sends, receives) = (CompletionQueue::new(worker), CompletionQueue::new(worker));
        Self { endpoint, sends: sends.unwrap(), receives: receives.unwrap(), buffers }
    }
}

impl Channel for Queues {
    async fn send(&mut self, count: u64) {
        for token in 0..count {
            let buffer =
                self.buffers.pop().unwrap_or_else(|| self.sends.wait().unwrap().1.unwrap());
            self.sends.push(token, self.endpoint.tag_send(DATA, buffer)).unwrap();
        }
        while let Some((_, sent)) = self.sends.wait() {
            self.buffers.push(sent.unwrap());
        }
    }

    async fn receive(&mut self, count: u64) {
        for token in 0..count {
            let oldest = || self.receives.wait().unwrap().1.unwrap().buffer;
            let buffer = self.buffers.pop().unwrap_or_else(oldest);
            self.receives.push(token, self.endpoint.tag_recv_into(DATA, buffer)).unwrap();
        }
        while let Some((_, received)) = self.receives.wait() {
            self.buffers.push(received.unwrap().buffer);
        }
    }
}

pub struct Socket<T>(pub T, pub Vec<u8>);

impl<T: AsyncRead + AsyncWrite + Unpin> Channel for Socket<T> {
    async fn send(&mut self, count: u64) {
        for _ in 0..count {
            self.0.write_all(&self.1).await.unwrap();
        }
        self.0.flush().await.unwrap();
    }

    async fn receive(&mut self, count: u64) {
        for _ in 0..count {
            self.0.read_exact(&mut self.1).await.unwrap();
        }
    }
}

const DATA: u64 = 1;
const MARK: u64 = 2;
