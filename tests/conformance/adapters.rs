//! Streams through the asynchronous traits.
