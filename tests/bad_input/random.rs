//! Random frames that look well formed, against random requests.

use fastrand::Rng;
use ucp::{Builder, ErrorKind, Key, TagPattern};

use crate::direct;
use crate::harness::Test;
use crate::harness::case::{Case, Transport};
use crate::requests::{length, post};
use crate::victim::Victim;
use crate::wire::*;

pub fn tests() -> Vec<Test> {
    let tests =
        [case!(random_frames_cost_at_most_their_endpoint), case!(so_do_they_with_direct_access)];
    tests.map(|test| test.only(Transport::is_tcp)).into()
}

/// P8.3, P3.2.
fn random_frames_cost_at_most_their_endpoint(case: &Case) {
    sessions(case.builder());
}

/// P8.3, P3.2. Loans are then read, and keys resolved.
fn so_do_they_with_direct_access(case: &Case) {
    sessions(direct::builder(case));
}

/// The last line of a failure's output gives the seed.
fn sessions(builder: Builder) {
    let victim = Victim::new(builder.memory_budget(1 << 20));
    let (seeds, mut frames) = (500, 0);
    for seed in 0..seeds {
        eprint!("\rseed {seed} ");
        frames += session(&victim, &mut Rng::with_seed(seed));
        while victim.worker.tag_recv(TagPattern::ANY).test().is_some() {}
        for id in 0..3 {
            while victim.worker.am_recv(id).test().is_some() {}
        }
    }
    victim.assert_unharmed();
    assert!(frames > 10 * seeds, "the sessions were too short to show much: {frames} frames");
}

/// Returns how many frames the endpoint survived.
fn session(victim: &Victim, rng: &mut Rng) -> u64 {
    let (mut peer, key) = (victim.admit(), victim.window.key());
    let (mut requests, mut frames) = (Vec::new(), Frames { key, announced: 0 });
    let mut survived = 0;
    while survived < 60 {
        requests.push(post(&peer.endpoint, &key, rng));
        match rng.u8(..8) {
            0 => drop(requests.remove(rng.usize(..requests.len()))),
            1 => requests[rng.usize(..requests.len())].0.abort(),
            _ => {}
        }
        // Keeping in step lets a seed repeat its session.
        peer.lane.send(&[frames.next(rng), FLUSH.with(&[])].concat());
        if peer.lane.next_of(FLUSHED).is_none() {
            break;
        }
        survived += 1;
    }
    peer.lane.hang_up();
    let reason = peer.endpoint.closed().wait();
    // The last is for a close that this side aborted (A8).
    let kinds = [ErrorKind::Protocol, ErrorKind::PeerLost, ErrorKind::Closed, ErrorKind::Aborted];
    assert!(kinds.contains(&reason.kind()), "{reason:?}");
    // In order, since a stream receive waits for the one before it to be taken (S3).
    requests.into_iter().for_each(|(_, finish)| finish());
    survived
}

struct Frames {
    key: Key,
    announced: u64,
}

impl Frames {
    fn next(&mut self, rng: &mut Rng) -> Vec<u8> {
        // Those that usually end the endpoint are rare, so that sessions get somewhere.
        let rare = [
            &[CLOSE, FLUSHED, HEAD, STREAM_LENT, STREAM_TAKEN, STREAM_END][..],
            &[GET_DATA, RESOLVED, REFUSED, FETCHED, GATE, EXTENTS],
            &[RAIL_OPEN, RAIL_OPENED, RAIL_SHUT],
        ]
        .concat();
        let kind = loop {
            let kind = *rng.choice(KINDS).unwrap();
            if !kind.is_handshake() && (!rare.contains(&kind) || rng.u8(..6) == 0) {
                break kind;
            }
        };
        let ([low, high], len) = (name(&self.key), length(rng) as u64);
        let (small, flag, seq) = (rng.u64(..3), rng.u64(..2), rng.u64(..=self.announced));
        let (slot, short, sort) = (rng.u64(..1024), len.min(1000), rng.u64(..3));
        let mut words = match kind {
            ANNOUNCE => vec![self.announced, small, len, u64::from(rng.u8(..8) == 0), 8, 1, sort],
            CREDIT => vec![rng.u64(..4), len, flag],
            WITHDRAW | RECALL => vec![seq],
            HASTEN => vec![seq + 1],
            FETCH => vec![small, 1 + flag, rng.choice([0, 0, 0, len]).unwrap(), flag],
            DATA => vec![seq, 1 + flag, 0],
            LENT => vec![seq, 1 + flag, len, 1, 8, 1],
            DONE => vec![small, rng.u64(..4)],
            SYNC => vec![self.announced, small],
            ACTIVE => vec![small, 8, 2],
            HEAD => vec![0, 8, 2],
            STREAM_END => vec![flag],
            PUT => vec![low, high, small, small + len, small],
            GET => vec![slot, low, high, small, len],
            RESOLVE | GET_LIST => vec![slot, low, high],
            CHECK => vec![slot, low, high, len],
            UPDATE => vec![low, high, 4 * small, rng.u64(..12), len, len, small],
            FETCH_UPDATE => vec![slot, low, high, 4 * small, rng.u64(..12), len, len],
            GET_DATA => vec![small, 0],
            RESOLVED => vec![0, 1 << 20, 3, 1, flag, 8, 1],
            GATE => vec![0, flag, small, 8, 1],
            EXTENTS => vec![0],
            _ => (0..kind.words).map(|_| rng.u64(..3)).collect(),
        };
        // The words at the front of the payload, and the bytes after them.
        let (mut front, rest) = match kind {
            EAGER | SYNC => (vec![], short),
            ACTIVE => (vec![7, short / 2, short / 2], short),
            HEAD => (vec![7, len / 2, len / 2], 0),
            GET_LIST => ([len, 8, 0, len, small, 0][..2 * rng.usize(..4)].to_vec(), 0),
            EXTENTS => (vec![0, 8, len, flag, 0, (1 << 20) - len], 0),
            _ => (vec![], if kind.has_payload { len } else { 0 }),
        };
        self.announced += u64::from([ANNOUNCE, SYNC].contains(&kind));
        if rng.u8(..8) == 0 {
            let extremes = [0, 1, 1023, 1024, 1 << 32, u64::MAX / 2, u64::MAX - 7, u64::MAX];
            if let Some(word) = rng.choice(words.iter_mut().chain(&mut front).collect::<Vec<_>>()) {
                *word = rng.choice(extremes).unwrap();
            }
        }
        let frame = kind.carrying(&words, &[bytes_of(&front), vec![7; rest as usize]].concat());
        if kind == ANNOUNCE && sort == 2 {
            return [head(&[words[2] / 2, words[2].div_ceil(2)]), frame].concat();
        }
        if kind == EXTENTS && rng.bool() {
            let resolved = RESOLVED.with(&[0, 1 << 20, 3, 0, 0, 0, 0]);
            return [GATE.with(&[0, 1, 1, 8, 1]).repeat(2), frame, resolved].concat();
        }
        frame
    }
}
