//! The addresses of this host's interfaces.

use std::io;
use std::net::{IpAddr, SocketAddr};

/// The addresses that lead to a socket which is bound to `bound`.
pub(crate) fn leading_to(bound: SocketAddr) -> io::Result<Vec<SocketAddr>> {
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound]);
    }
    let is_served = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => true,
        // A link-local address needs a scope, which only the peer's host could give.
        IpAddr::V6(ip) => bound.is_ipv6() && !ip.is_unicast_link_local(),
    };
    let running = if_addrs::get_if_addrs()?.into_iter().filter(|it| it.is_oper_up());
    let mut ips: Vec<_> = running.map(|it| it.ip()).filter(is_served).collect();
    // Loopback is the best way from this host, and from any other it fails at once.
    ips.sort_by_key(|ip| (!ip.is_loopback(), ip.is_ipv6()));
    ips.dedup_by(|next, kept| next == kept || next.is_loopback());
    Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, bound.port())).collect())
}
