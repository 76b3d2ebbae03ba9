//! What orders the accesses to memory that processes share. A build with `--cfg loom` gets a model of
//! it instead, in which loom tries every interleaving, and every stale value that a load may give.

#[cfg(loom)]
pub mod model;

#[cfg(not(loom))]
pub use {
    rustix::thread::membarrier,
    std::sync::atomic::{AtomicU64, compiler_fence, fence},
};

#[cfg(loom)]
pub use self::model::{AtomicU64, compiler_fence, fence, membarrier};
