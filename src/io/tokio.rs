//! The traits of tokio.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::reader::Room;
use super::{Reader, Stream, Writer};
use crate::Mode;

macro_rules! reads {
    ($type:ident $(.$half:ident)?) => {
        impl<M: Mode> AsyncRead for $type<M> {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                room: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                self.get_mut()$(.$half)?.poll_bytes(cx, room)
            }
        }

        impl<M: Mode> AsyncBufRead for $type<M> {
            fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
                futures_io::AsyncBufRead::poll_fill_buf(self, cx)
            }

            fn consume(self: Pin<&mut Self>, len: usize) {
                futures_io::AsyncBufRead::consume(self, len);
            }
        }
    };
}

macro_rules! writes {
    ($type:ident) => {
        impl<M: Mode> AsyncWrite for $type<M> {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                futures_io::AsyncWrite::poll_write(self, cx, bytes)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                futures_io::AsyncWrite::poll_write_vectored(self, cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                futures_io::AsyncWrite::poll_flush(self, cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                futures_io::AsyncWrite::poll_close(self, cx)
            }
        }
    };
}

reads!(Reader);
reads!(Stream.reader);
writes!(Writer);
writes!(Stream);

impl Room for ReadBuf<'_> {
    fn remaining(&self) -> usize {
        ReadBuf::remaining(self)
    }

    fn put(&mut self, bytes: &[u8]) {
        self.put_slice(bytes);
    }

    /// Zeroing all of a large buffer would cost far more than a short read.
    fn front(&mut self, len: usize) -> &mut [u8] {
        let initialised = self.initialized().len() - self.filled().len();
        self.initialize_unfilled_to(len.max(MIN_FRONT).max(initialised).min(self.remaining()))
    }

    fn advance(&mut self, len: usize) {
        ReadBuf::advance(self, len);
    }
}

/// Room for the short frames that may be behind the first.
const MIN_FRONT: usize = 2 << 10;
