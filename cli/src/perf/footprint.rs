//! How many buffers a test writes to.
//!
//! ucx_perftest aims all its operations at one buffer. Here each request owns its own, so there are
//! as few as keep the pipe full: more would only push each other out of the cache.

use ucp::Mode;

use super::link::{Link, Medium};

/// How many receives, or sends of rewritten payloads, are in flight at once.
pub fn buffers<M: Mode>(link: &Link<M>) -> usize {
    fill(link, SOCKETS)
}

/// How many gets are.
pub fn gets<M: Mode>(link: &Link<M>) -> usize {
    fill(link, SOCKET_GETS)
}

fn fill<M: Mode>(link: &Link<M>, sockets: Pipe) -> usize {
    let pipe = match link.medium {
        Medium::SharedMemory => SHARED_MEMORY,
        Medium::Rdma => RDMA,
        Medium::Sockets => sockets,
    };
    (pipe.bytes / link.settings.bytes().max(1))
        .max(pipe.least_buffers)
        .min(link.settings.outstanding)
}

struct Pipe {
    /// What the buffers may hold together.
    bytes: usize,
    /// How many there are however large they are.
    least_buffers: usize,
}

/// Messages wait in the ring, or with their sender, and the receiver copies each in turn.
const SHARED_MEMORY: Pipe = Pipe { bytes: 0, least_buffers: 1 };
/// A large message is read and then validated, which takes one more round trip. Meanwhile others
/// must be under way, on every rail.
const RDMA: Pipe = Pipe { bytes: 8 << 20, least_buffers: 4 };
/// A window of eager messages. A larger one is asked for while the one before is still coming.
const SOCKETS: Pipe = Pipe { bytes: 2 << 20, least_buffers: 2 };
/// The target sends only what has been asked for, so gets need a longer pipe.
const SOCKET_GETS: Pipe = Pipe { bytes: 32 << 20, least_buffers: 2 };
/// Stream receives are filled one at a time, so a second would only wait.
pub const STREAM_BUFFERS: usize = 1;
