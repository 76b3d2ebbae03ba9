//! Which memory is registered, and when.

use std::task::Poll;
use std::time::Duration;

use ucp_transport::{Registrar, Registrations, Span};

use super::{Rails, Reaches};
use crate::memory::Held;
use crate::protocol::request::Op;
use crate::protocol::timers::Timer;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Error, ErrorKind};

impl Rails {
    /// How the peer reaches `bytes`. A device that refuses to register them is left out.
    pub fn reaches(
        &self,
        registrations: &Registrations,
        bytes: Span<'_>,
        registrar: &Registrar,
    ) -> Poll<Reaches> {
        let (mut reaches, mut pending) = (Reaches::default(), false);
        for (reach, path) in reaches.0.iter_mut().zip(&self.paths) {
            match registrations.keys(path.rail.device(), bytes, registrar) {
                Poll::Ready(keys) => *reach = keys.ok().map(|keys| keys.remote),
                Poll::Pending => pending = true,
            }
        }
        if pending { Poll::Pending } else { Poll::Ready(reaches) }
    }
}

impl Protocol {
    /// Registers the memory handle of `data` with every device that the worker may use.
    pub fn register(&mut self, data: Held) -> Id {
        let Some(()) = data.with_registrations(Registrations::prepare) else {
            let error = Error::new(ErrorKind::InvalidInput, "a raw range has no memory handle");
            return self.refuse(Verb::Register, None, data, error);
        };
        let id = self.start(Verb::Register, None, data, Op::Waiting);
        self.check_registration(id);
        id
    }

    pub(in crate::protocol) fn check_registration(&mut self, id: Id) {
        let Some(slot) = self.requests.pending(id) else { return };
        let transports = self.routes.transports.iter_mut();
        let devices = match transports.map(|it| it.devices()).collect::<Result<Vec<_>, _>>() {
            Ok(devices) => devices.concat(),
            Err(error) => return self.fail(id, Error::system(ErrorKind::Io, &error)),
        };
        let (bytes, registrar) = (slot.data.span_at(0, usize::MAX), self.context.registrar());
        let results = slot.data.with_registrations(|registrations| {
            let wanted = devices.iter().filter(|_| registrations.area().len > 0);
            wanted.map(|device| registrations.keys(device, bytes, registrar)).collect::<Vec<_>>()
        });
        let mut pending = false;
        for result in results.unwrap_or_default() {
            match result {
                Poll::Ready(Err(error)) => {
                    return self.fail(id, Error::system(ErrorKind::Io, &error));
                }
                result => pending |= result.is_pending(),
            }
        }
        if pending { self.add_timer(Timer::Register(id), 4 * PAUSE) } else { self.finish(id) }
    }
}

/// Whether to register memory for a long transfer, which this counts as a use of its `handle`.
pub(in crate::protocol) fn is_worth_registering(
    handle: Option<&Registrations>,
    len: usize,
) -> bool {
    handle.is_some_and(Registrations::is_reused) || len >= ONE_OFF
}

/// From this length on, registering memory for one transfer costs less than copying it.
pub(in crate::protocol) const ONE_OFF: usize = 256 << 10;
/// How long until the next look at a registration that another thread is making.
pub(in crate::protocol) const PAUSE: Duration = Duration::from_millis(1);
