//! When libfabric is loaded, what that does to the process, and what is said when it is of no use.

use std::{env, fs};

use ucp::{Builder, ErrorKind, Worker};

use crate::harness::case::{Case, MIB};
use crate::harness::census::signal_actions;
use crate::harness::host::Host;
use crate::harness::{Test, fails_as, mentions, skip};

pub fn tests() -> Vec<Test> {
    vec![
        case!(it_is_loaded_only_when_it_is_named),
        case!(it_leaves_no_signal_handler_hook_or_thread),
        case!(a_provider_that_is_missing_is_named),
        case!(a_provider_that_can_crash_or_hang_is_not_used_by_default),
        case!(a_device_that_is_missing_is_named),
    ]
}

/// C13.
fn it_is_loaded_only_when_it_is_named(case: &Case) {
    let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so");
    let worker = Worker::new().unwrap();
    if worker.transports().contains(&"fabric") {
        skip("this machine has an adapter that needs libfabric");
    }
    mentions(format!("{:?}", worker.unused_transports()), &["fabric", "no adapter for EFA"]);
    assert!(!is_loaded());
    assert_eq!(case.builder().build().unwrap().transports(), ["fabric"]);
    assert!(is_loaded());
}

/// P9.1.
fn it_leaves_no_signal_handler_hook_or_thread(case: &Case) {
    // libfabric's hooks overwrite the start of these functions, and its other monitor is a thread.
    let code = || {
        let functions = [libc::munmap as *const [u8; 32], libc::madvise as _, libc::brk as _];
        // SAFETY: the C library's code is readable.
        functions.map(|function| unsafe { function.read_volatile() })
    };
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let host = Host::start(case, MIB);
    let before = (signal_actions(), code(), threads());
    let worker = case.builder().build_local().unwrap();
    host.connect(&worker).get(&host.key, 0, vec![0; MIB]).wait().unwrap();
    assert_eq!((signal_actions(), code(), threads()), before);
}

/// C2, C13.
fn a_provider_that_is_missing_is_named(case: &Case) {
    // SAFETY: no other thread of this process uses the environment.
    unsafe { env::set_var("FI_PROVIDER", "pigeon") };
    let error = fails_as(case.builder().build(), ErrorKind::Incompatible);
    mentions(error, &["only transport allowed", "FI_PROVIDER=\"pigeon\"", "ucp info"]);
    let worker = Builder::new().transports(["fabric", "tcp"]).build().unwrap();
    assert_eq!(worker.transports(), ["tcp"]);
    mentions(format!("{:?}", worker.unused_transports()), &["pigeon"]);
}

/// C13.
fn a_provider_that_can_crash_or_hang_is_not_used_by_default(case: &Case) {
    let is_rdma = case.transport().is_rdma();
    // SAFETY: no other thread of this process uses the environment.
    ["FI_PROVIDER", "FI_OFI_RXM_USE_SRX"].iter().for_each(|name| unsafe { env::remove_var(name) });
    let providers = ucp::fabric::survey().unwrap().providers;
    let remedy = |name| {
        let found = providers.iter().find(|it| it.name == name).unwrap();
        found.devices.as_ref().unwrap_err().remedy
    };
    mentions(remedy("shm"), &["FI_PROVIDER=shm"]);
    if is_rdma {
        mentions(remedy("verbs;ofi_rxm"), &["FI_OFI_RXM_USE_SRX=1"]);
    }
}

/// C2.
fn a_device_that_is_missing_is_named(case: &Case) {
    let error = fails_as(case.builder().devices(["pigeon"]).build(), ErrorKind::Incompatible);
    mentions(error, &["none of the devices pigeon"]);
    let survey = ucp::fabric::survey().unwrap();
    let device = &survey.providers[0].devices.as_ref().unwrap()[0];
    case.builder().devices([format!(" {} ", device.to_uppercase())]).build().unwrap();
}
