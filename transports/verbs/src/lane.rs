//! A channel as a lane.

use std::io;

use ucp_transport::{
    Grant, Header, Incoming, Lane, Rail, Sent, Span, SpanMut, Ticket, Token, Traits,
};

use crate::channel::{Channel, MAX_PAYLOAD};
use crate::guards::Guards;
use crate::handshake::Path;
use crate::hub::Seat;
use crate::rail::VerbsRail;

pub(crate) struct VerbsLane {
    seat: Seat<Channel>,
    guards: Guards,
    /// The channel's, then those of the other rails.
    paths: Vec<Path>,
}

impl VerbsLane {
    pub fn new(seat: Seat<Channel>, paths: Vec<Path>) -> Self {
        Self { seat, guards: Guards::default(), paths }
    }
}

impl Lane for VerbsLane {
    fn traits(&self) -> Traits {
        Traits {
            eager: MAX_PAYLOAD,
            chunk: MAX_PAYLOAD,
            polled: false,
            durable: false,
            direct: None,
        }
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        self.seat.with(|channel, common| {
            channel.token = Some(token);
            common.wake(channel.token);
        });
        Ok(())
    }

    fn notify(&mut self, _hint: u8) {}

    fn send(&mut self, header: &Header, payload: Span<'_>, more: bool) -> Sent {
        self.send_list(header, &[payload], more)
    }

    #[inline]
    fn send_list(&mut self, header: &Header, payload: &[Span<'_>], more: bool) -> Sent {
        self.seat.with(|channel, common| channel.send(header, payload, more, common))
    }

    fn flush(&mut self) -> bool {
        self.seat.with(Channel::flush)
    }

    fn drain(&mut self) -> bool {
        self.seat.with(Channel::drain)
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        self.seat.with_news(Channel::is_empty, |channel, common| {
            channel.peek(frame, common).map_err(|error| self.paths[0].blame(error))
        })
    }

    fn read(&mut self, into: SpanMut<'_>) -> usize {
        self.seat.with(|channel, common| channel.read(Some(into), common))
    }

    fn skip(&mut self) {
        self.seat.with(|channel, common| channel.read(None, common));
    }

    fn take_rails(&mut self) -> Vec<Box<dyn Rail>> {
        let rail =
            |path: &Path| Box::new(VerbsRail::new(self.seat.hub(), path.clone())) as Box<dyn Rail>;
        self.paths.iter().map(rail).collect()
    }

    fn guard(&mut self) -> Option<Box<dyn Grant>> {
        self.guards.issue(&self.paths[0].context)
    }

    fn validate(&mut self, ticket: &Ticket, marks: bool) {
        self.seat.with(|channel, _| channel.check(ticket, marks));
    }

    fn validated(&mut self) -> Option<bool> {
        self.seat.with(|channel, _| channel.verdict())
    }
}
