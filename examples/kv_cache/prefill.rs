//! The prefill process: it serves each decoder from a thread of its own, out of one pool.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use ucp::{ErrorKind, Worker};

use crate::Result;
use crate::messages::{MAX_BLOCKS, Offer, Reply};
use crate::mishap::{Mishap, moment};
use crate::pool::Pool;
use crate::process::Decoder;
use crate::tally::Tally;

pub fn run(requests: u64) -> Result<()> {
    let worker = Worker::new()?;
    let pool = Pool::new(&worker, DECODERS * MAX_BLOCKS)?;
    let tally = Mutex::new(Tally::new(requests));
    let work = || feed(&worker, &pool, &tally).inspect_err(|_| tally.lock().unwrap().stop());
    thread::scope(|scope| {
        let threads = [(); DECODERS].map(|()| scope.spawn(work));
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;

    let tally = tally.into_inner()?;
    println!("{tally}");
    if !tally.is_complete() {
        return Err("one of the mishaps never happened".into());
    }
    pool.check_all_free()?;
    println!("every block is free again");
    Ok(())
}

/// Keeps one decoder busy.
fn feed(worker: &Worker, pool: &Pool, tally: &Mutex<Tally>) -> Result<()> {
    let next = || tally.lock().unwrap().next();
    let mut decoder = Decoder::start(worker)?;
    while let Some((request, mishap)) = next() {
        let reply = serve(pool, &mut decoder, request, mishap)?;
        tally.lock().unwrap().record(mishap, reply)?;
        if mishap == Mishap::DecoderHangs {
            decoder = Decoder::start(worker)?;
        }
    }
    decoder.finish()
}

/// Returns the decoder's reply, or None if it was lost.
fn serve(
    pool: &Pool,
    decoder: &mut Decoder,
    request: u64,
    mishap: Mishap,
) -> Result<Option<Reply>> {
    let blocks = pool.fill(request, fastrand::usize(MAX_BLOCKS / 4..=MAX_BLOCKS))?;
    let (expiry, patience) = match mishap {
        Mishap::None | Mishap::DecoderAborts => (TIMEOUT, TIMEOUT),
        Mishap::PrefillRevokes => (TIMEOUT, moment()),
        Mishap::DecoderIsLate => (Duration::from_millis(5), TIMEOUT),
        Mishap::DecoderHangs => (TIMEOUT, Duration::from_millis(100)),
    };
    blocks.lease.expire_after(expiry);
    let offer = Offer { key: blocks.lease.key(), mishap };
    decoder.endpoint.tag_send(request, offer.to_bytes()).wait()?;
    let mut reply = decoder.endpoint.tag_recv(request).timeout(patience).wait();
    if mishap == Mishap::DecoderHangs {
        decoder.kill()?;
    }
    // Whether the notice has come or not, and whether the decoder is pulling, late or dead.
    pool.recycle(blocks)?;

    // Only the tally needs to know what became of a request that this side gave up.
    if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
        reply = decoder.endpoint.tag_recv(request).timeout(TIMEOUT).wait();
    }
    match reply {
        Ok(reply) => Reply::from_bytes(&reply).map(Some),
        Err(error) if error.kind() == ErrorKind::PeerLost => Ok(None),
        Err(error) => Err(error.into()),
    }
}

const DECODERS: usize = 3;
/// Far longer than anything should take.
pub const TIMEOUT: Duration = Duration::from_secs(30);
