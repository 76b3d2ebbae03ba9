//! A path as a rail. Each direction has queue pairs of its own, because a refused key breaks both
//! ends of one, and must not disturb what the peer has in flight.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use ucp_transport::{Card, Device, Piece, Rail, RailTraits, Reach, Report, Token};

use crate::handshake::Path;
use crate::hub::{Hub, Seat};
use crate::ibv::{QueuePair, SLOT};
use crate::initiator::Initiator;
use crate::station::{Common, Member, Members};

pub(crate) struct VerbsRail {
    initiator: Option<Seat<Initiator>>,
    responder: Option<Seat<Responder>>,
    /// The responder has not said whether it serves.
    unanswered: bool,
    reports: VecDeque<Report>,
    token: Option<Token>,
    device: Arc<dyn Device>,
    path: Path,
    hub: Arc<Mutex<Hub>>,
}

/// The queue pair on which the peer's reads and writes arrive. The device serves it alone.
pub(crate) struct Responder {
    pair: QueuePair,
    token: Option<Token>,
    /// Whether it could be connected, until that has been reported.
    served: Option<bool>,
}

impl Responder {
    pub fn connected(&mut self, common: &mut Common) {
        self.served = self.pair.take_result().map(|result| result.is_ok()).or(self.served);
        common.wake(self.token);
    }
}

impl VerbsRail {
    pub fn new(hub: &Arc<Mutex<Hub>>, path: Path) -> Self {
        Self {
            initiator: None,
            responder: None,
            unanswered: false,
            reports: VecDeque::new(),
            token: None,
            device: path.context.clone(),
            path,
            hub: hub.clone(),
        }
    }
}

// SAFETY: an initiator reports a piece after its successful completion, or else `poll` does after
// the queue pair has been destroyed, as it is when the rail is dropped. Only gets become reads.
unsafe impl Rail for VerbsRail {
    fn traits(&self) -> RailTraits {
        RailTraits { chunk: 256 << 10, staged: SLOT, window: 2 << 20, enforces: true }
    }

    fn name(&self) -> &str {
        &self.path.name
    }

    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    fn watch(&mut self, token: Token) {
        self.token = Some(token);
    }

    fn open(&mut self) -> io::Result<Card> {
        self.initiator = None;
        let Path { context, link, .. } = &self.path;
        let new = |common: &mut Common| Initiator::new(link, self.token, common);
        let seat = self.initiator.insert(Seat::new(&self.hub, context, new)?);
        Ok(seat.with(|initiator, _| describe(initiator.pair(), Reach::default())))
    }

    fn serve(&mut self, card: Card) -> io::Result<()> {
        self.stop_serving();
        let Path { context, link, .. } = &self.path;
        self.responder = Some(Seat::new(&self.hub, context, |common| {
            let mut pair = QueuePair::new(&common.completions, None, 0, link)?;
            pair.connect(link, peer_of(card), &common.alarms)?;
            Ok(Responder { pair, token: self.token, served: None })
        })?);
        self.unanswered = true;
        Ok(())
    }

    fn stop_serving(&mut self) {
        self.responder = None;
    }

    fn connect(&mut self, card: Option<Card>) -> io::Result<()> {
        let (Some(seat), Some(card @ Card([_, key, address]))) = (self.initiator.take(), card)
        else {
            return Err(io::Error::other("the peer cannot serve the path"));
        };
        let (link, beacon) = (&self.path.link, Reach { key, address });
        seat.with(|initiator, common| initiator.connect(link, peer_of(card), beacon, common))?;
        self.initiator = Some(seat);
        Ok(())
    }

    unsafe fn post(&mut self, piece: Piece<'_>) -> bool {
        // SAFETY: the caller's promise is the same.
        let post =
            |initiator: &mut Initiator, common: &mut _| unsafe { initiator.post(piece, common) };
        self.initiator.as_ref().is_some_and(|seat| seat.with(post))
    }

    fn read_back(&mut self) -> bool {
        self.initiator.as_ref().is_some_and(|seat| seat.with(Initiator::read_back))
    }

    fn flush(&mut self) {
        if let Some(seat) = &self.initiator {
            seat.with(Initiator::flush);
        }
    }

    fn stop(&mut self) {
        if let Some(seat) = &self.initiator {
            seat.with(Initiator::halt);
        }
    }

    fn poll(&mut self) -> Option<Report> {
        let answer = |responder: &mut Responder, common: &mut Common| {
            let served = responder.served.take()?;
            Some(served.then(|| describe(&responder.pair, common.beacon.remote())))
        };
        let responder = self.responder.as_ref().filter(|_| self.unanswered);
        if let Some(card) = responder.and_then(|seat| seat.with(answer)) {
            self.unanswered = false;
            self.responder.take_if(|_| card.is_none());
            return Some(Report::Served(card));
        }
        if self.reports.is_empty() {
            let epitaph = self.initiator.as_ref()?.with(|initiator, _| {
                std::mem::swap(&mut self.reports, &mut initiator.reports);
                initiator.epitaph()
            });
            if let Some(last) = epitaph {
                self.initiator = None;
                self.reports.extend(last);
            }
        }
        match self.reports.pop_front()? {
            Report::Ended(Some(error)) => Some(Report::Ended(Some(self.path.blame(&error)))),
            report => Some(report),
        }
    }
}

impl Member for Responder {
    const ENTRIES: usize = 0;

    fn table(members: &mut Members) -> &mut HashMap<u32, Self> {
        &mut members.responders
    }

    fn number(&self) -> u32 {
        self.pair.number
    }

    fn halt(&mut self, _common: &mut Common) {
        // Destroying it comes next, and does as much.
        let _ = self.pair.halt();
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn leave(self, _common: &mut Common) {}
}

fn describe(pair: &QueuePair, beacon: Reach) -> Card {
    Card([u64::from(pair.number) | u64::from(pair.sequence) << 32, beacon.key, beacon.address])
}

fn peer_of(Card([peer, ..]): Card) -> (u32, u32) {
    (peer as u32, (peer >> 32) as u32)
}
