//! The side that serves one run.

use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ucp::{Endpoint, ErrorKind, GenericWorker, Listener, LocalWorker, Mode};

use super::counts::Counts;
use super::handshake::{self, Handshake};
use super::link::{Link, PEER_GONE};
use super::payload::Payload;
use super::settings::{Settings, Threading};
use super::threads::{self, Member};
use super::workload;
use crate::console;

pub fn serve(host: &str, port: u16) -> Result<()> {
    // Faults in the environment's settings should show before anyone waits for a client.
    drop(LocalWorker::new()?);

    let listen = |port| {
        TcpListener::bind((host, port))
            .with_context(|| format!("cannot listen on {host}, port {port}"))
    };
    let mut listener = listen(port)?;
    console::note(format_args!("{LISTENING}{}", listener.local_addr()?));
    let (address, handshake, settings) = loop {
        let (socket, client) = listener.accept()?;
        console::note(format_args!("Accepted connection from {client}"));

        // The first worker takes over the port, so a firewall needs to let only one through.
        drop(listener);
        let mut address = socket.local_addr()?;
        address.set_ip(address.ip().to_canonical());
        let handshake = Handshake::new(socket)?;
        if let Some(settings) = handshake.proposal().map_err(|error| handshake.refuse(error))? {
            break (address, handshake, settings);
        }
        if let Err(error) = answer_probe(address, &handshake) {
            console::note(format_args!("note: `ucp info` did not get through: {error:#}"));
        }
        listener = listen(address.port())?;
    };
    threads::run(settings.threads, move |member| {
        let builder = member.builder();
        match settings.threading {
            Threading::Single => {
                serve_on(builder.build_local(), member, address, &handshake, settings)
            }
            Threading::Multi => serve_on(builder.build(), member, address, &handshake, settings),
        }
    })?;
    Ok(())
}

fn answer_probe(address: SocketAddr, handshake: &Handshake) -> Result<()> {
    let listening = LocalWorker::new().and_then(|worker| worker.listen(address));
    let listener = listening.map_err(|error| handshake.refuse(error.into()))?;
    handshake.agree(&[])?;
    accept(listener, handshake)?.closed().timeout(handshake::TIMEOUT).wait();
    Ok(())
}

fn serve_on<M: Mode>(
    worker: ucp::Result<GenericWorker<M>>,
    member: &Member,
    mut address: SocketAddr,
    handshake: &Handshake,
    settings: Settings,
) -> Result<()> {
    if member.index > 0 {
        address.set_port(0);
    }
    let listening = worker.and_then(|worker| Ok((worker.listen(address)?, worker)));
    let (listener, worker) = listening.map_err(|error| handshake.refuse(error.into()))?;
    let ports = member.exchange(listener.local_addr().port().into());
    if member.index == 0 {
        handshake.agree(&Vec::from_iter(ports[1..].iter().map(|port| *port as u16)))?;
    }
    let endpoint = accept(listener, handshake)?;

    Link::new(worker, endpoint, settings).run(|link| {
        let payload = Payload::new(link)?;
        let mut responder = workload::responder(link, &payload)?;
        let (mut done, mut start) = (0_u64, Counts::default());
        while let count @ 1.. = link.requested_round()? {
            let round = done..done.checked_add(count).context("too many iterations")?;
            done = round.end;
            start = Counts::of(link);
            link.signal()?;
            responder(round)?;
        }
        if settings.counters { link.send_counts(&Counts::of(link).since(&start)) } else { Ok(()) }
    })
}

/// Until there is an endpoint, only the handshake's socket shows that the client has gone.
fn accept<M: Mode>(listener: Listener<M>, handshake: &Handshake) -> Result<Endpoint<M>> {
    let deadline = Instant::now() + handshake::TIMEOUT;
    loop {
        match listener.accept().timeout(CLIENT_CHECK_INTERVAL).wait() {
            Err(error) if error.kind() == ErrorKind::TimedOut && Instant::now() < deadline => {
                ensure!(handshake.is_open(), "{PEER_GONE} before its worker had connected");
            }
            result => return Ok(result?),
        }
    }
}

/// What comes before the address in the server's first line.
pub const LISTENING: &str = "Waiting for connection on ";
const CLIENT_CHECK_INTERVAL: Duration = Duration::from_millis(50);
