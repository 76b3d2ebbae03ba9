//! Asking libfabric what it has.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr;
use std::sync::Arc;

use ucp_transport::{Obstacle, Process};

use super::sys::*;
use super::{Library, NEWEST, explain, guest, library, text};

/// One way to open an endpoint: a provider, a device and an address.
#[derive(Clone)]
pub(crate) struct Info {
    pub provider: String,
    /// The name of the network, which peers on the same one share.
    pub network: String,
    pub device: String,
    pub address_format: u32,
    pub scope: Scope,
    /// Whether it has RMA reads.
    pub reads: bool,
    /// Whether messages to one peer arrive in order.
    pub ordered: bool,
    pub inject_size: usize,
    pub max_message: usize,
    /// How many sends and how many receives can be posted.
    pub send_depth: usize,
    pub receive_depth: usize,
    pub(super) registration: c_int,
    pub(super) key_size: usize,
    pub(super) raw: *mut fi_info,
    pub(super) list: Arc<List>,
}

// SAFETY: the list owns what `raw` points to, which nobody changes.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

/// Whom an address can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Host,
    /// A link-local IPv6 address, which means nothing without an interface of the peer's own.
    Link,
    World,
}

pub(super) struct List {
    pub library: &'static Library,
    first: *mut fi_info,
    process: Process,
}

// SAFETY: the entries are only read, and may be freed by any thread.
unsafe impl Send for List {}
// SAFETY: as above.
unsafe impl Sync for List {}

/// The reliable datagram endpoints that need no more than the transport can give, best first. Those
/// that have reads are listed again without.
pub(crate) fn list() -> Result<Vec<Info>, Obstacle> {
    let mut infos = Vec::new();
    for caps in [FI_MSG | FI_RMA | FI_READ | FI_REMOTE_READ, FI_MSG] {
        let (mut tx, mut rx) = (fi_tx_attr::default(), fi_rx_attr::default());
        let mut endpoint = fi_ep_attr::default();
        let (mut domain, mut fabric) = (fi_domain_attr::default(), fi_fabric_attr::default());
        endpoint.r#type = FI_EP_RDM;
        // Memory is registered and released by any thread.
        domain.threading = FI_THREAD_SAFE;
        domain.data_progress = FI_PROGRESS_MANUAL;
        // The provider then keeps a message for which no buffer is posted. Credits bound those.
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.mr_mode =
            FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        let hints = fi_info {
            caps: caps | FI_SEND | FI_RECV,
            mode: FI_CONTEXT | FI_CONTEXT2,
            tx_attr: &mut tx,
            rx_attr: &mut rx,
            ep_attr: &mut endpoint,
            domain_attr: &mut domain,
            fabric_attr: &mut fabric,
            ..fi_info::default()
        };
        let list = List::new(Some(&hints), 0)?;
        // SAFETY: the entries are the list's, and were asked for whole.
        infos
            .extend(list.entries().map(|raw| unsafe { Info::new(raw, caps & FI_RMA != 0, &list) }));
    }
    Ok(infos)
}

/// The names of all the providers, usable or not.
pub(crate) fn installed() -> Result<Vec<String>, Obstacle> {
    let list = List::new(None, FI_PROV_ATTR_ONLY)?;
    // SAFETY: each entry has these attributes.
    Ok(list.entries().map(|raw| unsafe { text((*(*raw).fabric_attr).prov_name) }).collect())
}

impl List {
    fn new(hints: Option<&fi_info>, flags: u64) -> Result<Arc<Self>, Obstacle> {
        let (library, mut first) = (library()?, ptr::null_mut());
        let (hints, none) = (hints.map_or(ptr::null(), ptr::from_ref), ptr::null());
        // SAFETY: the hints are those of the symbol's version. The first call loads the providers.
        let result = guest::keeping_signals(|| unsafe {
            (library.fi_getinfo)(
                NEWEST.min((library.fi_version)()),
                none,
                none,
                flags,
                hints,
                &mut first,
            )
        });
        if result != 0 && result != -FI_ENODATA {
            let reason = explain(result, "listing the providers").to_string();
            return Err(Obstacle::new(reason, "FI_LOG_LEVEL=warn has libfabric say more"));
        }
        let first = if result == 0 { first } else { ptr::null_mut() };
        Ok(Arc::new(Self { library, first, process: Process::current() }))
    }

    fn entries(&self) -> impl Iterator<Item = *mut fi_info> {
        let some = |raw: *mut fi_info| (!raw.is_null()).then_some(raw);
        // SAFETY: each entry lives as long as the list.
        std::iter::successors(some(self.first), move |raw| some(unsafe { (**raw).next }))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: every `Info` holds the list. The call accepts null.
            unsafe { (self.library.fi_freeinfo)(self.first) };
        }
    }
}

impl Info {
    /// # Safety
    /// `raw` must be an entry of `list`, with all its attributes.
    unsafe fn new(raw: *mut fi_info, reads: bool, list: &Arc<List>) -> Self {
        // SAFETY: as promised. The address has the length that is given with it.
        unsafe {
            let info = &*raw;
            let (fabric, domain, tx) = (&*info.fabric_attr, &*info.domain_attr, &*info.tx_attr);
            let source = match info.src_addr.is_null() {
                true => &[],
                false => std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen),
            };
            let provider = text(fabric.prov_name);
            Self {
                scope: match ip_address(info.addr_format, source) {
                    Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => Scope::Link,
                    Some(ip) if ip.is_loopback() => Scope::Host,
                    _ if ["shm", "sm2"].contains(&&*provider) => Scope::Host,
                    _ => Scope::World,
                },
                provider,
                network: text(fabric.name),
                device: text(domain.name),
                address_format: info.addr_format,
                reads,
                ordered: tx.msg_order & FI_ORDER_SAS != 0,
                inject_size: tx.inject_size,
                max_message: (*info.ep_attr).max_msg_size,
                send_depth: tx.size,
                receive_depth: (*info.rx_attr).size,
                registration: domain.mr_mode,
                key_size: domain.mr_key_size,
                raw,
                list: list.clone(),
            }
        }
    }

    /// Whether the memory on this side of a transfer must be registered.
    pub fn registers_locally(&self) -> bool {
        self.has(FI_MR_LOCAL)
    }

    /// Whether the device reaches the pages that memory had when it was registered, or first used.
    pub fn pins(&self) -> bool {
        self.has(FI_MR_LOCAL | FI_MR_ALLOCATED)
    }

    /// Whether libfabric was loaded before a fork, and so has the parent's devices open.
    pub fn is_inherited(&self) -> bool {
        self.pins() && !self.list.library.process.is_current()
    }

    /// Whether it might go on reaching those after they have been freed and others mapped there.
    pub fn may_cache(&self) -> bool {
        self.pins() && !guest::is_uncached()
    }

    /// Whether a registration serves only one endpoint.
    pub fn binds_registrations(&self) -> bool {
        self.has(FI_MR_ENDPOINT)
    }

    pub(super) fn has(&self, mode: c_int) -> bool {
        self.registration & mode != 0
    }

    /// Whether a peer's endpoint `name` is as long as the provider will take it to be. Libfabric is
    /// never told an address's length.
    pub(super) fn is_like(&self, name: &[u8], own: &[u8]) -> bool {
        match self.address_format {
            FI_ADDR_STR => {
                name.iter().position(|byte| *byte == 0).is_some_and(|end| end > 0)
                    && name.len() <= MAX_NAME
            }
            FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IB => {
                name.len() == own.len() && name.get(..2) == own.get(..2)
            }
            _ => name.len() == own.len(),
        }
    }
}

fn ip_address(format: u32, socket: &[u8]) -> Option<IpAddr> {
    let family = c_int::from(u16::from_ne_bytes(*socket.first_chunk()?));
    match (format, family) {
        (FI_SOCKADDR | FI_SOCKADDR_IN, libc::AF_INET) => {
            Some(Ipv4Addr::from(*socket.get(4..)?.first_chunk()?).into())
        }
        (FI_SOCKADDR | FI_SOCKADDR_IN6, libc::AF_INET6) => {
            Some(Ipv6Addr::from(*socket.get(8..)?.first_chunk::<16>()?).into())
        }
        _ => None,
    }
}

/// The longest name of an endpoint.
pub(super) const MAX_NAME: usize = 256;
