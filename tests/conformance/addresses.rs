//! Worker addresses and pre-shared keys.
