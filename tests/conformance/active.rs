//! Active messages.
