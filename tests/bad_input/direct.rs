//! TCP that claims to have direct access, so that a worker asks a peer on a plain socket for routes,
//! and takes its loans. Every read through a ticket gives bytes that are the ticket's stamp.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ucp::Builder;
use ucp::transport::*;
use ucp_tcp::Tcp;

use crate::harness::case::Case;

pub fn builder(case: &Case) -> Builder {
    let tcp = Tcp::new(case.transport().driver, Duration::from_secs(20)).unwrap();
    case.builder().network(Pretending(Box::new(tcp)))
}

struct Pretending<T: ?Sized>(Box<T>);

impl Driver for Pretending<Tcp> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>) {
        self.0.poll(turn, wakes);
    }

    fn arm(&mut self) -> bool {
        self.0.arm()
    }
}

impl Network for Pretending<Tcp> {
    fn listen(&mut self, address: SocketAddr, token: Token) -> io::Result<Box<dyn Acceptor>> {
        Ok(Box::new(Pretending(self.0.listen(address, token)?)))
    }

    fn dial(&mut self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(Pretending(self.0.dial(address)?)))
    }
}

impl Acceptor for Pretending<dyn Acceptor> {
    fn address(&self) -> SocketAddr {
        self.0.address()
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>> {
        Ok(self.0.accept()?.map(|socket| Box::new(Pretending(socket)) as _))
    }
}

impl Socket for Pretending<dyn Socket> {
    fn local_address(&self) -> SocketAddr {
        self.0.local_address()
    }

    fn peer_address(&self) -> SocketAddr {
        self.0.peer_address()
    }
}

impl Lane for Pretending<dyn Socket> {
    fn traits(&self) -> Traits {
        // SAFETY: it gives no grants.
        Traits { direct: Some(unsafe { Direct::promise() }), ..self.0.traits() }
    }

    fn get(
        &mut self,
        from: &Ticket,
        _: u64,
        mut into: SpanMut<'_>,
        whole: usize,
    ) -> Result<(), Denied> {
        // An absurd length must not fill the machine's memory.
        if whole > 1 << 20 {
            return Err(Denied::Gone);
        }
        into.fill(Span::new(&vec![from.stamp as u8; into.len()]));
        Ok(())
    }

    fn claim(&mut self, _: &Ticket, _: u64) -> bool {
        true
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        self.0.watch(token)
    }

    fn notify(&mut self, hint: u8) {
        self.0.notify(hint);
    }

    fn send(&mut self, header: &Header, payload: Span<'_>, more: bool) -> Sent {
        self.0.send(header, payload, more)
    }

    fn flush(&mut self) -> bool {
        self.0.flush()
    }

    fn drain(&mut self) -> bool {
        self.0.drain()
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        self.0.peek(frame)
    }

    fn read(&mut self, into: SpanMut<'_>) -> usize {
        self.0.read(into)
    }

    fn skip(&mut self) {
        self.0.skip();
    }
}
