//! What a process's workers share.

use std::fmt;
use std::sync::Arc;

use ucp_transport::{Pool, Process, Registrar};

use crate::memory::Keys;
use crate::{Buffer, Error, ErrorKind, Result};

/// Owns memory and windows. Every worker has one, and workers that are
/// [built with the same one](crate::Builder::context) serve each other's keys.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    pool: Pool,
    keys: Keys,
    registrar: Registrar,
    process: Process,
}

impl Context {
    /// Creates a context, which takes no resource until it is used.
    pub fn new() -> Self {
        Self(Arc::new(Shared {
            pool: Pool::default(),
            keys: Keys::default(),
            registrar: Registrar::default(),
            process: Process::current(),
        }))
    }

    /// Allocates `len` zero bytes of library memory, which local peers read and write with one
    /// copy. A forked child does not inherit the bytes.
    ///
    /// # Errors
    /// [`OutOfResources`](ErrorKind::OutOfResources) for more than the machine has, or with no descriptor.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.allocate(len, true).map_err(|error| error.during("allocation"))
    }

    pub(crate) fn allocate(&self, len: usize, zeroed: bool) -> Result<Buffer> {
        self.check_process()?;
        let memory = self.0.pool.alloc(len, zeroed);
        Ok(Buffer::whole(memory.map_err(|error| Error::system(ErrorKind::OutOfResources, &error))?))
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.0.process.is_current() { Ok(()) } else { Err(Error::forked()) }
    }

    /// For a new key.
    pub(crate) fn new_name(&self) -> Result<u128> {
        self.check_process()?;
        crate::random().map_err(|error| Error::system(ErrorKind::Io, &error))
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(crate) fn registrar(&self) -> &Registrar {
        &self.0.registrar
    }

    pub(crate) fn keys(&self) -> &Keys {
        &self.0.keys
    }
}

impl Default for Context {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
