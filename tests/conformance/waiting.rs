//! The ways of waiting: awaiting, blocking, testing, and sleeping on the descriptor.

use std::os::fd::AsFd;

use futures_lite::future;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::*;

/// P3.1, C6: nothing but the executor drives these workers.
fn a_whole_session_can_be_awaited<M: Mode>(lab: &Lab<M>) {
    let (client, server) = (lab.worker(), lab.worker());
    let listener = server.listen(LOOPBACK).unwrap();
    let bytes = pattern(0, MIB);
    let serve = async {
        let peer = listener.accept().await?;
        let window = server.expose(peer.tag_recv(1).await?.into_buffer(), Access::ReadWrite)?;
        peer.stream_send(window.key().to_bytes()).await?;
        assert_eq!(peer.closed().await.kind(), ErrorKind::Closed);
        Ok::<_, ucp::Error>(window.revoke().await?)
    };
    let visit = async {
        let peer = client.connect(listener.local_addr()).await?;
        peer.tag_send(1, bytes).await?;
        let (key, _) = peer.stream_recv_exact(vec![0; ucp::Key::ENCODED_LEN]).await?;
        let key = ucp::Key::from_bytes(&key)?;
        let tail = peer.get(&key, MIB / 2, vec![0; MIB / 2]).await?;
        peer.put(&key, 0, tail).await?;
        peer.close().await
    };
    let (buffer, ()) = future::block_on(future::try_zip(serve, visit)).unwrap();
    assert_same(&buffer, &bytes[MIB / 2..].repeat(2));
}

/// P3.1.
fn tasks_can_play_ping_pong<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let ping = async {
        for n in 0..300 {
            a.tag_send(1, pattern(n, n)).await.unwrap();
            assert_same(&a.stream_recv_exact(vec![0; n]).await.unwrap().0, pattern(n, n));
        }
    };
    let pong = async {
        for _ in 0..300 {
            b.stream_send(b.tag_recv(1).await.unwrap().into_vec()).await.unwrap();
        }
    };
    future::block_on(future::zip(ping, pong));
}

/// P2.1, P2.2.
fn an_awaited_request_can_be_aborted_or_time_out<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker();
    let receive = worker.tag_recv_into(1, vec![BLANK]);
    let handle = receive.abort_handle();
    let abort_later = async {
        failed(worker.tag_recv(1).timeout(SOON).await, ErrorKind::TimedOut);
        handle.abort();
    };
    let (result, ()) = future::block_on(future::zip(receive, abort_later));
    assert_eq!(failed(result, ErrorKind::Aborted).into_buffer().unwrap(), [BLANK]);
}

/// A2, P5.2: the loser of each race is dropped, in whatever state it is.
fn racing_receives_lose_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let bytes = |n: usize| pattern(n, [3, a.eager() + 1, 200 * KIB][n % 3]);
    (0..30).for_each(|n| a.tag_send(n as u64 % 2, bytes(n)).detach());
    let receive_all = async {
        let mut next = [0, 1];
        for _ in 0..30 {
            let message = future::race(b.tag_recv(0), b.tag_recv(1)).await.unwrap();
            let n = &mut next[message.tag() as usize];
            assert_same(&message, bytes(*n));
            *n += 2;
        }
        b.close().await.unwrap();
    };
    future::block_on(future::zip(receive_all, a.closed()));
}

/// P2.2, C6: a lone worker sleeps in `wait`, and its own timers and frames wake it.
fn blocking_waits_drive_their_worker<M: Mode>(lab: &Lab<M>) {
    let worker = lab.worker_with(|it| it.spin(Duration::ZERO));
    let (a, b) = lab.link(&worker, &worker);
    let start = lab.now();
    failed(b.tag_recv(1).timeout(4 * SOON).wait(), ErrorKind::TimedOut);
    assert!(lab.now() - start >= 4 * SOON);
    for bytes in [pattern(0, 1), pattern(1, lab.large())] {
        a.tag_send(1, bytes).detach();
        a.stream_send(bytes).detach();
        assert_same(&b.tag_recv(1).wait().unwrap(), bytes);
        assert_same(&b.stream_recv_exact(vec![0; bytes.len()]).wait().unwrap().0, bytes);
    }
    a.close().wait().unwrap();
}

/// P3.1: two workers that move only when their descriptors say so never stall.
fn an_event_loop_can_sleep_on_the_descriptors<M: Mode>(lab: &Lab<M>) {
    let workers = [lab.manual(), lab.manual()];
    let sleep_until = |done: &dyn Fn() -> bool| {
        let mut awake = [true; 2];
        lab.watch(&mut || {
            for (worker, awake) in workers.iter().zip(&mut awake).filter(|(_, awake)| **awake) {
                *awake = worker.progress() || !worker.arm();
            }
            if done() {
                return None;
            }
            let mut fds =
                workers.each_ref().map(|it| PollFd::from_borrowed_fd(it.as_fd(), PollFlags::IN));
            let timeout = Timespec { tv_sec: if awake == [false; 2] { 1 } else { 0 }, tv_nsec: 0 };
            // io_uring interrupts its submitter's system calls.
            rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout))).unwrap();
            awake.iter_mut().zip(fds).for_each(|(awake, fd)| *awake |= !fd.revents().is_empty());
            Some(true)
        });
    };
    let (a, pending) = lab.dial(&workers[0], &workers[1]);
    let accept = pending.listener.accept();
    sleep_until(&|| accept.is_finished());
    let b = lab.side(&workers[1], lab.ok(accept));
    for len in [1, b.eager() + 1, lab.large()] {
        let (send, receive) = (a.tag_send(1, pattern(0, len)), b.tag_recv(1));
        let (write, read) = (b.stream_send(pattern(1, len)), a.stream_recv_exact(vec![0; len]));
        sleep_until(&|| send.is_finished() && receive.is_finished());
        sleep_until(&|| write.is_finished() && read.is_finished());
        assert_same(&lab.ok(receive), pattern(0, len));
        assert_same(&lab.ok(read).0, pattern(1, len));
    }
    let late = a.tag_recv(1).timeout(SOON);
    sleep_until(&|| late.is_finished());
    a.force_close();
    sleep_until(&|| b.is_closed());
}

conformance!(
    a_whole_session_can_be_awaited,
    tasks_can_play_ping_pong,
    an_awaited_request_can_be_aborted_or_time_out,
    racing_receives_lose_nothing,
    blocking_waits_drive_their_worker,
    an_event_loop_can_sleep_on_the_descriptors,
);
