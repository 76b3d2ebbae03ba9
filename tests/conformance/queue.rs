//! The completion queue.

use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use futures_lite::{StreamExt, future};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Builder, CompletionQueue, Endpoint, GenericWorker, Queued, Worker};

use crate::harness::*;

/// Q1, Q2: each way of taking results drives the worker, and none needs the other requests to end.
fn results_come_as_requests_end<M: Mode>(lab: &Lab<M>) {
    let (a, b) = looped(lab);
    let mut queue = CompletionQueue::new(&b.worker).unwrap();
    for tag in 0..2000 {
        queue.push(tag, b.tag_recv_into(tag, vec![BLANK; 8])).unwrap();
    }
    assert!(queue.test().is_none());
    for round in 0..20 {
        let tag = round * 97;
        a.tag_send(tag, tag.to_le_bytes().to_vec()).detach();
        let completion = match round % 5 {
            0 => Some(next(lab, &mut queue)),
            1 => queue.wait(),
            2 => queue.wait_timeout(Duration::MAX),
            3 => future::block_on(queue.next()),
            _ => future::block_on(StreamExt::next(&mut queue)),
        };
        let (token, received) = completion.unwrap();
        assert_eq!((token, received.unwrap().buffer), (tag, tag.to_le_bytes().to_vec()));
    }
    let start = lab.now();
    assert!(queue.wait_timeout(SOON).is_none());
    assert!(lab.now() - start >= SOON);
    assert_eq!(queue.len(), 1980);

    queue.abort_all();
    while let Some((_, result)) = queue.wait() {
        assert_all(&failed(result, ErrorKind::Aborted).into_buffer().unwrap(), BLANK);
    }
    assert!(queue.is_empty() && queue.wait_timeout(NEVER).is_none());
    assert!(future::block_on(queue.next()).is_none());
}

/// Q1, Q2.
fn kinds_mix_and_those_that_end_at_once_starve_nothing<M: Mode>(lab: &Lab<M>) {
    enum Event {
        Sent(Vec<u8>),
        Received(ucp::Message),
        Read(Vec<u8>),
        Ready,
    }
    let (a, b) = looped(lab);
    let bytes = pattern(0, 200 * KIB);
    let mut queue = CompletionQueue::new(&a.worker).unwrap();
    queue.push_with(0, a.ready(), |_| Event::Ready).unwrap();
    queue.push_with(1, a.tag_send(1, bytes.to_vec()), |it| Event::Sent(it.unwrap())).unwrap();
    queue.push_with(2, b.tag_recv(1), |it| Event::Received(it.unwrap())).unwrap();
    queue.push_with(3, a.stream_send(b"abc".to_vec()), |it| Event::Sent(it.unwrap())).unwrap();
    queue.push_with(4, b.stream_recv_exact(vec![0; 3]), |it| Event::Read(it.unwrap().0)).unwrap();
    lab.watch(&mut || {
        match queue.test().unwrap() {
            (0, Event::Ready) => queue.push_with(0, a.ready(), |_| Event::Ready).unwrap(),
            (1, Event::Sent(buffer)) => assert_same(&buffer, bytes),
            (2, Event::Received(message)) => assert_same(&message, bytes),
            (3, Event::Sent(buffer)) | (4, Event::Read(buffer)) => assert_eq!(buffer, b"abc"),
            (token, _) => panic!("token {token} has another's result"),
        }
        (queue.len() > 1).then_some(true)
    });
}

/// Q3, against a plain list.
fn an_abort_reaches_all_the_requests_of_a_token<M: Mode>(lab: &Lab<M>) {
    let (worker, mut random) = (lab.worker(), lab.random(0));
    let mut queue = CompletionQueue::new(&worker).unwrap();
    let mut model = Vec::new();
    for number in 0..1000_u16 {
        let (token, receive) = (random.u64(..12), worker.tag_recv_into(1, vec![0; number.into()]));
        model.push((token, usize::from(number), receive.abort_handle()));
        queue.push(token, receive).unwrap();
        let mut expected: Vec<_> = match random.u8(..8) {
            0 => {
                let token = random.u64(..13);
                queue.abort(token);
                model.extract_if(.., |it| it.0 == token).map(|it| (it.0, it.1)).collect()
            }
            1 | 2 => {
                let (token, len, handle) = model.remove(random.usize(..model.len()));
                handle.abort();
                vec![(token, len)]
            }
            _ => vec![],
        };
        while !expected.is_empty() {
            let (token, result) = queue.wait().unwrap();
            let len = failed(result, ErrorKind::Aborted).into_buffer().unwrap().len();
            expected.remove(expected.iter().position(|it| *it == (token, len)).unwrap());
        }
        assert_eq!(queue.len(), model.len());
    }
    assert!(queue.test().is_none());
}

/// Q4.
fn another_workers_request_comes_back<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut queue = CompletionQueue::new(&a.worker).unwrap();
    let refusal = failed(queue.push(1, b.tag_recv(1)), ErrorKind::InvalidInput);
    assert!(queue.is_empty());
    a.tag_send(1, b"kept").detach();
    assert_same(&lab.ok(refusal.into_buffer().unwrap()), b"kept");

    let mut taken = a.tag_recv(1);
    taken.abort();
    taken.test().unwrap().unwrap_err();
    queue.push(2, taken).unwrap();
    failed(queue.wait().unwrap().1, ErrorKind::InvalidInput);
}

/// Q5, P5.2: some of the receives have ended, and one of them has been yielded.
fn dropping_the_queue_loses_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut plain = CompletionQueue::new(&b.worker).unwrap();
    let mut mixed = CompletionQueue::new(&b.worker).unwrap();
    let (buffer, owner) = watched(&[BLANK; 8]);
    mixed.push_with(0, b.tag_recv_into(3, buffer), drop).unwrap();
    mixed.push_with(0, b.stream_recv_exact(vec![0; 8]), drop).unwrap();
    for token in 0..6 {
        plain.push(token, b.tag_recv_into(1, vec![0; 8])).unwrap();
        mixed.push_with(token, b.tag_recv(2), drop).unwrap();
    }
    for n in 0..4 {
        a.tag_send(1, pattern(n, 8)).detach();
        a.tag_send(2, pattern(n, 8)).detach();
    }
    a.tag_send(3, b"three").detach();
    a.stream_send(b"part").detach();
    lab.ok(a.flush());
    assert_same(&next(lab, &mut plain).1.unwrap().buffer, pattern(0, 8));
    assert!(is_alive(&owner), "a buffer waits for the thread that drains the queue");
    drop((plain, mixed));
    (1..4).for_each(|n| assert_same(&lab.ok(b.tag_recv(1)), pattern(n, 8)));
    (0..4).for_each(|n| assert_same(&lab.ok(b.tag_recv(2)), pattern(n, 8)));
    assert_same(&lab.ok(b.tag_recv(3)), b"three");
    lab.assert_reads(&b, b"part");
    lab.until(|| !is_alive(&owner));
}

/// Q6: two queues of one worker are looked at only when their descriptors say so.
fn an_event_loop_can_sleep_on_queues<M: Mode>(lab: &Lab<M>) {
    let (a, b) = looped(lab);
    let mut queues = [(); 2].map(|()| CompletionQueue::new(&a.worker).unwrap());
    let mut awake = [true; 2];
    for len in [1, a.eager() + 1, 600 * KIB] {
        let bytes = pattern(0, len);
        queues[0].push_with(0, a.tag_send(1, bytes), |it| it.is_ok()).unwrap();
        queues[1].push_with(0, b.tag_recv(1), move |it| it.unwrap()[..] == *bytes).unwrap();
        queues[0].push_with(0, b.tag_recv(2).timeout(SOON), |it| it.is_err()).unwrap();
        lab.watch(&mut || {
            for (queue, awake) in queues.iter_mut().zip(&mut awake).filter(|(_, awake)| **awake) {
                while let Some((_, good)) = queue.test() {
                    assert!(good);
                }
                *awake = !queue.arm();
            }
            if queues.iter().all(CompletionQueue::is_empty) {
                return None;
            }
            let readable = readable(queues.each_ref(), awake == [false; 2]);
            awake.iter_mut().zip(readable).for_each(|(awake, readable)| *awake |= readable);
            Some(true)
        });
    }
}

/// Q2, Q6: the queue's task sleeps, drives and takes over like any other.
fn a_queue_and_a_task_can_play_ping_pong<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    let (a, b) = lab.link(&worker, &worker);
    let rounds = lab.many(100) as u64;
    let ping = async {
        let mut queue = CompletionQueue::new(&a.worker).unwrap();
        for n in 0..rounds {
            queue.push(n, a.tag_recv(n)).unwrap();
        }
        for n in 0..rounds {
            a.tag_send(n, b"ping").detach();
            assert_eq!(queue.next().await.unwrap().0, n);
        }
    };
    let pong = async {
        for n in 0..rounds {
            b.tag_send(n, b.tag_recv(n).await.unwrap().into_vec()).await.unwrap();
        }
    };
    future::block_on(future::zip(ping, pong));
}

conformance!(
    results_come_as_requests_end,
    kinds_mix_and_those_that_end_at_once_starve_nothing,
    an_abort_reaches_all_the_requests_of_a_token,
    another_workers_request_comes_back,
    dropping_the_queue_loses_nothing,
    an_event_loop_can_sleep_on_queues,
    a_queue_and_a_task_can_play_ping_pong,
);

/// Q6: with no spinning, each thread sleeps in every round, while the others end its requests.
#[test]
fn threads_that_sleep_on_queues_miss_nothing() {
    const THREADS: u64 = 4;
    for (transport, has_thread) in [("shm", true), ("shm", false), ("tcp", true), ("tcp", false)] {
        let builder = Builder::new().transports([transport]).spin(Duration::ZERO);
        let worker = builder.thread(has_thread).build().unwrap();
        let (near, far) = connect_to_itself(&worker);
        let relay = |number: u64| {
            let mut queue = CompletionQueue::new(&worker).unwrap();
            for round in 0..200 {
                queue.push(round, far.tag_recv(number).timeout(PATIENCE)).unwrap();
                let (_, message) = loop {
                    match if number.is_multiple_of(2) { queue.wait() } else { queue.test() } {
                        Some(completion) => break completion,
                        None if queue.arm() => _ = readable([&queue], true),
                        None => {}
                    }
                };
                near.tag_send((number + 1) % THREADS, message.unwrap().into_vec()).wait().unwrap();
            }
        };
        near.tag_send(0, b"baton").detach();
        thread::scope(|scope| (0..THREADS).for_each(|n| drop(scope.spawn(move || relay(n)))));
    }
}

/// Q6, P9.2: the steps of two threads, one that arms the worker and one that arms a queue.
#[test]
fn the_workers_loop_and_a_queues_leave_each_others_wake_ups_alone() {
    let worker = Builder::new().thread(false).build().unwrap();
    let mut queue = CompletionQueue::<ucp::op::Receive>::new(&worker).unwrap();
    let arm_worker = || assert!((0..100).any(|_| !worker.progress() && worker.arm()));
    let arm_queue = |queue: &mut CompletionQueue<_>| {
        assert!((0..100).any(|_| queue.test().is_none() && queue.arm()));
    };
    let receives = [1, 2].map(|tag| worker.tag_recv(tag));

    arm_worker();
    receives[0].abort();
    arm_queue(&mut queue);
    assert_eq!(readable([&worker], false), [true]);

    arm_worker();
    worker.progress();
    receives[1].abort();
    arm_queue(&mut queue);
    assert!(!worker.arm());

    // Nor does either wake the other for nothing, or they would never sleep.
    arm_worker();
    arm_queue(&mut queue);
    assert_eq!(readable([&worker], false), [false]);
    arm_worker();
    assert_eq!(readable([&queue], false), [false]);
}

/// Q6, P9.2.
#[test]
fn an_idle_queue_sleeps() {
    fn check<M: Mode>(worker: GenericWorker<M>) {
        let mut queue = CompletionQueue::new(&worker).unwrap();
        queue.push(1, worker.tag_recv(1)).unwrap();
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
        let (before, start) = (used(), Instant::now());
        assert!(queue.wait_timeout(20 * SOON).is_none());
        assert!(used() - before < start.elapsed() / 4);

        assert!((0..100).any(|_| queue.test().is_none() && queue.arm()));
        assert_eq!(readable([&queue], false), [false]);
        let ended = worker.tag_recv(2);
        ended.abort();
        queue.push(2, ended).unwrap();
        assert_eq!(readable([&queue], false), [true]);
        assert!(!queue.arm());
    }
    check(Builder::new().build().unwrap());
    check(Builder::new().thread(false).build().unwrap());
    check(Builder::new().build_local().unwrap());
}

/// Q2.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn queues_can_be_spawned() {
    let worker = Worker::new().unwrap();
    let (near, far) = connect_to_itself(&worker);
    let task = tokio::spawn(async move {
        let mut sends = CompletionQueue::new(&worker).unwrap();
        let mut mixed = CompletionQueue::new(&worker).unwrap();
        sends.push(1, near.tag_send(1, "hello")).unwrap();
        mixed.push_with(2, far.tag_recv(1), |it| it.unwrap().len()).unwrap();
        (sends.next().await.unwrap().0, mixed.next().await)
    });
    assert_eq!(task.await.unwrap(), (1, Some((2, 5))));
}

/// Q7, P9.3.
#[test]
fn a_forked_child_gets_its_buffers_and_leaves_the_descriptor_alone() {
    let worker = Worker::new().unwrap();
    let mut queue = CompletionQueue::new(&worker).unwrap();
    for tag in 0..3 {
        queue.push(tag, worker.tag_recv_into(tag, vec![tag as u8])).unwrap();
    }
    assert!(queue.arm());
    queue.abort(1);
    assert_eq!(readable([&queue], true), [true]);

    // SAFETY: the child uses only the allocator, which the C library makes safe, and the queue.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    let Some(pid) = Pid::from_raw(pid) else {
        let refused = !queue.arm() && CompletionQueue::<ucp::op::Done>::new(&worker).is_err();
        let forked = std::iter::from_fn(|| queue.wait()).filter_map(|(token, result)| {
            let (error, buffer) = result.err()?.into_parts();
            (error.kind() == ErrorKind::Forked && buffer.ok()? == [token as u8]).then_some(())
        });
        let good = forked.count() == 3 && refused && !queue.arm();
        drop(queue);
        // SAFETY: it runs nothing of the parent's.
        unsafe { libc::_exit(i32::from(!good)) }
    };
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_eq!(readable([&queue], false), [true]);
    assert_eq!((queue.wait().unwrap().0, queue.len()), (1, 2));
}

/// Two endpoints of one worker, so that its queue is all that has to drive.
fn looped<M: Mode>(lab: &Lab<M>) -> Pair<M> {
    let worker = lab.worker_with(|it| it.spin(Duration::ZERO));
    lab.link(&worker, &worker)
}

fn connect_to_itself(worker: &Worker) -> (Endpoint, Endpoint) {
    let listener = worker.listen(LOOPBACK).unwrap();
    let connect = worker.connect(listener.local_addr());
    let far = listener.accept().wait().unwrap();
    (connect.wait().unwrap(), far)
}

#[track_caller]
fn next<O: Queued, M: Mode>(
    lab: &Lab<M>,
    queue: &mut CompletionQueue<O, M>,
) -> (u64, O::Output<M>) {
    let mut completion = None;
    lab.watch(&mut || {
        completion = queue.test();
        completion.is_none().then_some(false)
    });
    completion.unwrap()
}

/// Which of the descriptors are readable, once one is if it may `sleep`.
#[track_caller]
fn readable<const N: usize>(descriptors: [&impl AsFd; N], sleep: bool) -> [bool; N] {
    let mut fds = descriptors.map(|it| PollFd::new(it, PollFlags::IN));
    let timeout = Timespec::try_from(if sleep { PATIENCE } else { Duration::ZERO }).unwrap();
    // io_uring interrupts its submitter's system calls.
    let count = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout))).unwrap();
    assert!(count > 0 || !sleep, "a wake-up was lost");
    fds.map(|fd| !fd.revents().is_empty())
}

const PATIENCE: Duration = Duration::from_secs(30);
