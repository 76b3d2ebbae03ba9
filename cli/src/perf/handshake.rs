//! Agreeing on the settings, in a line of JSON each way over a plain socket.
//!
//! The settings say which worker the server builds, so they cannot travel through it.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::PEER_GONE;
use super::settings::Settings;

pub struct Handshake(TcpStream);

impl Handshake {
    pub fn new(socket: TcpStream) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(socket))
    }

    /// Returns once the server's workers are listening: the first at the address that this socket
    /// went to, and the others at these ports. With no settings it only takes a connection, and then
    /// waits for another client.
    pub fn propose(&self, settings: Option<&Settings>) -> Result<Vec<u16>> {
        let server = self.0.peer_addr().context(PEER_GONE)?;
        let verdict = self.write(&settings).and_then(|()| self.read::<Result<Vec<u16>, String>>());
        let verdict =
            verdict.with_context(|| format!("no answer from a ucp perf server at {server}"))?;
        let ports = verdict.map_err(|reason| anyhow!("the server refused the run: {reason}"))?;
        ensure!(
            ports.len() + 1 == settings.map_or(1, |it| it.threads),
            "the server has another number of threads"
        );
        Ok(ports)
    }

    pub fn proposal(&self) -> Result<Option<Settings>> {
        let settings: Option<Settings> =
            self.read().context("no settings from a ucp perf client")?;
        settings
            .iter()
            .try_for_each(Settings::validate)
            .context("the client's settings are not valid")?;
        Ok(settings)
    }

    pub fn agree(&self, ports: &[u16]) -> Result<()> {
        self.write(&Ok::<_, String>(ports))
    }

    /// Tells the client why, if it is still there, and passes the reason on.
    pub fn refuse(&self, reason: anyhow::Error) -> anyhow::Error {
        let _ = self.write(&Err::<(), String>(format!("{reason:#}")));
        reason
    }

    /// Waits until the peer has closed the socket, or has been silent for too long.
    pub fn await_end(&self) {
        let _ = self.0.peek(&mut [0]);
    }

    /// Whether the peer still waits, with nothing more to say.
    pub fn is_open(&self) -> bool {
        let peeked = self.0.set_nonblocking(true).and_then(|()| self.0.peek(&mut [0]));
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn write(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        (&self.0).write_all(line.as_bytes()).context(PEER_GONE)
    }

    fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let mut line = Vec::new();
        match BufReader::new((&self.0).take(MAX_LINE)).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(anyhow!("the peer was silent for {TIMEOUT:?}"));
            }
            result => ensure!(result.context(PEER_GONE)? > 0, PEER_GONE),
        }
        serde_json::from_slice(&line).context("something else is talking, so check the port")
    }
}

pub const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINE: u64 = 4096;
