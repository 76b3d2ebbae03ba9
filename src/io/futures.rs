//! The traits of `futures-io`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};

use super::reader::Room;
use super::{Reader, Stream, Writer};
use crate::Mode;

macro_rules! reads {
    ($type:ident $(.$half:ident)?) => {
        impl<M: Mode> AsyncRead for $type<M> {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                mut room: &mut [u8],
            ) -> Poll<io::Result<usize>> {
                let len = room.len();
                self.get_mut()$(.$half)?.poll_bytes(cx, &mut room).map_ok(|()| len - room.len())
            }
        }

        impl<M: Mode> AsyncBufRead for $type<M> {
            fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
                self.get_mut()$(.$half)?.poll_buffer(cx)
            }

            fn consume(self: Pin<&mut Self>, len: usize) {
                self.get_mut()$(.$half)?.skip(len);
            }
        }
    };
}

macro_rules! writes {
    ($type:ident $(.$half:ident)?) => {
        impl<M: Mode> AsyncWrite for $type<M> {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.get_mut()$(.$half)?.poll_accept(cx, slices)
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.get_mut()$(.$half)?.poll_gone(cx)
            }

            fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.get_mut()$(.$half)?.poll_end(cx)
            }
        }
    };
}

reads!(Reader);
reads!(Stream.reader);
writes!(Writer);
writes!(Stream.writer);

/// The slice shrinks to what remains.
impl Room for &mut [u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn put(&mut self, bytes: &[u8]) {
        self[..bytes.len()].copy_from_slice(bytes);
        self.advance(bytes.len());
    }

    fn front(&mut self, _len: usize) -> &mut [u8] {
        self
    }

    fn advance(&mut self, len: usize) {
        *self = &mut std::mem::take(self)[len..];
    }
}
