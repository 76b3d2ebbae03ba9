//! hyper's HTTP/1.1 client and server, unmodified, over ucp-rs streams.
//!
//! Run it with `cargo run --example hyper`. `UCP_TRANSPORTS=tcp` keeps it off shared memory.

use std::convert::Infallible;
use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use ucp::{Listener, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CONNECTIONS: usize = 4;
/// Each connection posts a body of each of these lengths, one after another.
const LENGTHS: [usize; 5] = [0, 12, 100_000, 16 << 20, 12];

#[tokio::main]
async fn main() -> Result<()> {
    let (server, client) = (Worker::new()?, Worker::new()?); // Normally in two processes.
    let listener = server.listen("127.0.0.1:0")?;
    let mut tasks = JoinSet::new();
    for number in 0..CONNECTIONS {
        tasks.spawn(visit(client.clone(), listener.local_addr(), number));
    }
    tasks.spawn(serve(listener));
    while let Some(result) = tasks.join_next().await {
        result??;
    }
    Ok(())
}

/// Serves the connections, each until its client has gone.
async fn serve(listener: Listener) -> Result<()> {
    let mut connections = JoinSet::new();
    for _ in 0..CONNECTIONS {
        let stream = TokioIo::new(listener.accept().await?.stream());
        connections
            .spawn(server::conn::http1::Builder::new().serve_connection(stream, service_fn(echo)));
    }
    while let Some(result) = connections.join_next().await {
        result??;
    }
    Ok(())
}

/// Sends the body back while it is still arriving.
async fn echo(request: Request<Incoming>) -> std::result::Result<Response<Incoming>, Infallible> {
    Ok(Response::new(request.into_body()))
}

/// Makes all its requests on one connection, and checks the answers.
async fn visit(worker: Worker, address: SocketAddr, number: usize) -> Result<()> {
    let endpoint = worker.connect(address).await?;
    let (mut sender, connection) =
        client::conn::http1::handshake(TokioIo::new(endpoint.stream())).await?;
    let connection = tokio::spawn(connection);
    for len in LENGTHS {
        let body: Bytes = (0..len).map(|at| (at % 251 + number) as u8).collect();
        let request = Request::post("/echo").header("host", "localhost");
        sender.ready().await?;
        let response = sender.send_request(request.body(Full::new(body.clone()))?).await?;
        if !response.status().is_success() || response.collect().await?.to_bytes() != body {
            return Err(format!("connection {number}: {len} bytes did not come back").into());
        }
    }
    drop(sender);
    connection.await??;
    let transport = endpoint.transport().unwrap_or_default();
    println!("connection {number}: {} bodies echoed over {transport}", LENGTHS.len());
    Ok(())
}
