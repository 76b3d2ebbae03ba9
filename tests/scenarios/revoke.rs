//! Taking a window or a lease back from a peer that is using it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ucp::{Access, Buffer, Endpoint, Error, ErrorKind, GenericWorker, Key, Lease, Local, Window};

use crate::harness::case::{Build, Case, MIB, Memory};
use crate::harness::child::{Child, Role};
use crate::harness::host::{accept_parent, connect_child};
use crate::harness::{Test, eventually, fails_as, pattern, until_caught};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(no_byte_of_a_running_writer_lands_after_a_revoke).each_memory(),
        each_worker!(a_writer_stopped_inside_a_write_gives_the_buffer_up_when_it_resumes)
            .each_memory(),
        each_worker!(a_writer_stopped_inside_a_write_gives_the_buffer_up_when_it_is_killed)
            .only(|it| it.direct),
        each_worker!(closing_by_force_does_not_free_what_a_stopped_writer_can_reach)
            .only(|it| it.direct),
        each_worker!(a_killed_writer_does_not_delay_a_revoke).each_memory(),
        each_worker!(a_stopped_reader_neither_delays_a_revoke_nor_sees_later_bytes).each_memory(),
        each_worker!(a_stopped_writer_never_corrupts_a_recycled_block).each_memory(),
        each_worker!(a_stopped_reader_never_succeeds_in_reading_a_recycled_block).each_memory(),
    ]
}

/// P6.1, P6.3, R4.
fn no_byte_of_a_running_writer_lands_after_a_revoke<M: Build>(case: &Case) {
    let owner = Owner::<M>::new(case, write);
    for _ in 0..case.scaled(20, 4) {
        owner.assert_quiet(owner.window_in_use().revoke().wait().unwrap());
    }
}

/// P2.5, P6.1, A11. A writer that is not direct can delay nothing.
fn a_writer_stopped_inside_a_write_gives_the_buffer_up_when_it_resumes<M: Build>(case: &Case) {
    let owner = Owner::<M>::new(case, write);
    if case.transport().direct && case.memory == Memory::Library {
        let reclaim = owner.catch_writer();
        owner.peer.resume();
        owner.assert_quiet(owner.reclaim(reclaim));
    } else {
        for _ in 0..case.scaled(5, 3) {
            let window = owner.window_in_use();
            owner.peer.stop();
            owner.assert_quiet(window.revoke().wait().unwrap());
        }
    }
}

/// P2.5, A11.
fn a_writer_stopped_inside_a_write_gives_the_buffer_up_when_it_is_killed<M: Build>(case: &Case) {
    let mut owner = Owner::<M>::new(case, write);
    let reclaim = owner.catch_writer();
    owner.peer.kill();
    assert_eq!(owner.reclaim(reclaim).len(), LEN);
}

/// P2.5, C5.
fn closing_by_force_does_not_free_what_a_stopped_writer_can_reach<M: Build>(case: &Case) {
    let mut owner = Owner::<M>::new(case, write);
    let mut reclaim = owner.catch_writer();
    owner.endpoint.force_close();
    // The worker looks at the revoke several times meanwhile.
    owner.worker.tag_recv(u64::MAX).timeout(Duration::from_millis(60)).wait().unwrap_err();
    assert!(reclaim.test().is_none());
    owner.peer.kill();
    assert_eq!(owner.reclaim(reclaim).len(), LEN);
}

/// P6.1.
fn a_killed_writer_does_not_delay_a_revoke<M: Build>(case: &Case) {
    for _ in 0..case.scaled(3, 1) {
        let mut owner = Owner::<M>::new(case, write);
        let window = owner.window_in_use();
        owner.peer.kill();
        assert_eq!(window.revoke().wait().unwrap().len(), LEN);
    }
}

/// P6.2.
fn a_stopped_reader_neither_delays_a_revoke_nor_sees_later_bytes<M: Build>(case: &Case) {
    let owner = Owner::<M>::new(case, read);
    for _ in 0..case.scaled(20, 4) {
        let window = owner.expose();
        owner.stop_reader();
        owner.assert_quiet(window.revoke().wait().unwrap());
    }
}

/// E3, P6.1, A12.
fn a_stopped_writer_never_corrupts_a_recycled_block<M: Build>(case: &Case) {
    let owner = Owner::<M>::new(case, write);
    let pool = owner.worker.expose(case.buffer(&owner.worker, LEN), Access::Write).unwrap();
    let direct = case.transport().direct && case.memory == Memory::Library;
    let mut rounds = 0;
    until_caught("the writer inside a write", || {
        let lease = owner.lease(&pool, Access::Write);
        owner.await_puts(&pool, LEN / 2);
        owner.peer.stop();
        let result = lease.revoke().timeout(Duration::from_millis(20)).wait();
        let caught = result.is_err();
        if caught {
            assert!(direct, "a writer that is not direct delayed a revoke");
            fails_as(result, ErrorKind::TimedOut);
            fails_as(pool.lease([0..1, 2..3], Access::Write), ErrorKind::Leased);
            let ended = lease.ended();
            assert!(!lease.is_live() && !ended.is_finished());
            owner.peer.resume();
            ended.wait().unwrap();
        }
        owner.recycle(&pool);
        rounds += 1;
        caught || (!direct && rounds == case.scaled(5, 2))
    });
}

/// E3, P6.2.
fn a_stopped_reader_never_succeeds_in_reading_a_recycled_block<M: Build>(case: &Case) {
    let owner = Owner::<M>::new(case, read);
    let pool = owner.worker.expose(case.buffer(&owner.worker, LEN), Access::Read).unwrap();
    for _ in 0..case.scaled(10, 3) {
        let lease = owner.lease(&pool, Access::Read);
        owner.stop_reader();
        lease.revoke().wait().unwrap();
        owner.recycle(&pool);
    }
}

struct Owner<M: Build> {
    case: Case,
    peer: Child,
    endpoint: Endpoint<M>,
    worker: GenericWorker<M>,
}

impl<M: Build> Owner<M> {
    fn new(case: &Case, role: Role) -> Self {
        let worker = case.worker::<M>();
        let (peer, endpoint) = connect_child(case, &worker, role);
        Self { case: *case, peer, endpoint, worker }
    }

    fn expose(&self) -> Window<M> {
        let window = self.worker.expose(self.case.buffer(&self.worker, LEN), Access::ReadWrite);
        let window = window.unwrap();
        self.endpoint.tag_send(KEY, window.key().to_bytes()).wait().unwrap();
        window
    }

    /// Lends all of a pool, its second half first.
    fn lease(&self, pool: &Window<M>, access: Access) -> Lease<M> {
        pool.write(0, &vec![0; LEN]).unwrap();
        let lease = pool.lease([LEN / 2..LEN, 0..LEN / 2], access).unwrap();
        self.endpoint.tag_send(KEY, lease.key().to_bytes()).wait().unwrap();
        lease
    }

    fn window_in_use(&self) -> Window<M> {
        let window = self.expose();
        self.await_puts(&window, 0);
        window
    }

    /// Waits until the writer's third put has begun to land at `offset`.
    fn await_puts(&self, window: &Window<M>, offset: usize) {
        eventually("puts land", || {
            self.worker.progress();
            (window.atomic_u64(offset).unwrap().load(Relaxed) >= 3).then_some(())
        });
    }

    fn stop_reader(&self) {
        self.endpoint.tag_recv(READING).wait().unwrap();
        // It moves the stop to some other point of a get.
        let pause = Duration::from_micros(fastrand::u64(..500));
        self.worker.tag_recv(u64::MAX).timeout(pause).wait().unwrap_err();
        self.peer.stop();
    }

    /// Leaves the writer stopped in the middle of a direct write.
    fn catch_writer(&self) -> ucp::Reclaim<Buffer> {
        let mut caught = None;
        until_caught("the writer inside a write", || {
            let window = self.window_in_use();
            self.peer.stop();
            match window.revoke().timeout(Duration::from_millis(20)).wait() {
                Ok(buffer) => self.assert_quiet(buffer),
                Err(failure) => {
                    assert_eq!(failure.kind(), ErrorKind::TimedOut, "{failure}");
                    caught = Some(failure.into_buffer().unwrap_err());
                }
            }
            caught.is_some()
        });
        let mut reclaim = caught.unwrap();
        assert!(reclaim.test().is_none());
        reclaim
    }

    fn reclaim(&self, mut reclaim: ucp::Reclaim<Buffer>) -> Buffer {
        if M::HAS_THREAD {
            return reclaim.wait().unwrap();
        }
        eventually("the buffer is quiet", || {
            self.worker.progress();
            reclaim.test().map(Result::unwrap)
        })
    }

    /// Refills the buffer, and lets the peer run until it has been refused.
    fn assert_quiet(&self, buffer: Buffer) {
        let buffer = pattern::fill(buffer, 2);
        self.peer.resume();
        self.endpoint.tag_recv(REFUSED).wait().unwrap();
        pattern::check(&buffer, 2, 0);
    }

    /// The same for a pool whose lease has been revoked.
    fn recycle(&self, pool: &Window<M>) {
        let mut bytes = pattern::bytes(LEN, 2);
        pool.write(0, &bytes).unwrap();
        self.peer.resume();
        self.endpoint.tag_recv(REFUSED).wait().unwrap();
        pool.read(0, &mut bytes).unwrap();
        pattern::check(&bytes, 2, 0);
    }
}

/// Puts the whole window again and again, with a count in its first word.
fn write(case: &Case) {
    use_windows(case, |endpoint, key, mut source, round| {
        source[..8].copy_from_slice(&round.to_ne_bytes());
        let source = endpoint.put(key, 0, source).wait()?;
        endpoint.flush().wait().map(|()| source)
    });
}

/// Gets the whole window again and again. Only after its revoke has it a byte other than zero.
fn read(case: &Case) {
    use_windows(case, |endpoint, key, buffer, round| {
        let buffer = endpoint.get(key, 0, buffer).wait()?;
        // Looking at few bytes keeps this process inside a get for most of the time.
        assert!(buffer.iter().rev().step_by(64 << 10).all(|byte| *byte == 0), "a later byte");
        if round == 1 {
            endpoint.tag_send(READING, "").wait()?;
        }
        Ok(buffer)
    });
}

fn use_windows(
    case: &Case,
    step: fn(&Endpoint<Local>, &Key, Buffer, u64) -> Result<Buffer, Error>,
) {
    let worker = case.worker::<Local>();
    let endpoint = accept_parent(&worker);
    while let Ok(key) = endpoint.tag_recv(KEY).wait() {
        let key = Key::from_bytes(&key).unwrap();
        let steps = (1..1_000_000)
            .try_fold(case.buffer(&worker, LEN), |it, round| step(&endpoint, &key, it, round));
        let error = steps.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidKey, "{error}");
        // Nothing that was sent before this is still on its way.
        let _ = endpoint.flush().wait();
        endpoint.tag_send(REFUSED, "").wait().unwrap();
    }
}

const LEN: usize = 2 * MIB;
const KEY: u64 = 1;
const READING: u64 = 2;
const REFUSED: u64 = 3;
