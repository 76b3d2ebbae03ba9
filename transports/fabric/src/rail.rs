//! A peer's place in its station's reader, as a rail. It only reads.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ucp_transport::{Card, Device, Piece, Rail, RailTraits, Reach, Report, Token};

use crate::reader::Reader;
use crate::station::{Common, Station};

pub(crate) struct FabricRail {
    station: Arc<Mutex<Station>>,
    place: usize,
    name: String,
    device: Arc<dyn Device>,
    traits: RailTraits,
}

impl FabricRail {
    /// To the endpoint called `peer`, if the station reads.
    pub fn new(station: &Arc<Mutex<Station>>, peer: &[u8], name: &str) -> Option<Self> {
        let locked = &mut *station.lock();
        let (device, reader) = (locked.device()?, locked.reader.as_mut()?);
        let (place, traits) = (reader.add(peer), reader.traits(&locked.common));
        Some(Self { station: station.clone(), place, name: name.into(), device, traits })
    }

    fn with<R>(&self, work: impl FnOnce(&mut Reader, usize, &mut Common) -> R) -> R {
        let Station { reader, common, .. } = &mut *self.station.lock();
        work(reader.as_mut().expect("its station reads"), self.place, common)
    }
}

// SAFETY: the reader reports a piece before it has been started, after its completion, or after the
// endpoint has been closed. Dropping the rail waits for that. It takes only gets.
unsafe impl Rail for FabricRail {
    fn traits(&self) -> RailTraits {
        self.traits
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    fn watch(&mut self, token: Token) {
        self.with(|reader, place, _| reader.watch(place, token));
    }

    fn open(&mut self) -> io::Result<Card> {
        Ok(Card::default())
    }

    fn serve(&mut self, _card: Card) -> io::Result<()> {
        self.with(Reader::serve);
        Ok(())
    }

    fn stop_serving(&mut self) {}

    fn connect(&mut self, card: Option<Card>) -> io::Result<()> {
        let Card([_, key, address]) = card.ok_or(io::ErrorKind::ConnectionRefused)?;
        self.with(|reader, place, common| reader.prove(place, Reach { key, address }, common));
        Ok(())
    }

    unsafe fn post(&mut self, piece: Piece<'_>) -> bool {
        // SAFETY: the caller's promise is the same.
        self.with(|reader, place, _| unsafe { reader.queue(place, piece) })
    }

    fn read_back(&mut self) -> bool {
        false
    }

    fn flush(&mut self) {
        self.with(Reader::flush);
    }

    fn stop(&mut self) {
        self.with(Reader::stop);
    }

    fn poll(&mut self) -> Option<Report> {
        self.with(|reader, place, _| reader.report(place))
    }
}

impl Drop for FabricRail {
    fn drop(&mut self) {
        self.with(Reader::remove);
    }
}
