//! Transfers that are done a piece at a time, so that small messages and aborts can pass them.

use std::collections::VecDeque;

use super::peer::Peer;
use super::rails::PAUSE;
use super::service::BYTES_PER_TURN;
use super::table::enqueue;
use super::timers::Timer;
use super::{Id, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    /// Send an announced message that has been fetched.
    Data(Id),
    /// Send a put.
    Put(Id),
    /// Answer the peer's get or resolve in this slot.
    Reply(usize),
    /// Copy this message from the sender's memory.
    Pull(Id),
    /// Copy a put or a get to or from the peer's memory.
    Copy(Id),
    /// Post the pieces of this haul.
    Haul(Id),
}

/// How far one step got.
pub(super) enum Progress {
    /// It moved this many bytes, and there are more.
    More(usize),
    /// It moved this many bytes, and the job is over.
    Done(usize),
    /// The lane or the rails are full.
    Blocked,
    /// Another thread is registering its memory.
    Registering,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    /// Direct copies, and hauls.
    Copies,
    /// Hauls of one short piece.
    ShortCopies,
    /// Sends of one short frame.
    Short,
    Long,
}

#[derive(Default)]
pub(super) struct Jobs {
    queues: [VecDeque<Job>; 4],
    /// How much each queue's front job has moved since it got there.
    shares: [usize; 4],
}

impl Jobs {
    /// Whether a job has taken more than a turn.
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.shares != [0; 4]
    }

    #[inline]
    pub fn has(&self, queue: Queue) -> bool {
        !self.queues[queue as usize].is_empty()
    }
}

impl Protocol {
    pub(super) fn add_job(&mut self, peer: Id, queue: Queue, job: Job) {
        let Peer { jobs, rails, .. } = &mut *self.peers[peer];
        enqueue(&mut jobs.queues[queue as usize], job, |job| match *job {
            Job::Data(id) | Job::Put(id) | Job::Copy(id) => self.requests.is_pending(id),
            Job::Pull(message) => self.matching.messages.get(message).is_some(),
            Job::Haul(id) => rails.has_haul(id),
            Job::Reply(_) => true,
        });
        self.activate(peer);
    }

    /// Queues a job that sends `len` bytes in frames.
    pub(super) fn add_send_job(&mut self, peer: Id, len: usize, job: Job) {
        let short = len <= self.peers[peer].out.traits.eager;
        self.add_job(peer, if short { Queue::Short } else { Queue::Long }, job);
    }

    /// Returns whether anything moved.
    #[inline]
    pub(super) fn run_jobs(&mut self, peer: Id, queue: Queue) -> bool {
        self.peers[peer].jobs.has(queue) && self.run(peer, queue)
    }

    #[inline(never)]
    fn run(&mut self, peer: Id, kind: Queue) -> bool {
        let (queue, mut spent) = (kind as usize, 0);
        if self.peers[peer].paused && self.peers[peer].jobs.shares[queue] > 0 {
            self.activate(peer);
            return true;
        }
        while let Some(job) = self.peers[peer].jobs.queues[queue].pop_front() {
            let progress = match job {
                Job::Data(id) => self.send_data(peer, id),
                Job::Put(id) => self.send_put(peer, id),
                Job::Reply(slot) => self.send_reply(peer, slot),
                Job::Pull(message) => self.pull(peer, message),
                Job::Copy(id) => self.copy(peer, id),
                Job::Haul(id) => self.post_piece(peer, id),
            };
            let Jobs { queues, shares } = &mut self.peers[peer].jobs;
            let (queue, share) = (&mut queues[queue], &mut shares[queue]);
            match progress {
                Progress::Blocked => {
                    queue.push_front(job);
                    break;
                }
                Progress::Registering => {
                    self.add_timer(Timer::Job(peer, kind, job), PAUSE);
                    continue;
                }
                Progress::More(len) if *share + len < SHARE => {
                    queue.push_front(job);
                    (spent, *share) = (spent + len, *share + len);
                }
                Progress::More(len) => {
                    queue.push_back(job);
                    (spent, *share) = (spent + len, 0);
                }
                Progress::Done(len) => (spent, *share) = (spent + len + STEP_COST, 0),
            }
            if spent >= BYTES_PER_TURN && !queue.is_empty() {
                self.activate(peer);
                break;
            }
        }
        self.moved += spent;
        spent > 0
    }
}

/// The most that one direct copy moves.
pub(super) const COPY_CHUNK: usize = 1 << 20;
/// What one piece of a transfer counts for besides its bytes, which bounds the pieces in a turn.
pub(super) const PIECE_COST: usize = 64;
/// After this much, a job lets the others have a go.
const SHARE: usize = 8 << 20;
/// What a job counts for however few its bytes, which bounds the jobs in a turn.
const STEP_COST: usize = 1 << 10;
