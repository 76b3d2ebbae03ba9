//! An open device.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use super::sys::*;
use super::{Info, Owned, explain, guest};

/// Each worker has its own. Some providers make progress for a whole domain at once, and some bind a
/// registration to one endpoint.
pub(crate) struct Domain {
    /// Each before its parent, so that it is closed first.
    pub(super) domain: Owned<fid_domain>,
    pub(super) fabric: Owned<fid_fabric>,
    pub info: Info,
}

impl Domain {
    pub fn open(info: &Info) -> io::Result<Arc<Self>> {
        let (library, raw) = (info.list.library, info.raw);
        // SAFETY: the entry is valid, and the fields' order keeps the fabric open for the domain.
        let opened = guest::keeping_signals(|| unsafe {
            let fabric = Owned::open(|it| (library.fi_fabric)((*raw).fabric_attr, it, null_mut()))?;
            let open = (*(*fabric.raw).ops).domain;
            Ok((Owned::open(|it| open(fabric.raw, raw, it, null_mut()))?, fabric))
        });
        let (domain, fabric) = opened.map_err(|code| explain(code, "opening the domain"))?;
        Ok(Arc::new(Self { domain, fabric, info: info.clone() }))
    }
}
