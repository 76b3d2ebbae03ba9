//! A worker's ways to make endpoints.

use crate::{
    Address, Error, ErrorKind, GenericWorker, Listener, Mode, Request, Result, WorkerAddress, op,
};

impl<M: Mode> GenericWorker<M> {
    /// Listens on the first of the address's socket addresses that can be bound. Port 0 picks a
    /// free port. Looking up a name blocks.
    ///
    /// # Errors
    /// The address is malformed, its name is unknown, or none of its socket addresses can be bound.
    pub fn listen(&self, address: impl Into<Address>) -> Result<Listener<M>> {
        self.start_listening(&address.into(), None).map_err(|error| error.during("listen"))
    }

    /// As [`listen`](Self::listen), for peers that [connect with](Self::connect_with_key) the same
    /// pre-shared key. Any other is [`Rejected`](ErrorKind::Rejected): the listener never yields
    /// it, and it takes no place in the [backlog](crate::Builder::backlog).
    ///
    /// Each side proves that it has the key, and neither sends it. **Traffic is not encrypted**, or
    /// signed: whoever is on the path can read it, change it or take the connection over, and can
    /// test guesses at the key. So use at least 16 random bytes. An empty key is an error.
    ///
    /// ```
    /// # let (server, client) = (ucp::Worker::new()?, ucp::Worker::new()?);
    /// # let key = [7; 32];
    /// let listener = server.listen_with_key("127.0.0.1:0", key)?;
    /// let stranger = client.connect(listener.local_addr()).wait();
    /// assert_eq!(stranger.unwrap_err().kind(), ucp::ErrorKind::Rejected);
    ///
    /// let connecting = client.connect_with_key(listener.local_addr(), key);
    /// let (to_client, to_server) = (listener.accept().wait()?, connecting.wait()?);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn listen_with_key(
        &self,
        address: impl Into<Address>,
        key: impl AsRef<[u8]>,
    ) -> Result<Listener<M>> {
        let listener =
            usable(key.as_ref()).and_then(|key| self.start_listening(&address.into(), Some(key)));
        listener.map_err(|error| error.during("listen"))
    }

    /// The address by which peers [`connect`](Self::connect) to this worker, with no listener and no
    /// accept.
    ///
    /// The first call opens a port until the worker is dropped, and later ones return the same
    /// address. It is a free port on every interface, unless [`Builder::bind`](crate::Builder::bind)
    /// says otherwise. Only a peer that has the address gets in, by proving its secret as it would a
    /// [pre-shared key](Self::listen_with_key). **Traffic is not encrypted.** Whatever answers the
    /// peer at any of the socket addresses, even on the peer's own loopback, is on the path, and could
    /// relay the proofs.
    ///
    /// On this side such an endpoint needs no handle. It stays open until one side closes it, the
    /// peer is lost or this worker is dropped. [`tag_recv`](Self::tag_recv) takes its messages, and
    /// [`endpoint`](Self::endpoint) gives a handle to a message's sender, to reply on or to read its
    /// stream.
    ///
    /// ```
    /// # let (client, builder) = (ucp::Worker::new()?, ucp::Builder::new());
    /// let server = builder.bind("127.0.0.1:0").build()?;
    /// let bytes = server.address()?.to_bytes(); // Passed on by any means.
    ///
    /// let to_server = client.connect(ucp::WorkerAddress::from_bytes(&bytes)?).wait()?;
    /// to_server.tag_send(1, b"ping").wait()?;
    ///
    /// let message = server.tag_recv(1).wait()?;
    /// if let Some(to_client) = server.endpoint(message.sender()) {
    ///     to_client.tag_send(2, b"pong").wait()?;
    /// }
    /// assert_eq!(&to_server.tag_recv(2).wait()?[..], b"pong");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn address(&self) -> Result<WorkerAddress> {
        let address = self.handle.enter(|engine| engine.protocol.open_port());
        let address = address.unwrap_or_else(|| Err(Error::forked()));
        address.map_err(|error| error.during("opening the worker's port"))
    }

    /// Connects to a listener, and ends when that has accepted, or to a [worker's
    /// address](Self::address), which needs no accept. It gives up after the [connect
    /// timeout](crate::Builder::connect_timeout) unless it is given another. [`Request::endpoint`]
    /// lets operations be posted before then.
    ///
    /// Several socket addresses, a name's or a worker's, are raced in their order. One that leads
    /// anywhere but to the worker that was asked for is passed over.
    ///
    /// # Errors
    /// The result's kind is [`Unreachable`](ErrorKind::Unreachable), [`Rejected`](ErrorKind::Rejected),
    /// [`TimedOut`](ErrorKind::TimedOut), or [`Incompatible`](ErrorKind::Incompatible) if the peer has
    /// another version or no transport in common.
    ///
    /// # Cancel safety
    /// An abort ends the endpoint. Dropping the request gives up too, unless the endpoint has a
    /// handle or something to send.
    pub fn connect(&self, address: impl Into<Address>) -> Request<op::Connect, M> {
        self.start_connecting(&address.into(), None)
    }

    /// As [`connect`](Self::connect), to a listener that [has](Self::listen_with_key) this
    /// pre-shared key. If it has another or none, the connect fails as
    /// [`Rejected`](ErrorKind::Rejected). **Traffic is not encrypted.**
    ///
    /// # Cancel safety
    /// As [`connect`](Self::connect).
    pub fn connect_with_key(
        &self,
        address: impl Into<Address>,
        key: impl AsRef<[u8]>,
    ) -> Request<op::Connect, M> {
        self.start_connecting(&address.into(), Some(key.as_ref()))
    }

    fn start_listening(&self, address: &Address, key: Option<&[u8]>) -> Result<Listener<M>> {
        let candidates = address.resolve()?;
        let listening = self.handle.enter(|engine| engine.protocol.listen(&candidates, key));
        let listening = listening.unwrap_or_else(|| Err(Error::forked()));
        let (id, bound) = listening.map_err(|error| error.because(address))?;
        Ok(Listener::new(self.handle.clone(), id, bound))
    }

    fn start_connecting(&self, address: &Address, key: Option<&[u8]>) -> Request<op::Connect, M> {
        Request::start(&self.handle, |engine| {
            engine.now();
            let protocol = &mut engine.protocol;
            let (peer, request) = protocol.connect(key);
            let mut set_out = || match (address.worker()?, key.map(usable).transpose()?) {
                (Some(_), Some(_)) => Err(invalid("a worker address takes no pre-shared key")),
                (Some(worker), None) => {
                    protocol.seek_worker(peer, worker);
                    Ok(())
                }
                (None, _) => match address.literal() {
                    Some(literal) => {
                        protocol.resolved(peer, Ok(vec![literal]));
                        Ok(())
                    }
                    None => self.handle.mailbox.resolve(peer, address.clone()),
                },
            };
            if let Err(error) = set_out() {
                protocol.resolved(peer, Err(error));
            }
            request
        })
    }
}

/// An empty key is most likely a setting that is missing, and would keep nobody out.
fn usable(key: &[u8]) -> Result<&[u8]> {
    if key.is_empty() { Err(invalid("the pre-shared key is empty")) } else { Ok(key) }
}

fn invalid(cause: &'static str) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}
