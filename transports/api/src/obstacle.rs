//! Why a transport, or one of its devices, cannot be used.

use std::{fmt, io};

use rustix::event::{EventfdFlags, eventfd};

/// Why something cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// What is wrong.
    pub reason: String,
    /// What would mend it.
    pub remedy: &'static str,
}

impl Obstacle {
    /// Both are clauses, which it displays with a semicolon between them.
    pub fn new(reason: impl Into<String>, remedy: &'static str) -> Self {
        Self { reason: reason.into(), remedy }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.reason, self.remedy)
    }
}

impl std::error::Error for Obstacle {}

/// Fails unless this many descriptors can be opened. A library that runs out of them says that it or
/// its devices are missing, and may look for those only once.
pub fn check_descriptors<const COUNT: usize>() -> io::Result<()> {
    let taken = [(); COUNT].map(|()| eventfd(0, EventfdFlags::CLOEXEC));
    Ok(taken.into_iter().try_for_each(|descriptor| descriptor.map(drop))?)
}
