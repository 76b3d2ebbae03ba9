//! Fences, and the flush of a whole worker.
