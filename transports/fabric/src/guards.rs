//! How a reader learns that bytes were still on offer after it had read them: it asks their owner,
//! in a frame of the lane's own. RMA has no order that would let it look for itself.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use ucp_transport::{Grant, Header, Ticket, malformed};

#[derive(Default)]
pub(crate) struct Guards {
    /// By stamp, each with whether the peer has marked it.
    standing: Arc<Mutex<HashMap<u64, bool>>>,
    last_stamp: u64,
    /// The questions that have not been sent, how many have and are open, and the answers.
    questions: VecDeque<Header>,
    open: usize,
    verdicts: VecDeque<bool>,
}

struct Guard {
    standing: Arc<Mutex<HashMap<u64, bool>>>,
    stamp: u64,
    is_marked: bool,
}

impl Guards {
    pub fn issue(&mut self) -> Box<dyn Grant> {
        self.last_stamp += 1;
        self.standing.lock().insert(self.last_stamp, false);
        Box::new(Guard {
            standing: self.standing.clone(),
            stamp: self.last_stamp,
            is_marked: false,
        })
    }

    pub fn check(&mut self, ticket: &Ticket, marks: bool) {
        self.questions.push_back(frame(if marks { MARK } else { LOOK }, ticket.stamp));
    }

    /// The next one to send.
    pub fn question(&mut self) -> Option<Header> {
        self.questions.pop_front_if(|_| self.open < MAX_OPEN).inspect(|_| self.open += 1)
    }

    pub fn verdict(&mut self) -> Option<bool> {
        self.verdicts.pop_front()
    }

    /// Takes a frame of the kind [`KIND`], and returns the reply to it.
    pub fn take(&mut self, header: &Header) -> io::Result<Option<Header>> {
        match *header.words() {
            [question @ (LOOK | MARK), stamp] => {
                let mut standing = self.standing.lock();
                let guard = standing.get_mut(&stamp).map(|marked| *marked |= question == MARK);
                Ok(Some(frame(VERDICT, guard.is_some().into())))
            }
            [VERDICT, stood] if self.open > 0 => {
                self.open -= 1;
                self.verdicts.push_back(stood != 0);
                Ok(None)
            }
            _ => Err(malformed("a bad frame about a guard")),
        }
    }
}

impl Grant for Guard {
    fn ticket(&self) -> Ticket {
        Ticket { place: 1, address: 0, stamp: self.stamp }
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn revoke(&mut self) -> u64 {
        self.is_marked |= self.standing.lock().remove(&self.stamp) == Some(true);
        0
    }

    fn is_in_doubt(&self) -> bool {
        self.is_marked
    }

    fn is_quiet(&self) -> bool {
        true
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.revoke();
    }
}

fn frame(what: u64, value: u64) -> Header {
    Header { kind: KIND, count: 2, words: [what, value, 0, 0, 0, 0, 0] }
}

/// The protocol's kinds start after it.
pub(crate) const KIND: u8 = 0;
const LOOK: u64 = 0;
const MARK: u64 = 1;
const VERDICT: u64 = 2;
/// This bounds the replies that wait at the peer.
const MAX_OPEN: usize = 1024;
