//! The stream's readers and writers.

use std::io::{self, IoSlice};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use futures_lite::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, future};
use ucp::Endpoint;
use ucp::io::Writer;

use crate::harness::*;

/// S5: writes, plain or vectored, and reads, buffered or not, of any sizes, both ways at once.
fn bytes_arrive_in_order_however_they_are_cut<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let size = |random: &mut fastrand::Rng| {
        let log = random.u32(..21);
        random.usize(..=1 << log)
    };
    let carry = async |from: &Side<M>, to: &Side<M>, seed: usize| {
        let whole = pattern(seed, lab.large() / 4);
        let write = async {
            let (mut writer, mut rest, mut random) = (from.writer(), whole, lab.random(seed as _));
            while !rest.is_empty() {
                let mut offer = rest;
                let slices = [(); 3].map(|()| {
                    IoSlice::new(offer.split_off(..size(&mut random).min(offer.len())).unwrap())
                });
                let len = match random.u8(..3) {
                    0 => writer.write(&slices[0]).await,
                    1 => writer.write_vectored(&slices).await,
                    _ => {
                        writer.flush().await.unwrap();
                        Ok(from.stream_send(&rest[..slices[0].len()]).await.unwrap().len())
                    }
                };
                rest = &rest[len.unwrap()..];
            }
            writer.close().await.unwrap();
        };
        let read = async {
            let (mut reader, mut rest, mut random) = (to.reader(), whole, lab.random(9));
            let mut room = vec![0; MIB];
            while !rest.is_empty() {
                let wanted = size(&mut random);
                if random.bool() {
                    let len = reader.read(&mut room[..wanted]).await.unwrap();
                    assert_eq!(len == 0, wanted == 0);
                    assert_same(&room[..len], rest.split_off(..len).unwrap());
                } else {
                    let bytes = reader.fill_buf().await.unwrap();
                    let len = bytes.len().min(wanted);
                    assert_same(&bytes[..len], rest.split_off(..len).unwrap());
                    reader.consume(len);
                }
                if random.u8(..8) == 0 {
                    reader = to.reader();
                }
            }
            assert_eq!(reader.read(&mut room).await.unwrap(), 0);
            assert_eq!(reader.fill_buf().await.unwrap(), b"");
        };
        future::zip(write, read).await;
        assert_eq!(from.counters().stream_bytes_sent, whole.len() as u64);
        assert_eq!(to.counters().stream_bytes_received, whole.len() as u64);
    };
    run(lab, future::zip(carry(&a, &b, 1), carry(&b, &a, 2)));
    lab.ok(a.close());
}

/// S6, S7, P8.1.
fn a_full_stream_pushes_back_and_a_dropped_writer_loses_nothing<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let mut writer = a.writer();
    let accepted = fill(lab, &mut writer, &b);
    assert!(accepted < MIB);
    assert!(poll_once(writer.flush()).is_pending());
    drop(writer);
    a.stream_send(b"next").detach();
    lab.assert_reads(&b, &[pattern(0, accepted), b"next"].concat());
}

/// S6.
fn a_flush_asks_nothing_of_the_peer_and_leaves_nothing_to_the_worker<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let mut writer = a.writer();
    let frozen = lab.freeze(&b.worker);
    for piece in ["one", "two"] {
        run(lab, writer.write_all(piece.as_bytes())).unwrap();
        run(lab, writer.flush()).unwrap();
    }
    drop(frozen);
    let _frozen = lab.freeze(&a.worker);
    lab.assert_reads(&b, b"onetwo");
}

/// S6: the credit has grown, so it may be the lane that fills, in the middle of a frame.
fn a_flush_waits_for_a_full_connection<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.link(&lab.manual(), &lab.manual());
    let bytes = pattern(0, lab.large().min(7 * MIB));
    a.stream_send(&bytes[..bytes.len() / 2]).detach();
    lab.assert_reads(&b, &bytes[..bytes.len() / 2]);
    lab.sync(&a, &b);
    let (mut writer, mut accepted) = (a.writer(), 0);
    let frozen = lab.freeze(&b.worker);
    while accepted < bytes.len() && poll_once(writer.flush()).is_ready() {
        accepted += run(lab, writer.write(&bytes[accepted..])).unwrap();
    }
    drop(frozen);
    lab.until(|| poll_once(writer.flush()).map(Result::unwrap).is_ready());
    let _frozen = lab.freeze(&a.worker);
    lab.assert_reads(&b, &bytes[..accepted]);
}

/// S6, C1.
fn a_write_goes_out_with_no_further_call_also_while_connecting<M: Mode>(lab: &Lab<M>) {
    let (a, pending) = lab.dial(&lab.worker(), &lab.worker());
    let mut writer = a.writer();
    assert!(matches!(poll_once(writer.write(b"early")), Poll::Ready(Ok(5))));
    let b = lab.answer(pending);
    lab.assert_reads(&b, b"early");
    run(lab, writer.write_all(b"late")).unwrap();
    lab.assert_reads(&b, b"late");
}

/// S7.
fn closing_ends_one_direction<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let (mut client, mut server) = (a.stream(), b.stream());
    let mut text = Vec::new();
    let session = async {
        client.write_all(b"question, ").await?;
        client.close().await?;
        client.close().await?;
        assert_eq!(client.write(b"more").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        server.read_to_end(&mut text).await?;
        server.write_all(b"answer").await?;
        drop((server, b.endpoint));
        client.read_to_end(&mut text).await?;
        client.close().await
    };
    run(lab, session).unwrap();
    assert_eq!(text, b"question, answer");
}

/// S7, A3.
fn a_stream_that_was_cut_short_cannot_be_closed<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let send = a.stream_send(pattern(1, MIB));
    lab.assert_reads(&b, pattern(1, 1));
    send.abort();
    lab.fails(send, ErrorKind::Aborted);
    assert_eq!(run(lab, a.writer().close()).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

/// S7, S4.
fn a_failed_peer_is_an_error_for_both_halves<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair_with(|it| it.memory_budget(0));
    let (mut reader, mut writer) = a.stream().into_split();
    lab.ok(b.stream_send(b"last words"));
    lab.ok(b.flush());
    fill(lab, &mut writer, &b);
    b.force_close();
    let mut bytes = Vec::new();
    let errors = [
        run(lab, reader.read_to_end(&mut bytes)).unwrap_err(),
        run(lab, reader.read(&mut [0])).unwrap_err(),
        run(lab, writer.flush()).unwrap_err(),
        run(lab, writer.flush()).unwrap_err(),
        run(lab, writer.write(b"x")).unwrap_err(),
        run(lab, writer.close()).unwrap_err(),
        run(lab, a.writer().write(b"x")).unwrap_err(),
        run(lab, a.writer().close()).unwrap_err(),
    ];
    assert_eq!(bytes, b"last words");
    for error in errors {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset, "{error}");
        assert_eq!(error.downcast::<ucp::Error>().unwrap().kind(), ErrorKind::PeerLost);
    }
}

/// S8.
fn a_dropped_reader_gives_back_what_it_has_not_handed_out<M: Mode>(lab: &Lab<M>) {
    let (a, b) = lab.pair();
    let mut reader = b.reader();
    assert!(poll_once(reader.read(&mut [0; 4])).is_pending());
    lab.ok(a.stream_send(b"abcdef"));
    lab.ok(a.flush());
    drop(reader);
    lab.assert_reads(&b, b"a");

    let mut reader = b.reader();
    assert_eq!(run(lab, reader.fill_buf()).unwrap(), b"bcdef");
    reader.consume(2);
    lab.ok(a.stream_send(b"gh"));
    lab.ok(a.close());
    drop(reader);
    lab.assert_reads(&b, b"defgh");
    lab.assert_eof(&b);
}

conformance!(
    bytes_arrive_in_order_however_they_are_cut,
    a_full_stream_pushes_back_and_a_dropped_writer_loses_nothing,
    a_flush_asks_nothing_of_the_peer_and_leaves_nothing_to_the_worker,
    a_flush_waits_for_a_full_connection,
    a_write_goes_out_with_no_further_call_also_while_connecting,
    closing_ends_one_direction,
    a_stream_that_was_cut_short_cannot_be_closed,
    a_failed_peer_is_an_error_for_both_halves,
    a_dropped_reader_gives_back_what_it_has_not_handed_out,
);

/// S5: all the bytes fit the connection, and then have all arrived, so no call has to wait.
#[test]
fn a_task_that_never_has_to_wait_still_yields() {
    /// How often the future was pending.
    fn yields(future: impl Future<Output = ()>) -> usize {
        let (mut future, mut polls) = (pin!(future), 0);
        future::block_on(future::poll_fn(|cx| {
            polls += 1;
            future.as_mut().poll(cx)
        }));
        polls - 1
    }
    const CALLS: usize = 300;
    let worker = ucp::Builder::new().transports(["shm"]).build_local().unwrap();
    let listener = worker.listen(LOOPBACK).unwrap();
    let connect = worker.connect(listener.local_addr());
    let (far, near) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    while worker.progress() {}
    let (mut writer, mut reader) = (near.writer(), far.reader());
    let writes = yields(async {
        for _ in 0..CALLS {
            writer.write_all(b"abc").await.unwrap();
        }
    });
    near.close().wait().unwrap();
    let reads = yields(async {
        for _ in 0..CALLS {
            reader.read_exact(&mut [0]).await.unwrap();
        }
    });
    // `fill_buf` panics if a second poll yields, as it might at the end of the stream.
    let buffered = yields(async {
        for left in (0..=2 * CALLS).rev().chain([0; CALLS]) {
            assert_eq!(reader.fill_buf().await.unwrap().len(), left);
            reader.consume(1);
        }
    });
    for count in [writes, reads, buffered] {
        assert!((1..10).contains(&count), "{writes}, {reads} and {buffered} yields");
    }
}

mod under_tokio {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
    use ucp::io::Stream;

    use crate::harness::*;

    /// S5: `read_to_end` offers memory that is not initialised.
    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn halves_work_in_tasks_of_their_own() {
        for transport in ["shm", "tcp"] {
            let worker = || ucp::Builder::new().transports([transport]).build().unwrap();
            let listener = worker().listen(LOOPBACK).unwrap();
            let connect = worker().connect(listener.local_addr());
            let (near, far) = tokio::try_join!(connect, listener.accept()).unwrap();
            let (mut reader, mut writer) = far.stream().into_split();
            let echo = tokio::spawn(async move {
                tokio::io::copy_buf(&mut reader, &mut writer).await?;
                Stream::join(reader, writer).shutdown().await
            });
            let (mut stream, mut writer, bytes) =
                (near.stream(), near.writer(), pattern(0, 9 * MIB));
            assert!(stream.is_write_vectored());
            for _ in 0..100 {
                let mut line = String::new();
                stream.write_all(b"line\n").await.unwrap();
                stream.read_line(&mut line).await.unwrap();
                assert_eq!(line, "line\n");
            }
            let send = tokio::spawn(async move {
                writer.write_all(bytes).await?;
                writer.flush().await?;
                writer.shutdown().await
            });
            let mut back = Vec::new();
            stream.read_to_end(&mut back).await.unwrap();
            assert_same(&back, bytes);
            send.await.unwrap().unwrap();
            echo.await.unwrap().unwrap();
        }
    }
}

/// Writes the start of pattern 0 until no more is accepted, and returns how much was.
fn fill<M: Mode>(lab: &Lab<M>, writer: &mut Writer<M>, peer: &Endpoint<M>) -> usize {
    let (bytes, mut accepted, mut refusals) = (pattern(0, MIB), 0, 0);
    while refusals < 3 && accepted < bytes.len() {
        if let Poll::Ready(len) = poll_once(writer.write(&bytes[accepted..])) {
            (accepted, refusals) = (accepted + len.unwrap(), 0);
        } else {
            lab.sync(writer.endpoint(), peer);
            refusals += 1;
        }
    }
    accepted
}

/// It sleeps until it is woken if the workers have threads, and otherwise drives them all.
#[track_caller]
fn run<M: Mode, T>(lab: &Lab<M>, future: impl Future<Output = T>) -> T {
    if lab.has_threads() {
        return future::block_on(future);
    }
    let (mut future, mut output) = (pin!(future), Poll::Pending);
    lab.until(|| {
        output = poll_once(&mut future);
        output.is_ready()
    });
    let Poll::Ready(output) = output else { unreachable!() };
    output
}

fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}
