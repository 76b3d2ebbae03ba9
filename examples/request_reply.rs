//! A server and several concurrent clients under tokio, with a timeout on each call.
//!
//! A call's number is the tag of its request and of its reply, so replies may come in any order.
//!
//! Run it with `cargo run --example request_reply`.

use std::time::Duration;

use tokio::task::JoinSet;
use ucp::{Endpoint, ErrorKind, Listener, Message, TagPattern, Worker};

const CLIENTS: u64 = 4;
const CALLS: u64 = 100;
const TIMEOUT: Duration = Duration::from_secs(5);
/// The server never replies to this, which shows what a timeout does.
const IGNORED: &str = "ignore me";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Worker::new()?.listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    tokio::spawn(serve(listener));

    let mut clients = JoinSet::new();
    for number in 0..CLIENTS {
        // Each has a worker of its own, as it would in a process of its own.
        let connecting = Worker::new()?.connect(address).timeout(TIMEOUT);
        clients.spawn(async move { client(number, connecting.await?).await });
    }
    while let Some(result) = clients.join_next().await {
        result??;
    }
    println!("{CLIENTS} clients each had {CALLS} calls answered");
    Ok(())
}

async fn serve(listener: Listener) {
    loop {
        match listener.accept().await {
            Ok(client) => {
                tokio::spawn(answer(client));
            }
            Err(error) => eprintln!("{error}"),
        }
    }
}

/// Replies to one client's requests, in upper case, until it leaves.
async fn answer(client: Endpoint) {
    let error = loop {
        let request = match client.tag_recv(TagPattern::ANY).await {
            Ok(request) => request,
            Err(error) => break error,
        };
        if &request[..] == IGNORED.as_bytes() {
            continue;
        }
        // A long reply waits for its receive, which a client that has given up never posts.
        let reply = client.tag_send(request.tag(), request.to_ascii_uppercase());
        if let Err(failure) = reply.timeout(TIMEOUT).await {
            eprintln!("{failure}");
        }
    };
    if error.kind() != ErrorKind::Closed {
        eprintln!("{error}");
    }
}

async fn client(number: u64, server: Endpoint) -> ucp::Result<()> {
    let unanswered = call(&server, 0, IGNORED.into(), Duration::from_millis(50)).await;
    assert_eq!(unanswered.unwrap_err().kind(), ErrorKind::TimedOut);

    // The timeout ended only that call, so the endpoint is still good.
    for id in 1..=CALLS {
        let request = format!("call {id} of client {number}");
        let reply = call(&server, id, request.clone(), TIMEOUT).await?;
        assert_eq!(&reply[..], request.to_ascii_uppercase().as_bytes());
    }
    server.close().timeout(TIMEOUT).await
}

/// An `id` must not be used twice, or a late reply would be taken for the next call's.
async fn call(
    server: &Endpoint,
    id: u64,
    request: String,
    timeout: Duration,
) -> ucp::Result<Message> {
    // Both start here, so one timeout covers the whole call. If the send fails, dropping the
    // receive cancels it.
    let reply = server.tag_recv(id).timeout(timeout);
    server.tag_send(id, request.into_bytes()).timeout(timeout).await?;
    reply.await
}
