//! Output that survives a closed pipe, which `println!` does not.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

/// Prints a line of results.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a line that is not a result.
pub fn note(line: impl Display) {
    to_stderr(&format!("{line}\n"));
}

/// A line on the terminal that is rewritten in place, and erased when this is dropped.
pub struct StatusLine {
    terminal: bool,
    shown: bool,
}

impl StatusLine {
    pub fn new() -> Self {
        Self { terminal: io::stderr().is_terminal(), shown: false }
    }

    pub fn show(&mut self, status: impl Display) {
        if self.terminal {
            to_stderr(&format!("{ERASE_LINE}{status}"));
            self.shown = true;
        }
    }

    pub fn erase(&mut self) {
        if std::mem::take(&mut self.shown) {
            to_stderr(ERASE_LINE);
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}

/// Whoever read standard output has had enough, as `head` does. That is no fault.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ReaderGone {}

/// One write, so that two processes' lines do not mix. A failure has nowhere to be reported.
fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

pub const ERROR_PREFIX: &str = "error: ";
const ERASE_LINE: &str = "\r\x1b[K";
