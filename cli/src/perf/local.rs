//! A server process of the client's own, on loopback.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};

use super::link::is_peer_gone;
use super::server::LISTENING;
use crate::console::ERROR_PREFIX;

/// Runs `client` with the address of a new server, which is gone when this returns.
pub fn with_server<T>(
    cpu: Option<usize>,
    client: impl FnOnce(SocketAddr) -> Result<T>,
) -> Result<T> {
    let server = Server::spawn(cpu).context("cannot start the server")?;
    client(server.address()?).map_err(|error| {
        match is_peer_gone(&error).then(|| server.last_words()).flatten() {
            Some(reason) => error.context(format!("the server failed: {reason}")),
            None => error,
        }
    })
}

/// Has the kernel end this server with its client, which cannot do so itself if it is killed.
pub fn die_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(Pid::as_raw(getppid()) == parent, "the client that started this server has gone");
    Ok(())
}

struct Server {
    process: Child,
    stderr: Receiver<String>,
}

impl Server {
    fn spawn(cpu: Option<usize>) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .args(["perf", "--bind", "127.0.0.1", "-p", "0"])
            .arg(format!("--parent={}", process::id()))
            .args(cpu.map(|cpu| format!("-c{cpu}")))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let pipe = BufReader::new(process.stderr.take().expect("it was piped"));
        let (lines, stderr) = mpsc::channel();
        thread::spawn(move || pipe.lines().map_while(Result::ok).try_for_each(|it| lines.send(it)));
        Ok(Self { process, stderr })
    }

    fn address(&self) -> Result<SocketAddr> {
        let line = self.stderr.recv().context("the server died as it started")?;
        let address = line.strip_prefix(LISTENING).and_then(|address| address.parse().ok());
        let reason = line.trim_start_matches(ERROR_PREFIX);
        address.with_context(|| format!("the server failed: {reason}"))
    }

    /// A server that fails closes its endpoint first, and says why a moment later.
    fn last_words(&self) -> Option<String> {
        std::iter::from_fn(|| self.stderr.recv_timeout(LAST_WORDS_TIMEOUT).ok())
            .find_map(|line| line.strip_prefix(ERROR_PREFIX).map(str::to_owned))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Either can fail only if the process is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(5);
