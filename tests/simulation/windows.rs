//! Puts, gets, leases and revokes. A window is a counter and then cells, and a cell has at most one
//! put that is not settled, so its bytes are always known or between two known states.

use std::rc::Rc;
use std::time::Duration;

use ucp::{Access, Batch, ErrorKind, Key, Lease, Local, Piece, Window};
use ucp_sim::TRAITS;

use crate::Peers;
use crate::atomics::Counter;
use crate::bytes::{joined, payload};
use crate::links::End;
use crate::same::assert_same;
use crate::tasks::{Ending, Temper};
use crate::world::World;

pub struct Exposed {
    pub host: usize,
    pub key: Key,
    /// None once it is being revoked.
    pub window: Option<Window<Local>>,
    pub counter: Counter,
    cells: Vec<Cell>,
    /// One of its keys has been revoked.
    stale: bool,
}

struct Cell {
    start: usize,
    /// Each pending get has a count on it.
    bytes: Rc<[u8]>,
    put: Option<Put>,
    /// While there is one, peers use only its key.
    lease: Option<Leased>,
}

struct Leased {
    lease: Lease<Local>,
    is_revoked: bool,
}

struct Put {
    id: usize,
    from: End,
    /// How many flushes came before it.
    epoch: usize,
    /// The cell, if all of it lands.
    after: Vec<u8>,
    succeeded: bool,
}

/// A window's number, and a cell's.
pub type Place = (usize, usize);

/// A part of a cell, and how a peer names it.
struct Target {
    place: Place,
    within: std::ops::Range<usize>,
    key: Key,
    offset: usize,
}

impl Target {
    /// The same bytes as two pieces.
    fn batch(&self) -> Batch {
        let (len, cut) = (self.within.len(), self.within.len() / 3);
        let back = Piece::new(&self.key, self.offset + cut, len - cut).local(0, cut);
        [back, Piece::new(&self.key, self.offset, cut).local(0, 0)].into_iter().collect()
    }
}

impl World {
    pub fn expose(&mut self, host: usize) {
        let (mut bytes, mut cells) = (vec![0; 8], Vec::new());
        for len in [64, 64, 2000, 5000, self.max_len / 8, self.max_len / 8, self.max_len] {
            let (start, first) = (bytes.len(), payload(self.new_id(), len));
            bytes.extend(first);
            cells.push(Cell { start, bytes: first.into(), put: None, lease: None });
        }
        let buffer = self.buffer(host, &bytes);
        let window = self.hosts[host].worker.expose(buffer, Access::ReadWrite).unwrap();
        let (key, window, counter) = (window.key(), Some(window), Counter::default());
        self.windows.push(Exposed { host, key, window, counter, cells, stale: false });
    }

    /// Mostly the host's newest.
    pub fn some_window(&mut self, host: usize) -> usize {
        let own: Vec<_> =
            (0..self.windows.len()).filter(|it| self.windows[*it].host == host).collect();
        own[if self.random.u8(..8) == 0 { self.random.usize(..own.len()) } else { own.len() - 1 }]
    }

    pub fn has_stale_keys(&self, from: End) -> bool {
        self.windows.iter().any(|it| it.host == self[from.far()].host && it.stale)
    }

    fn cell(&mut self, (window, cell): Place) -> &mut Cell {
        &mut self.windows[window].cells[cell]
    }

    fn some_place(&mut self, host: usize) -> Place {
        let window = self.some_window(host);
        (window, self.random.usize(..self.windows[window].cells.len()))
    }

    fn some_target(&mut self, from: End) -> Target {
        let place = self.some_place(self[from.far()].host);
        let whole = self.cell(place).bytes.len();
        let len = self.random.usize(..=whole);
        let start = self.random.usize(..=whole - len);
        let own = self.windows[place.0].key;
        let cell = self.cell(place);
        let (key, base) = cell.lease.as_ref().map_or((own, cell.start), |it| (it.lease.key(), 0));
        Target { place, within: start..start + len, key, offset: base + start }
    }

    pub fn put(&mut self) {
        let (from, id) = (self.some_end(), self.new_id());
        let (target, host, epoch) = (self.some_target(from), self[from].host, self[from].flushes);
        let (place, bytes) = (target.place, payload(id, target.within.len()));
        let (peers, cell) = (self.peers, self.cell(place));
        if peers == Peers::Honest && (cell.put.is_some() || Rc::strong_count(&cell.bytes) > 1) {
            return;
        }
        let mut after = cell.bytes.to_vec();
        after[target.within.clone()].copy_from_slice(bytes);
        cell.put = Some(Put { id, from, epoch, after, succeeded: false });
        if id % 4 == 1 && bytes.len() <= TRAITS.eager {
            let result = self[from].endpoint.try_put(&target.key, target.offset, bytes);
            self.trace(format_args!("try of put {id} to {place:?} from {from:?}: {result:?}"));
            self.explain(from, &result, &[(ErrorKind::InvalidKey, self.windows[place.0].stale)]);
            let put = &mut self.cell(place).put;
            return *put = put
                .take()
                .filter(|_| matches!(result, Ok(true)))
                .map(|put| Put { succeeded: true, ..put });
        }
        let mut notice = None;
        let request = if id % 8 == 0 {
            let source = vec![self.buffer(host, bytes)];
            self[from].endpoint.put_batch(&target.batch(), source)
        } else if id % 8 == 4 {
            let (source, (number, tag)) =
                (vec![self.buffer(host, bytes)], self.new_message(from, 9));
            // A notice takes its place among the messages only when it is sent.
            (self.messages[number].announces, notice) = (Some((place, id)), Some(number));
            self[from].endpoint.put_batch_notify(
                &target.batch(),
                source,
                tag & !4,
                payload(number, 9),
            )
        } else {
            let source = self.list(host, bytes);
            self[from].endpoint.put(&target.key, target.offset, source)
        };
        let label = format!("put {id} to {place:?} {:?} from {from:?}", target.within);
        self.watch((label, host, Temper::Send), request, move |world, ending| {
            let Ending::Result(result) = ending else { return };
            let stale = world.windows[place.0].stale;
            let possible =
                [(ErrorKind::InvalidKey, stale), (ErrorKind::PathLost, world.may_lose_puts())];
            world.explain(from, &result, &possible);
            if let Some(put) = world.cell(place).put.as_mut().filter(|put| put.id == id) {
                put.succeeded = result.is_ok();
            }
            if let Some(number) = notice {
                world.tell_sender(number, &result);
            }
            world.reuse_either(result);
        });
    }

    pub fn get(&mut self) {
        let (from, id) = (self.some_end(), self.new_id());
        let (target, host, may_lose) =
            (self.some_target(from), self[from].host, self.may_lose_puts());
        let (place, within, len) = (target.place, target.within.clone(), target.within.len());
        let is_stale = self.windows[place.0].stale;
        let cell = self.cell(place);
        // Behind a fence, a get sees a put of its own endpoint.
        let (fenced, hold) = (cell.put.is_some(), cell.bytes.clone());
        let expected = match &cell.put {
            None => hold[within.clone()].to_vec(),
            Some(it) if it.from == from && it.succeeded && !may_lose && !is_stale => {
                it.after[within.clone()].to_vec()
            }
            Some(_) => return,
        };
        if fenced {
            self[from].endpoint.fence();
        }
        let request = if id % 4 == 0 {
            let room = vec![self.buffer(host, &vec![0xaa; len])];
            self[from].endpoint.get_batch(&target.batch(), room)
        } else {
            let room = self.blank(host, len);
            self[from].endpoint.get(&target.key, target.offset, room)
        };
        let label = format!("get {id} of {place:?} {within:?} from {from:?}, fenced: {fenced}");
        self.watch((label, host, Temper::Send), request, move |world, ending| {
            let (Ending::Result(result), _hold) = (ending, hold) else { return };
            let stale = world.windows[place.0].stale;
            world.explain(from, &result, &[(ErrorKind::InvalidKey, stale)]);
            if let Ok(list) = &result
                && !(fenced && (world.may_lose_puts() || stale))
            {
                assert_same(&joined(list), &expected);
            }
            world.reuse_either(result);
        });
    }

    /// B4: a put's notice has come.
    pub fn assert_landed(&self, (window, cell): Place, id: usize) {
        if let Exposed { window: Some(window), cells, .. } = &self.windows[window]
            && let Some(put) = cells[cell].put.as_ref().filter(|put| put.id == id)
        {
            assert!(cells[cell].read(window) == put.after, "the notice passed put {id}");
        }
    }

    /// The flush of this number has succeeded, which settles the puts before it.
    pub fn on_flushed(&mut self, from: End, number: usize) {
        for Exposed { window, cells, .. } in &mut self.windows {
            let Some(window) = window else { continue };
            for cell in cells {
                let Some(put) = cell.put.take_if(|it| it.from == from && it.epoch < number) else {
                    continue;
                };
                // Only the first flush after a put reports its failure.
                cell.settle(window, &put, put.succeeded && put.epoch + 1 == number);
            }
        }
    }

    /// Leases a cell, or takes its lease back and gives it new bytes.
    pub fn lease(&mut self) {
        let host = self.random.usize(..self.hosts.len());
        let (place, id) = (self.some_place(host), self.new_id());
        let Exposed { window: Some(window), cells, stale, .. } = &mut self.windows[place.0] else {
            return;
        };
        let cell = &mut cells[place.1];
        let request = match &mut cell.lease {
            None if cell.put.is_none() && Rc::strong_count(&cell.bytes) == 1 => {
                let (start, end) = (cell.start, cell.start + cell.bytes.len());
                let lease = window.lease([start..start + 9, start + 9..end], Access::ReadWrite);
                return cell.lease = Some(Leased { lease: lease.unwrap(), is_revoked: false });
            }
            Some(leased) if !leased.is_revoked => {
                (leased.is_revoked, *stale) = (true, true);
                if id % 2 == 0 {
                    leased.lease.revoke()
                } else {
                    leased.lease.expire_after(Duration::from_micros(self.random.u64(..300)));
                    leased.lease.ended()
                }
            }
            _ => return,
        };
        self.watch(
            (format!("revoke of {place:?}"), host, Temper::Watched),
            request,
            move |world, it| {
                let Exposed { window, cells, .. } = &mut world.windows[place.0];
                let (Ending::Result(Ok(())), Some(window), cell) =
                    (it, window, &mut cells[place.1])
                else {
                    return;
                };
                (cell.lease, cell.put, cell.bytes) =
                    (None, None, payload(id, cell.bytes.len()).into());
                window.write(cell.start, &cell.bytes).unwrap();
            },
        );
    }

    pub fn revoke_window(&mut self) {
        let host = self.random.usize(..self.hosts.len());
        let number = self.some_window(host);
        let Some(window) = self.windows[number].window.take() else { return };
        self.windows[number].stale = true;
        self.revoke(format!("revoke of window {number}"), host, window);
        self.expose(host);
    }

    pub fn revoke(&mut self, label: String, host: usize, window: Window<Local>) {
        self.watch((label, host, Temper::Watched), window.revoke(), move |world, ending| {
            let Ending::Result(result) = ending else { return };
            if let Ok(buffer) = result.or_else(ucp::Failure::into_buffer) {
                world.reuse(vec![buffer]);
            }
        });
    }

    pub fn audit_windows(&mut self) {
        for Exposed { window, cells, counter, .. } in std::mem::take(&mut self.windows) {
            let Some(window) = window else { continue };
            self.audit_counter(&window, &counter);
            for mut cell in cells {
                match cell.put.take() {
                    Some(put) => cell.settle(&window, &put, false),
                    None => assert_same(&cell.read(&window), &cell.bytes),
                }
            }
        }
    }
}

impl Cell {
    fn read(&self, window: &Window<Local>) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes.len()];
        window.read(self.start, &mut bytes).unwrap();
        bytes
    }

    fn settle(&mut self, window: &Window<Local>, put: &Put, is_whole: bool) {
        let now = self.read(window);
        if is_whole {
            assert!(now == put.after, "put {} is not in memory after its flush", put.id);
        } else if now != put.after {
            let mut states = now.iter().zip(self.bytes.iter().zip(&put.after));
            let is_between = states.all(|(now, (old, new))| now == old || now == new);
            assert!(is_between, "put {} wrote bytes that were not its own", put.id);
        }
        // A get behind a fence must not meet the next put.
        match Rc::get_mut(&mut self.bytes) {
            Some(bytes) => bytes.copy_from_slice(&now),
            None => self.put = Some(Put { after: now, epoch: put.epoch, succeeded: false, ..*put }),
        }
    }
}
