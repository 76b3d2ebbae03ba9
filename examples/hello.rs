//! A message, a get, and a get that runs out of time and gives its buffer back.

use std::time::Duration;
use ucp::{Access, Key, Worker};

#[tokio::main]
async fn main() -> Result<(), ucp::Error> {
    // Normally two processes, on one host or on two.
    let (server, client) = (Worker::new()?, Worker::new()?);
    let listener = server.listen("127.0.0.1:0")?;
    let (to_client, to_server) =
        tokio::try_join!(listener.accept(), client.connect(listener.local_addr()))?;

    let window = server.expose(server.alloc(1 << 30)?, Access::Read)?;
    to_client.tag_send(7, window.key().to_bytes()).await?;
    let key = Key::from_bytes(&to_server.tag_recv(7).await?)?;

    let get = to_server.get(&key, 0, client.alloc(1 << 30)?);
    let buffer = match get.timeout(Duration::from_millis(1)).await {
        Ok(buffer) => buffer,
        Err(failure) => failure.into_buffer().expect("a get's buffer comes back at once"),
    };
    drop(buffer); // Nothing will touch it again.

    window.revoke().await?;
    to_server.close().await
}
