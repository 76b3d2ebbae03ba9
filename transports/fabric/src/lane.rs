//! A channel as a lane.

use std::io;

use ucp_transport::{
    Grant, Header, Incoming, Lane, Rail, Sent, Span, SpanMut, Ticket, Token, Traits, malformed,
};

use crate::channel::Channel;
use crate::guards::{self, Guards};
use crate::profile::EAGER;
use crate::rail::FabricRail;
use crate::station::{Common, Seat};

pub(crate) struct FabricLane {
    /// Until the protocol takes it.
    rail: Option<FabricRail>,
    seat: Seat,
    guards: Guards,
    traits: Traits,
}

impl FabricLane {
    pub fn new(seat: Seat, rail: Option<FabricRail>) -> Self {
        let chunk = seat.with(|_, common| common.profile.chunk);
        let traits = Traits { eager: EAGER, chunk, polled: false, durable: false, direct: None };
        Self { rail, seat, guards: Guards::default(), traits }
    }
}

impl Lane for FabricLane {
    fn traits(&self) -> Traits {
        self.traits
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
        let mut sent = Sent::Full;
        // A provider often finishes with a send within the call, and says so at the next look.
        let has_just_left = |channel: &mut Channel, common: &mut Common| {
            sent = channel.send(header, payload, more, common);
            sent == Sent::Held && channel.awaits_only_completions()
        };
        let is_flushed =
            self.seat.with_news(has_just_left, |channel, common| channel.is_flushed(common));
        if sent == Sent::Held && is_flushed { Sent::Gone } else { sent }
    }

    fn flush(&mut self) -> bool {
        let has_just_left = |channel: &mut Channel, common: &mut Common| {
            !channel.flush(common) && channel.awaits_only_completions()
        };
        self.seat.with_news(has_just_left, |channel, common| channel.is_flushed(common))
    }

    fn drain(&mut self) -> bool {
        self.seat.with(Channel::drain)
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        let peek = |channel: &mut Channel, common: &mut Common| {
            let has_frame = channel.peek(frame, common)?;
            if has_frame && frame.header.kind == guards::KIND {
                return take_guard_frames(&mut self.guards, frame, channel, common);
            }
            Ok(has_frame)
        };
        self.seat.with_news(|channel, _| channel.is_empty(), peek)
    }

    fn read(&mut self, into: SpanMut<'_>) -> usize {
        self.seat.with(|channel, common| channel.read(Some(into), common))
    }

    fn skip(&mut self) {
        self.seat.with(|channel, common| channel.read(None, common));
    }

    fn take_rails(&mut self) -> Vec<Box<dyn Rail>> {
        self.rail.take().into_iter().map(|rail| Box::new(rail) as Box<dyn Rail>).collect()
    }

    fn guard(&mut self) -> Option<Box<dyn Grant>> {
        Some(self.guards.issue())
    }

    fn validate(&mut self, ticket: &Ticket, marks: bool) {
        self.guards.check(ticket, marks);
        if let Some(question) = self.guards.question() {
            self.seat.with(|channel, common| channel.append(&question, &[], common));
        }
    }

    fn validated(&mut self) -> Option<bool> {
        self.guards.verdict()
    }
}

/// Deals with those at the front, and returns whether one of the protocol's follows.
fn take_guard_frames(
    guards: &mut Guards,
    frame: &mut Incoming,
    channel: &mut Channel,
    common: &mut Common,
) -> io::Result<bool> {
    let mut has_frame = true;
    while has_frame && frame.header.kind == guards::KIND {
        let reply = guards.take(&frame.header)?;
        if reply.is_none() {
            common.wake(channel.token);
        }
        if let Some(next) = reply.or_else(|| guards.question()) {
            channel.append(&next, &[], common);
        }
        if channel.backlog() > common.profile.window() {
            return Err(malformed("more questions than it reads answers to"));
        }
        channel.read(None, common);
        has_frame = channel.peek(frame, common)?;
    }
    channel.flush(common);
    Ok(has_frame)
}
