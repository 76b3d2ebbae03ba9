//! Starting and ending decode processes.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use ucp::{Endpoint, Worker};

use crate::Result;
use crate::prefill::TIMEOUT;

/// Dropping it kills the process. If this one is killed instead, that one exits when it loses its peer.
pub struct Decoder {
    pub endpoint: Endpoint,
    process: Process,
}

struct Process(Child);

impl Decoder {
    pub fn start(worker: &Worker) -> Result<Self> {
        // A listener of its own tells which endpoint is this process's.
        let listener = worker.listen("127.0.0.1:0")?;
        let address = listener.local_addr().to_string();
        let process =
            Process(Command::new(env::current_exe()?).args(["decode", &address]).spawn()?);
        Ok(Self { endpoint: listener.accept().timeout(TIMEOUT).wait()?, process })
    }

    /// Sends SIGKILL. It is an error if the process had given up by itself.
    pub fn kill(&mut self) -> Result<()> {
        self.process.0.kill()?;
        match self.process.0.wait()?.signal() {
            Some(SIGKILL) => Ok(()),
            _ => Err("a decoder had ended before it was killed".into()),
        }
    }

    /// Lets it check its last request and exit.
    pub fn finish(mut self) -> Result<()> {
        self.endpoint.close().timeout(TIMEOUT).wait()?;
        let status = self.process.0.wait()?;
        if status.success() { Ok(()) } else { Err(format!("a decoder ended with {status}").into()) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

const SIGKILL: i32 = 9;
