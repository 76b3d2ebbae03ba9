//! Many requests, yielded as they end.
