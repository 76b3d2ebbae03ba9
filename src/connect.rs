//! A worker's ways to make endpoints.

use crate::{Address, Error, ErrorKind, GenericWorker, Listener, Mode, Request, Result, op};

impl<M: Mode> GenericWorker<M> {
    /// Listens on the first of the address's socket addresses that can be bound. Port 0 picks a
    /// free port. Looking up a name blocks.
    pub fn listen(&self, address: impl Into<Address>) -> Result<Listener<M>> {
        let address = address.into();
        let mut failure = Error::new(ErrorKind::Unreachable, "the name has no address");
        for candidate in address.resolve().map_err(|error| error.during("listen"))? {
            match self.handle.enter(|engine| engine.protocol.listen(candidate)) {
                Some(Ok((id, bound))) => return Ok(Listener::new(self.handle.clone(), id, bound)),
                Some(Err(error)) => failure = Error::system(ErrorKind::Io, &error),
                None => failure = Error::forked(),
            }
        }
        Err(failure.because(address).during("listen"))
    }

    /// Connects to a listener, and ends when that has accepted. It tries each of a name's addresses,
    /// and gives up after the [connect timeout](Builder::connect_timeout) unless it is given another.
    /// [`Request::endpoint`] lets operations be posted before then.
    ///
    /// # Cancel safety
    /// An abort ends the endpoint. Dropping the request gives up too, unless the endpoint has a
    /// handle or something to send.
    pub fn connect(&self, address: impl Into<Address>) -> Request<op::Connect, M> {
        let address = address.into();
        Request::start(&self.handle, |engine| {
            engine.now();
            let (peer, request) = engine.protocol.connect();
            if let Some(literal) = address.literal() {
                engine.protocol.resolved(peer, Ok(vec![literal]));
            } else if let Err(error) = self.handle.mailbox.resolve(peer, address) {
                engine.protocol.resolved(peer, Err(error));
            }
            request
        })
    }
}
