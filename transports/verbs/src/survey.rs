//! Finding the devices and ports, and saying why one cannot be used.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use ucp_transport::Obstacle;

use crate::address::{Address, Entry, Kind};
use crate::ibv::sys::*;
use crate::ibv::{self, Context, Listed, MAKE_FORK_SAFE, RAISE_MEMLOCK};
use crate::{Unstarted, inlet, send_queue, station};

/// This machine's RDMA devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// All of them, usable or not.
    pub devices: Vec<DeviceReport>,
    /// The bytes that this process may register, if there is a limit.
    pub locked_memory: Option<u64>,
    /// What makes some transfers slower than they could be.
    pub hindrances: Vec<Obstacle>,
}

/// One device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceReport {
    /// As settings name it.
    pub name: String,
    /// Its limits and its ports, or why it cannot be used.
    pub details: Result<(Limits, Vec<PortReport>), Obstacle>,
}

/// The most that a device can have.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// An endpoint takes one, and up to two more per rail.
    pub queue_pairs: u32,
    /// Memory regions.
    pub registrations: u32,
    /// The bytes of one memory region.
    pub registration_size: u64,
    /// The RDMA reads that one queue pair can have outstanding.
    pub reads: u32,
}

/// One port of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortReport {
    /// As settings name it.
    pub name: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: &'static str,
    /// The bytes in a packet.
    pub mtu: usize,
    /// The link's speed in Gb/s.
    pub speed: f64,
    /// The addresses by which peers can reach it, or why it cannot be used.
    pub addresses: Result<Vec<String>, Obstacle>,
}

/// A device that a worker may use.
pub(crate) struct Choice {
    name: String,
    /// With none, all of them.
    ports: Vec<u8>,
    /// Kept open from its first use on.
    context: Option<Arc<Context>>,
}

/// A port that is active.
#[derive(Clone)]
pub(crate) struct Port {
    pub context: Arc<Context>,
    pub number: u8,
    pub entries: Vec<Entry>,
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.context.name, self.number)
    }
}

/// Looks at every RDMA device, whatever the settings.
///
/// # Errors
/// There is no device, or libibverbs is missing.
pub fn survey() -> Result<Survey, Obstacle> {
    let report = |listed: Listed| {
        let details = check_transport(&listed).and_then(|()| open(&listed.name)).map(|context| {
            let ports = (1..=context.limits.phys_port_cnt).map(|port| report_port(&context, port));
            let limits = Limits {
                queue_pairs: context.limits.max_qp as u32,
                registrations: context.limits.max_mr as u32,
                registration_size: context.limits.max_mr_size,
                reads: reads(&context),
            };
            (limits, ports.collect())
        });
        DeviceReport { name: listed.name, details }
    };
    check_nodes()?;
    let devices = list()?.into_iter().map(report).collect();
    let locked_memory = getrlimit(Resource::Memlock).current;
    let machine = rustix::system::sysinfo();
    let installed = machine.totalram.saturating_mul(machine.mem_unit.into());
    let limited = locked_memory.filter(|limit| *limit < installed).map(|limit| {
        let reason = format!(
            "the locked-memory limit is {} KiB; past it, transfers are copied and endpoints \
             cannot use verbs",
            limit >> 10
        );
        Obstacle::new(reason, RAISE_MEMLOCK)
    });
    let unforkable = (!ibv::is_fork_safe()).then(|| {
        let reason = "this kernel does not copy registered pages on a fork, so memory that is not \
                      the library's is copied";
        Obstacle::new(reason, MAKE_FORK_SAFE)
    });
    Ok(Survey {
        devices,
        locked_memory,
        hindrances: limited.into_iter().chain(unforkable).collect(),
    })
}

/// This spares a machine without RDMA the loading of the library.
fn check_nodes() -> Result<(), Obstacle> {
    if !Path::new("/dev/infiniband").exists() {
        let remedy =
            "load the adapter's driver and ib_uverbs, or pass /dev/infiniband to the container";
        return Err(Obstacle::new("there is no RDMA device in /dev/infiniband", remedy));
    }
    Ok(())
}

fn list() -> Result<Vec<Listed>, Obstacle> {
    let mut devices = ibv::list()?;
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    if devices.is_empty() {
        let remedy = "install the adapter's provider (Debian: ibverbs-providers)";
        return Err(Obstacle::new("libibverbs finds no device", remedy));
    }
    Ok(devices)
}

/// The devices that `names` stand for, in that order.
pub(crate) fn choose(names: &[String]) -> Result<Vec<Choice>, Unstarted> {
    check_nodes().map_err(Unstarted::Unavailable)?;
    ucp_transport::check_descriptors::<4>().map_err(Unstarted::System)?;
    let devices = list().map_err(Unstarted::Unavailable)?;
    let all = |device: &Listed| Choice { name: device.name.clone(), ports: vec![], context: None };
    let mut choices: Vec<Choice> = Vec::new();
    for name in names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        let (device, port) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
        let device = devices.iter().find(|it| it.name.eq_ignore_ascii_case(device.trim()));
        let port = port.map(|port| port.trim().parse::<std::num::NonZeroU8>()).transpose();
        let (Some(device), Ok(port)) = (device, port) else {
            let valid: Vec<_> = devices.iter().map(|it| it.name.as_str()).collect();
            return Err(Unstarted::Devices(format!(
                "{name:?} is not a device or a device:port; the devices are {}",
                valid.join(", ")
            )));
        };
        check_transport(device).map_err(Unstarted::Unavailable)?;
        match (choices.iter_mut().find(|it| it.name == device.name), port) {
            (Some(choice), Some(port)) if !choice.ports.is_empty() => {
                choice.ports.extend(Some(port.get()).filter(|it| !choice.ports.contains(it)));
            }
            (Some(choice), _) => choice.ports.clear(),
            (None, _) => choices
                .push(Choice { ports: port.iter().map(|it| it.get()).collect(), ..all(device) }),
        }
    }
    if choices.is_empty() {
        choices.extend(devices.iter().filter(|it| it.is_infiniband).map(all));
    }
    if choices.is_empty() {
        check_transport(&devices[0]).map_err(Unstarted::Unavailable)?;
    }
    Ok(choices)
}

/// The chosen ports that can be used now, which are not none.
pub(crate) fn ports(choices: &mut [Choice]) -> io::Result<Vec<Port>> {
    let (mut ports, mut problems) = (Vec::new(), Vec::new());
    for Choice { name, ports: numbers, context } in choices {
        let context = match context.take().filter(|it| it.is_alive()).map_or_else(|| open(name), Ok)
        {
            Ok(opened) => context.insert(opened),
            Err(obstacle) => {
                problems.push(format!("{name}: {obstacle}"));
                continue;
            }
        };
        let all = 1..=context.limits.phys_port_cnt;
        for number in if numbers.is_empty() { all.collect() } else { numbers.clone() } {
            match query(context, number).and_then(|port| entries(context, number, &port)) {
                Ok(entries) => ports.push(Port { context: context.clone(), number, entries }),
                Err(obstacle) => problems.push(format!("{name}:{number}: {obstacle}")),
            }
        }
    }
    if ports.is_empty() { Err(io::Error::other(problems.join("; "))) } else { Ok(ports) }
}

fn check_transport(device: &Listed) -> Result<(), Obstacle> {
    let reason = || format!("{} is neither an InfiniBand nor a RoCE device", device.name);
    let remedy = "put the adapter in RoCE mode if it has one";
    device.is_infiniband.then_some(()).ok_or_else(|| Obstacle::new(reason(), remedy))
}

fn open(name: &str) -> Result<Arc<Context>, Obstacle> {
    let context = Context::open(name).map_err(|error| {
        Obstacle::new(error.to_string(), "check the permissions of /dev/infiniband/uverbs*")
    })?;
    let limits = &context.limits;
    let needs = [
        ("shared receive queues", limits.max_srq, 1),
        ("entries per shared receive queue", limits.max_srq_wr, inlet::DEPTH),
        ("entries per completion queue", limits.max_cqe, station::ENTRIES),
        ("entries per send queue", limits.max_qp_wr, send_queue::DEPTH),
        ("outstanding reads", reads(&context) as i32, 1),
    ];
    match needs.into_iter().find(|(_, has, needs)| *has < *needs as i32) {
        Some((what, has, needs)) => Err(Obstacle::new(
            format!("the device has {has} {what}, and at least {needs} are needed"),
            "update its firmware and driver, or use another",
        )),
        None => Ok(context),
    }
}

fn reads(context: &Context) -> u32 {
    context.limits.max_qp_rd_atom.min(context.limits.max_qp_init_rd_atom).max(0) as u32
}

fn report_port(context: &Context, number: u8) -> PortReport {
    let queried = query(context, number);
    let port = queried.clone().unwrap_or_default();
    let entries = queried.and_then(|port| entries(context, number, &port));
    PortReport {
        name: format!("{}:{number}", context.name),
        link_layer: if is_ethernet(&port) { "Ethernet" } else { "InfiniBand" },
        mtu: 128 << port.active_mtu.min(5),
        speed: f64::from(speed(&port)) / 10.0,
        addresses: entries.map(|all| all.iter().map(|it| it.address.to_string()).collect()),
    }
}

fn query(context: &Context, number: u8) -> Result<ibv_port_attr, Obstacle> {
    context.port(number).map_err(unreadable)
}

/// The ways to be addressed on a port, best first: its GIDs on RoCE, its partitions on InfiniBand.
fn entries(context: &Context, number: u8, port: &ibv_port_attr) -> Result<Vec<Entry>, Obstacle> {
    let (ethernet, down) = (is_ethernet(port), "the port is not active");
    match (port.state, ethernet) {
        (IBV_PORT_ACTIVE, _) => {}
        (_, true) => {
            return Err(Obstacle::new(down, "check its cable, and bring its interface up"));
        }
        (_, false) => return Err(Obstacle::new(down, "check its cable and the subnet manager")),
    }
    let tables = (1..=context.limits.phys_port_cnt).filter_map(|it| context.port(it).ok());
    let gids = context.gids(tables.map(|it| it.gid_tbl_len as usize).sum()).map_err(unreadable)?;
    let gids = gids.iter().filter(|gid| gid.port_num == u32::from(number));
    let partitions = (0..port.pkey_tbl_len.min(if ethernet { 1 } else { MAX_PARTITIONS }))
        .filter_map(|index| Some((index, context.partition_key(number, index).ok()?)))
        .filter(|(_, key)| key & 0x7fff != 0);
    let (partitions, mut entries) = (partitions.collect::<Vec<_>>(), Vec::new());
    for gid in gids.take(if ethernet { usize::MAX } else { 1 }) {
        let (Some(kind), Ok(gid_index)) = (Kind::of(gid.gid_type), gid.gid_index.try_into()) else {
            continue;
        };
        entries.extend(partitions.iter().map(|&(partition_index, partition)| Entry {
            gid_index,
            partition_index,
            address: Address {
                kind,
                gid: gid.gid.raw.into(),
                lid: port.lid,
                partition,
                mtu: port.active_mtu as u8,
                reads: reads(context).min(MAX_READS) as u8,
                needs_route: ethernet || port.flags & IBV_QPF_GRH_REQUIRED != 0,
                speed: speed(port),
            },
        }));
    }
    entries.sort_by_key(|entry| entry.address.preference());
    match (entries.is_empty(), ethernet) {
        (false, _) => Ok(entries),
        (_, true) => Err(Obstacle::new("the port has no GID", "give its interface an IP address")),
        (_, false) => Err(Obstacle::new("the port is in no partition", "check the subnet manager")),
    }
}

fn is_ethernet(port: &ibv_port_attr) -> bool {
    port.link_layer == IBV_LINK_LAYER_ETHERNET
}

/// In tenths of a Gb/s. Width and speed are each given as one bit.
fn speed(port: &ibv_port_attr) -> u16 {
    let of = |bit: u8, values: &[u16]| *values.get(bit.trailing_zeros() as usize).unwrap_or(&1);
    of(port.active_width, &[1, 4, 8, 12, 2])
        * of(port.active_speed, &[25, 50, 100, 100, 140, 250, 500, 1000])
}

fn unreadable(error: io::Error) -> Obstacle {
    Obstacle::new(error.to_string(), "check the port's number, and that /sys is mounted")
}

/// Reading a partition key opens a file, and subnet managers fill the table from its start.
const MAX_PARTITIONS: u16 = 32;
/// Each outstanding read takes device memory in every queue pair.
const MAX_READS: u32 = 16;
