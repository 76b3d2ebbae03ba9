//! Denying and counting system calls.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use libc::{c_long, sock_filter};

use crate::harness::skip;

/// Has these calls fail with `EPERM`, in this thread and those that it starts.
pub fn deny(calls: &[c_long]) {
    fail(calls, libc::EPERM);
}

pub fn fail(calls: &[c_long], errno: i32) {
    install(calls, libc::SECCOMP_RET_ERRNO | errno as u32, libc::SECCOMP_RET_ALLOW, 0);
}

/// How often this thread has made each system call, by number.
pub struct Tally(Arc<Mutex<BTreeMap<c_long, u128>>>);

impl Tally {
    /// From here on, every call of this thread waits for another thread to count it.
    pub fn start() -> Self {
        static LISTENER: AtomicI32 = AtomicI32::new(-1);
        let counts = Arc::new(Mutex::default());
        let tally = Self(Arc::clone(&counts));
        thread::spawn(move || {
            while LISTENER.load(SeqCst) < 0 {
                thread::yield_now();
            }
            count(LISTENER.load(SeqCst), &counts);
        });
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        LISTENER.store(install(&[], 0, libc::SECCOMP_RET_USER_NOTIF, flags) as i32, SeqCst);
        tally
    }

    /// The counts since the last call.
    pub fn take(&self) -> BTreeMap<c_long, u128> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

fn count(listener: i32, counts: &Mutex<BTreeMap<c_long, u128>>) {
    loop {
        // SAFETY: zero is a valid notification, which is what this request writes.
        let (received, call) = unsafe {
            let mut call: libc::seccomp_notif = mem::zeroed();
            (libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call), call)
        };
        if received == 0 {
            *counts.lock().unwrap().entry(call.data.nr.into()).or_default() += 1;
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            // SAFETY: this request reads a reply.
            unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) };
        }
    }
}

fn install(calls: &[c_long], listed: u32, others: u32, flags: libc::c_ulong) -> c_long {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    // The call's number is the first word of the filter's input.
    let mut program = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for call in calls {
        program.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, *call as u32));
        program.push(step(libc::BPF_RET | libc::BPF_K, 0, listed));
    }
    program.push(step(libc::BPF_RET | libc::BPF_K, 0, others));
    // Freeing it could be a system call, which nobody would be counting yet.
    let program = program.leak();
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is valid for its length.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    if result < 0 {
        skip(&format!("seccomp is unavailable: {}", std::io::Error::last_os_error()));
    }
    result
}
