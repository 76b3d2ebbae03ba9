//! Probes, claims, synchronous sends, and aborting only what is unmatched.
