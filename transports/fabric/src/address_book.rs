//! The peers in an endpoint's address vector. Several lanes may lead to one.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::ofi::{Address, Endpoint};

#[derive(Default)]
pub(crate) struct AddressBook {
    /// By name, each with its number of users.
    peers: HashMap<Arc<[u8]>, (Address, usize)>,
    /// Those that have none, oldest first. Removing one closes its connection, which the peer may be
    /// using for a new lane, and a message that was injected may still be leaving. So the last few
    /// stay, and each for a while.
    idle: VecDeque<(Arc<[u8]>, Instant)>,
}

/// One use of an address, until it is released.
pub(crate) struct Contact {
    name: Arc<[u8]>,
    pub address: Address,
}

impl AddressBook {
    pub fn acquire<T>(&mut self, endpoint: &mut Endpoint<T>, name: &[u8]) -> io::Result<Contact> {
        let name = Arc::<[u8]>::from(name);
        if !self.peers.contains_key(&name) {
            let address = endpoint.insert(&name)?;
            // Two spellings of one address would have it removed while it is in use.
            if self.peers.values().any(|(known, _)| *known == address) {
                return Err(ucp_transport::malformed("a fabric address that is another peer's"));
            }
            self.peers.insert(name.clone(), (address, 0));
        }
        self.idle.retain(|(idle, _)| *idle != name);
        let (address, users) = self.peers.get_mut(&name).expect("it has just been added");
        *users += 1;
        Ok(Contact { address: *address, name })
    }

    /// # Safety
    /// The contact must be this book's and this endpoint's, with none of its operations in flight.
    pub unsafe fn release<T>(&mut self, endpoint: &mut Endpoint<T>, Contact { name, .. }: Contact) {
        let (_, users) = self.peers.get_mut(&name).expect("it stays while it has users");
        *users -= 1;
        self.idle.extend((*users == 0).then(|| (name, Instant::now())));
        while self.idle.len() > IDLE
            && let Some((oldest, _)) =
                self.idle.pop_front_if(|(_, since)| since.elapsed() > SETTLED)
            && let Some((address, _)) = self.peers.remove(&oldest)
        {
            // SAFETY: all its users have made that promise.
            unsafe { endpoint.remove(address) };
        }
    }
}

const IDLE: usize = 16;
const SETTLED: Duration = Duration::from_secs(1);
