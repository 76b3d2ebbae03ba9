//! A stream as asynchronous readers and writers.
