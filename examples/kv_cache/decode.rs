//! A decode process: it pulls each request's blocks into its own pool, and checks them.

use std::time::{Duration, Instant};
use std::{process, thread};

use ucp::{Batch, Endpoint, ErrorKind, Local, LocalWorker, Piece, TagPattern};

use crate::Result;
use crate::messages::{BLOCK, MAX_BLOCKS, Offer, Reply, contents};
use crate::mishap::{Mishap, moment};

/// Runs until the prefill process closes the endpoint, or is lost.
pub fn run(address: &str) -> Result<()> {
    let worker = LocalWorker::new()?;
    let prefill = worker.connect(address).wait()?;
    if let Err(error) = pull_all(&worker, &prefill) {
        // It is said before the endpoint closes, because this process is killed then.
        eprintln!("decoder: {error}");
        process::exit(1);
    }
    Ok(())
}

fn pull_all(worker: &LocalWorker, prefill: &Endpoint<Local>) -> Result<()> {
    let mut pool = worker.alloc(POOL_BLOCKS * BLOCK)?;
    loop {
        let message = match prefill.tag_recv(TagPattern::ANY).wait() {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            result => result?,
        };
        let (request, offer) = (message.tag(), Offer::from_bytes(&message)?);
        let places =
            fastrand::choose_multiple((0..pool.len()).step_by(BLOCK), offer.key.len() / BLOCK);
        let batch: Batch = (places.iter().enumerate())
            .map(|(block, &place)| Piece::new(&offer.key, block * BLOCK, BLOCK).local(0, place))
            .collect();
        if offer.mishap == Mishap::DecoderIsLate {
            thread::sleep(Duration::from_millis(50));
        }

        let pull = prefill.get_batch_notify(&batch, pool, request, Reply::Pulled.to_bytes());
        match offer.mishap {
            Mishap::DecoderAborts => {
                work_a_moment(worker);
                pull.abort();
            }
            Mishap::DecoderHangs => {
                work_a_moment(worker);
                thread::sleep(Duration::from_secs(2));
            }
            _ => {}
        }

        // The pool comes back either way, and nothing will write to it again.
        let error;
        (pool, error) = match pull.wait() {
            Ok(pool) => (pool, None),
            Err(failure) => {
                let (error, pool) = failure.into_parts();
                (pool?, Some(error))
            }
        };
        let is_right = |block: &usize| pool[places[*block]..][..BLOCK] == contents(request, *block);
        let right = (0..places.len()).filter(is_right).count();
        let reply = match error {
            // The notice has gone, so the prefill process may be reusing the blocks already.
            None if right == places.len() => continue,
            None => return Err(format!("request {request} arrived with wrong blocks").into()),
            Some(error) => match error.kind() {
                ErrorKind::Aborted => Reply::Aborted { midway: right > 0 },
                ErrorKind::InvalidKey => Reply::Refused { midway: right > 0 },
                _ => return Err(error.into()),
            },
        };
        prefill.tag_send(request, reply.to_bytes()).wait()?;
    }
}

/// This worker has no thread, so a pull moves only while it is driven.
fn work_a_moment(worker: &LocalWorker) {
    let end = Instant::now() + moment();
    while Instant::now() < end {
        worker.progress();
    }
}

const POOL_BLOCKS: usize = 2 * MAX_BLOCKS;
