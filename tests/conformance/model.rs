//! Seeded random runs, checked against plain models.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ucp::{ActiveMessage, Request, op};

use crate::harness::*;
use crate::lists::{cuts, joined, overwrite_all};

/// T1, T2, A1, A2, P5.2.
fn matching_agrees_with_two_plain_lists<M: Mode>(lab: &Lab<M>) {
    let hub = lab.worker();
    let peers = [(); 2].map(|()| lab.link(&lab.worker(), &hub));
    let lens = [0, 8, 100, peers[0].0.eager() + 1];
    let mut random = lab.random(0);
    let (mut model, mut receives, mut sends) = (Model::default(), BTreeMap::new(), BTreeMap::new());
    for id in 0..1200 {
        let (peer, tag) = (random.usize(..2), random.u64(..32));
        let chosen = random.choice(receives.keys().copied().collect::<Vec<_>>());
        match (random.u8(..10), chosen) {
            (0..3, _) => {
                let len = lens[random.usize(..lens.len())];
                sends.insert(id, peers[peer].0.tag_send(tag, pattern(id, len)));
                model.offer(Sent { id, peer, tag, len });
                lab.sync(&peers[peer].0, &peers[peer].1);
            }
            (3..6, _) | (_, None) => {
                let (mask, from) = (random.u64(..32), random.bool().then_some(peer));
                let (wanted, buffer) = (TagPattern::masked(tag, mask), vec![0; lens[3]]);
                let receive = match from {
                    Some(peer) => peers[peer].1.tag_recv_into(wanted, buffer),
                    None => hub.tag_recv_into(wanted, buffer),
                };
                receives.insert(id, receive);
                model.post(Wanted { id, from, tag, mask });
            }
            (6, _) => {
                let Some(sent) = random.choice(&model.unexpected).copied() else { continue };
                // One that a receive has had may be on its way, which makes the outcome a race.
                if sent.len == lens[3] && !model.ever_matched.contains(&sent.id) {
                    lab.cancel(sends.remove(&sent.id).unwrap(), How::ALL[id % 5]);
                    model.unexpected.retain(|it| it.id != sent.id);
                    lab.sync(&peers[sent.peer].0, &peers[sent.peer].1);
                }
            }
            (action, Some(chosen)) => {
                let (receive, expected) = (receives.remove(&chosen).unwrap(), model.end(chosen));
                let result = match (action, expected) {
                    (7, _) => lab.interrupt(receive, How::Drop),
                    (8, Some(_)) => Some(Ok(lab.ok(receive))),
                    _ => lab.interrupt(receive, How::Abort),
                };
                if let Some(Ok(received)) = result {
                    let sent = expected.unwrap_or_else(|| panic!("step {id} matched nothing"));
                    assert_eq!(
                        (received.tag, received.sender),
                        (sent.tag, peers[sent.peer].1.id())
                    );
                    assert_same(received.bytes(), pattern(sent.id, sent.len));
                } else if let Some(sent) = expected {
                    model.offer(sent);
                }
            }
        }
    }
    model.posted.clear();
    receives.retain(|id, _| model.matched.contains_key(id));
    drop(receives);
    let mut left: Vec<_> = model.matched.into_values().chain(model.unexpected).collect();
    left.sort_by_key(|sent| sent.id);
    for sent in left {
        assert_same(
            &lab.ok(peers[sent.peer].1.tag_recv(TagPattern::ANY)),
            pattern(sent.id, sent.len),
        );
    }
    peers.iter().for_each(|(a, b)| lab.assert_no_message(a, b));
}

#[derive(Default)]
struct Model {
    posted: Vec<Wanted>,
    /// In the order of sending.
    unexpected: Vec<Sent>,
    /// By receive.
    matched: BTreeMap<usize, Sent>,
    ever_matched: BTreeSet<usize>,
}

#[derive(Clone, Copy)]
struct Sent {
    id: usize,
    peer: usize,
    tag: u64,
    len: usize,
}

struct Wanted {
    id: usize,
    from: Option<usize>,
    tag: u64,
    mask: u64,
}

impl Wanted {
    fn takes(&self, sent: &Sent) -> bool {
        (sent.tag ^ self.tag) & self.mask == 0 && self.from.is_none_or(|peer| peer == sent.peer)
    }
}

impl Model {
    fn offer(&mut self, sent: Sent) {
        if let Some(at) = self.posted.iter().position(|wanted| wanted.takes(&sent)) {
            let wanted = self.posted.remove(at);
            self.pair(&wanted, sent);
        } else {
            let at = self.unexpected.partition_point(|it| it.id < sent.id);
            self.unexpected.insert(at, sent);
        }
    }

    fn post(&mut self, wanted: Wanted) {
        if let Some(at) = self.unexpected.iter().position(|sent| wanted.takes(sent)) {
            let sent = self.unexpected.remove(at);
            self.pair(&wanted, sent);
        } else {
            self.posted.push(wanted);
        }
    }

    fn pair(&mut self, wanted: &Wanted, sent: Sent) {
        self.matched.insert(wanted.id, sent);
        self.ever_matched.insert(sent.id);
    }

    /// Removes a receive, and returns the message that it had.
    fn end(&mut self, receive: usize) -> Option<Sent> {
        self.posted.retain(|wanted| wanted.id != receive);
        self.matched.remove(&receive)
    }
}

/// P5.1, P5.2, P2.3, A1, A2, P8.1: nothing waits for anything, so every race is open.
fn each_message_arrives_as_its_send_says_whatever_is_aborted<M: Mode>(lab: &Lab<M>) {
    for (round, budget) in [(0, 0), (1, MIB), (2, 256 * MIB)] {
        let (a, b) = lab.pair_with(|it| it.memory_budget(budget).max_announced(0));
        let mut random = lab.random(round);
        let (mut lens, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        let (mut outcomes, mut arrived) = (BTreeMap::new(), BTreeSet::new());
        let mut settle = |tag, result: Result<_, ucp::Failure<_>>| {
            outcomes.insert(tag, result.as_ref().err().map(|failure| failure.outcome()));
            result.map_or_else(reuse, overwrite);
        };
        let mut note = |tag: u64, bytes: &[u8], lens: &[usize]| {
            assert_same(bytes, pattern(tag as usize, lens[tag as usize]));
            assert!(arrived.insert(tag), "message {tag} arrived twice");
        };
        for _ in 0..2500 {
            let (store, how) = (STORES[random.usize(..2)], How::ALL[random.usize(..5)]);
            match random.u8(..12) {
                0..2 => {
                    let (tag, len) = (lens.len() as u64, random_len(&mut random));
                    lens.push(len);
                    sends.push((tag, a.tag_send(tag, a.copy(store, pattern(tag as usize, len)))));
                }
                2 if !sends.is_empty() => {
                    let (tag, send) = sends.swap_remove(random.usize(..sends.len()));
                    settle(tag, lab.interrupt(send, How::Abort).unwrap());
                }
                3..6 if receives.len() < 8 => {
                    receives
                        .push(b.tag_recv_into(TagPattern::ANY, b.blank(Store::Library, MAX_LEN)));
                }
                6..8 if !receives.is_empty() => {
                    let receive = receives.swap_remove(random.usize(..receives.len()));
                    if let Some(Ok(received)) = lab.interrupt(receive, how) {
                        note(received.tag, received.bytes(), &lens);
                    }
                }
                8 if random.u8(..10) == 0 => drop(a.flush()),
                _ => _ = if random.bool() { &a } else { &b }.worker.progress(),
            }
        }
        drop(receives);
        let close = a.close();
        loop {
            match lab.finish(b.tag_recv(TagPattern::ANY)) {
                Ok(message) => note(message.tag(), &message, &lens),
                Err(error) if error.kind() == ErrorKind::AbortedByPeer => {}
                result => break drop(failed(result, ErrorKind::Closed)),
            }
        }
        lab.ok(close);
        sends.into_iter().for_each(|(tag, send)| settle(tag, Ok(lab.ok(send))));
        for (tag, outcome) in outcomes.into_iter().filter(|(_, it)| *it != Some(Outcome::Unknown)) {
            assert_eq!(arrived.contains(&tag), outcome.is_none(), "message {tag}: {outcome:?}");
        }
    }
}

/// The same for active and synchronous messages in lists, which are claimed first: M1, M5, T9 to T11, L1.
fn each_claimed_message_arrives_as_its_send_says_whatever_is_aborted<M: Mode>(lab: &Lab<M>) {
    for (round, budget) in [(0, 0), (1, 2 * MIB)] {
        let (a, b) = lab.pair_with(|it| it.memory_budget(budget).max_announced(0));
        let mut random = lab.random(round);
        let (mut lens, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        let (mut claims, mut taken, mut active) = (Vec::new(), Vec::new(), Vec::new());
        let (mut outcomes, mut arrived, mut rejected) = (vec![], BTreeSet::new(), BTreeSet::new());
        let mut settle = |n: usize, result: Result<_, ucp::Failure<_>>| {
            outcomes.push((n, result.as_ref().err().map(|failure| failure.outcome())));
            overwrite_all(result.unwrap_or_else(|failure| failure.into_buffer().unwrap()));
        };
        let mut note = |n: usize, bytes: &[u8], lens: &[usize]| {
            assert_same(&bytes[..lens[n]], pattern(n, lens[n]));
            assert!(arrived.insert(n), "message {n} arrived twice");
        };
        let number =
            |it: &ActiveMessage<M>| usize::from_le_bytes(*it.header().first_chunk().unwrap());
        for step in 0..lab.many(3000) {
            let (store, how) = (STORES[random.usize(..2)], How::ALL[random.usize(..5)]);
            match random.u8(..24) {
                0..3 => {
                    let (n, len) = (lens.len(), random_len(&mut random));
                    let source = a.copies(store, pattern(n, len), &cuts(step, len));
                    let header =
                        [&n.to_le_bytes(), pattern(0, random.usize(..8 * KIB - 8))].concat();
                    lens.push(len);
                    sends.push(match random.u8(..4) {
                        0 => (n, a.tag_send(n as u64, source)),
                        1 => (n, a.tag_send_sync(n as u64, source)),
                        _ => (n, a.am_send(1, &header, source)),
                    });
                }
                3 if !sends.is_empty() => {
                    let (n, send) = sends.swap_remove(random.usize(..sends.len()));
                    settle(n, lab.interrupt(send, How::Abort).unwrap());
                }
                4 if !sends.is_empty() => sends[random.usize(..sends.len())].1.abort_if_unmatched(),
                5..7 => claims.extend(b.try_tag_claim(TagPattern::ANY)),
                7..9 => taken.extend(b.am_recv(1).test().map(Result::unwrap)),
                9..11 if let Some(claim) = claims.pop() => {
                    let into = b.blanks(store, &cuts(step, claim.envelope().len));
                    receives.push((claim.envelope().tag as usize, claim.recv_into(into)));
                }
                11..13 if let Some(message) = taken.pop() => {
                    let into = b.blanks(store, &cuts(step, message.total_len()));
                    active.push((number(&message), message.recv_into(into)));
                }
                13 if random.u8(..4) == 0 => {
                    claims.pop();
                    rejected.extend(taken.pop().as_ref().map(number));
                }
                14..17 if !(receives.is_empty() && active.is_empty()) => {
                    let at = random.usize(..receives.len() + active.len());
                    let (n, result) = match at.checked_sub(receives.len()) {
                        None => (receives[at].0, lab.interrupt(receives.swap_remove(at).1, how)),
                        Some(at) => (active[at].0, lab.interrupt(active.swap_remove(at).1, how)),
                    };
                    if let Some(Ok(received)) = result {
                        note(n, &joined(&received.buffer), &lens);
                    }
                }
                17 if random.u8(..10) == 0 => drop(a.flush()),
                _ => _ = if random.bool() { &a } else { &b }.worker.progress(),
            }
        }
        drop((receives, active, claims));
        rejected.extend(taken.drain(..).map(|message| number(&message)));
        let close = a.close();
        lab.until(|| {
            let was_closed = b.is_closed();
            let active = b.worker.am_recv(1).test().map(Result::unwrap);
            let receive =
                active.map(|it| (number(&it), lab.finish(it.recv_into(vec![0; MAX_LEN]))));
            let Some((n, receive)) = receive.or_else(|| {
                let claim = b.try_tag_claim(TagPattern::ANY)?;
                Some((claim.envelope().tag as usize, lab.finish(claim.recv_into(vec![0; MAX_LEN]))))
            }) else {
                return was_closed;
            };
            match receive {
                Ok(received) => note(n, received.bytes(), &lens),
                result => drop(failed(result, ErrorKind::AbortedByPeer)),
            }
            false
        });
        assert!(lab.finish(close).err().is_none_or(|it| it.kind() == ErrorKind::Rejected));
        sends.into_iter().for_each(|(n, send)| settle(n, lab.finish(send)));
        for (n, outcome) in outcomes.into_iter().filter(|(_, it)| *it != Some(Outcome::Unknown)) {
            let expected = outcome.is_none() && !rejected.contains(&n);
            assert_eq!(arrived.contains(&n), expected, "message {n}: {outcome:?}");
        }
        assert_eq!(b.worker.usage(), ucp::Usage::default());
    }
}

/// S1 to S3, A4, P5.2, P8.1.
fn a_stream_survives_random_sizes_aborts_and_drops<M: Mode>(lab: &Lab<M>) {
    for (round, budget) in [(0, 0), (1, 256 * MIB)] {
        let (a, b) = lab.pair_with(|it| it.memory_budget(budget));
        let mut random = lab.random(round);
        let whole = pattern(round as usize, 2 * lab.large());
        let (mut unsent, mut unread) = (whole, whole);
        let mut receives: VecDeque<Request<op::Read<Vec<u8>>, M>> = VecDeque::new();
        for _ in 0..2500 {
            let len = random_len(&mut random);
            match random.u8(..10) {
                0 => {
                    let piece = unsent.split_off(..len.min(unsent.len())).unwrap();
                    if !(piece.len() <= a.eager() && a.try_stream_send(piece).unwrap()) {
                        a.stream_send(a.copy(STORES[len % 2], piece)).detach();
                    }
                }
                1 if receives.len() < 4 => receives.push_back(b.stream_recv(vec![0; len])),
                2 if receives.len() < 4 => receives.push_back(b.stream_recv_exact(vec![0; len])),
                3 if !receives.is_empty() => {
                    let receive = receives.remove(random.usize(..receives.len())).unwrap();
                    let (buffer, count) = match lab.interrupt(receive, How::ALL[len % 5]) {
                        None => continue,
                        Some(Ok(filled)) => filled,
                        Some(Err(failure)) => {
                            let count = stream_count(failure.outcome());
                            (failure.into_buffer().unwrap(), count)
                        }
                    };
                    assert_same(&buffer[..count], unread.split_off(..count).unwrap());
                }
                4 if !receives.is_empty() => drop(receives.pop_front()),
                _ => _ = if random.bool() { &a } else { &b }.worker.progress(),
            }
        }
        drop(receives);
        a.stream_shutdown().detach();
        lab.assert_reads(&b, &unread[..unread.len() - unsent.len()]);
        lab.assert_eof(&b);
        lab.ok(a.close());
    }
}

/// Each of the larger orders of magnitude is as likely as the next.
fn random_len(random: &mut fastrand::Rng) -> usize {
    let limit = if random.u8(..4) == 0 { 64 } else { MAX_LEN >> random.u32(..9) };
    random.usize(..=limit)
}

const MAX_LEN: usize = 320 * KIB;

conformance!(
    matching_agrees_with_two_plain_lists,
    each_message_arrives_as_its_send_says_whatever_is_aborted,
    each_claimed_message_arrives_as_its_send_says_whatever_is_aborted,
    a_stream_survives_random_sizes_aborts_and_drops,
);
