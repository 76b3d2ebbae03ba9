//! Memory that another process can map.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::{Process, malformed};

/// A shared mapping of a whole memfd that cannot shrink, so no access to it can fault. A forked
/// child does not inherit it.
#[derive(Debug)]
pub struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    process: Process,
}

impl Mapping {
    /// Makes and maps `len` zero bytes, and returns the descriptor by which a peer opens them.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        // Past this limit, which counts for a memfd too, `ftruncate` kills the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|limit| *limit < len as u64)
        {
            let text = format!(
                "{len} bytes of shared memory is over the file size limit of {limit}; raise `ulimit -f`"
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, text));
        }
        let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&fd)?, fd))
    }

    /// Maps what a peer made with [`create`](Self::create).
    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK) {
            return Err(malformed("shared memory that is not sealed against shrinking"));
        }
        Self::new(MmapRaw::map_raw(fd)?)
    }

    /// Zero bytes that no peer can map.
    pub(super) fn private(len: usize) -> io::Result<Self> {
        Self::new(MmapMut::map_anon(len)?.into())
    }

    /// Zeroes a range of a private mapping, and gives back the pages that lie wholly in it.
    ///
    /// # Safety
    /// The range lies in the mapping, and nothing else uses it.
    pub(super) unsafe fn discard(&self, offset: usize, len: usize) -> io::Result<()> {
        let (page, end) = (rustix::param::page_size(), offset + len);
        let first = offset.next_multiple_of(page).min(end);
        let last = (end / page * page).max(first);
        // SAFETY: all three parts lie in the range, which is the caller's alone.
        unsafe {
            self.as_ptr().add(offset).write_bytes(0, first - offset);
            self.as_ptr().add(last).write_bytes(0, end - last);
            if first < last {
                self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, first, last - first)?;
            }
        }
        Ok(())
    }

    fn new(map: MmapRaw) -> io::Result<Self> {
        map.advise(Advice::DontFork)?;
        Ok(Self { map: ManuallyDrop::new(map), process: Process::current() })
    }

    /// The first byte's address, which is aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The number of bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.map.len()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the addresses are free, and may belong to something else by now.
        if self.process.is_current() {
            // SAFETY: `map` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
