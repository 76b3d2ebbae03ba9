//! Lists of buffers.
