//! A blocking file copy by RMA: one thread exposes a file's bytes, and another gets them in blocks.
//!
//! `cargo run --example file_copy` copies its own executable to a temporary file, compares the
//! two, and removes the copy. `cargo run --example file_copy -- FROM TO` copies `FROM` to `TO`.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::{env, thread};

use ucp::{Access, Buffer, Endpoint, Key, Worker};

const KEY_TAG: u64 = 1;
const BLOCK: usize = 1 << 20;
/// With several gets in flight, the next blocks travel while one is written.
const IN_FLIGHT: usize = 4;

fn main() -> ExitCode {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let result = match &paths[..] {
        [] => copy_own_executable(),
        [from, to] => copy_file(from, to),
        _ => Err(io::Error::other("usage: file_copy [FROM TO]")),
    };
    if let Err(error) = result {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn copy_own_executable() -> io::Result<()> {
    let from = env::current_exe()?;
    let to = env::temp_dir().join(format!("ucp-file-copy-{}", process::id()));
    // Anyone can write to that directory, so a file that is there already is not ours to replace.
    let file = File::create_new(&to)?;
    let copied = copy(fs::read(&from)?, file).and_then(|()| fs::read(&to));
    fs::remove_file(&to)?;
    assert!(copied? == fs::read(&from)?, "the copy differs");
    Ok(())
}

fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    // Reading comes first, so that a missing source leaves the destination alone.
    let bytes = fs::read(from).map_err(|error| naming(from, error))?;
    copy(bytes, File::create(to).map_err(|error| naming(to, error))?)
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn copy(bytes: Vec<u8>, file: File) -> io::Result<()> {
    let (source, sink) = (Worker::new()?, Worker::new()?);
    let listener = source.listen("127.0.0.1:0")?;
    let connecting = sink.connect(listener.local_addr());
    let to_sink = listener.accept().wait()?;
    let to_source = connecting.wait()?;

    // Each side owns its endpoint, so one that fails closes it and the other stops waiting.
    let offering = thread::spawn(move || offer(&source, to_sink, bytes));
    let fetched = fetch(&sink, to_source, file);
    offering.join().expect("the source does not panic")?;
    fetched
}

/// Exposes the bytes until the other side leaves.
fn offer(worker: &Worker, sink: Endpoint, bytes: Vec<u8>) -> ucp::Result<()> {
    let window = worker.expose(bytes, Access::Read)?;
    sink.tag_send(KEY_TAG, window.key().to_bytes()).wait()?;
    // Gets are one-sided, so only the close tells that they are over.
    sink.closed().wait();
    window.revoke().wait()?;
    Ok(())
}

/// Gets the blocks in order, and writes each as it arrives.
fn fetch(worker: &Worker, source: Endpoint, mut file: File) -> io::Result<()> {
    let key = Key::from_bytes(&source.tag_recv(KEY_TAG).wait()?)?;
    let mut offsets = (0..key.len()).step_by(BLOCK);
    let get = |offset: usize, mut block: Buffer| {
        // A get fills its whole buffer, so the last one must be cut to what is left.
        block.truncate(key.len() - offset);
        source.get(&key, offset, block)
    };

    let mut gets = VecDeque::new();
    for offset in offsets.by_ref().take(IN_FLIGHT) {
        gets.push_back(get(offset, worker.alloc(BLOCK)?));
    }
    while let Some(oldest) = gets.pop_front() {
        let block = oldest.wait()?;
        file.write_all(&block)?;
        if let Some(offset) = offsets.next() {
            gets.push_back(get(offset, block));
        }
    }
    let transport = source.transport().expect("the endpoint is connected");
    source.close().wait()?;
    println!("copied {} bytes over {transport}", key.len());
    Ok(())
}
