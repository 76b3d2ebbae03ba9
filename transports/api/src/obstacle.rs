//! Why a transport, or one of its devices, cannot be used.

use std::fmt;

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
