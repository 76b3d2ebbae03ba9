//! `ucp info`: what this machine offers a worker, under the settings in the environment.

use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use ucp::fabric::{self, ProviderReport};
use ucp::verbs::{self, DeviceReport, Limits, PortReport, Survey};
use ucp::{Builder, LocalWorker, Obstacle, TcpDriver};

use crate::console;
use crate::units::size_name;

/// Fails if no worker can start, but only after the rest, which helps to mend that.
pub fn run() -> Result<()> {
    let (worker, survey) = (LocalWorker::new(), verbs::survey());
    let mut sections = vec![settings()];
    if let Ok(worker) = &worker {
        sections.push(transports(worker, survey.as_ref().err()));
    }
    sections.extend([tcp_drivers(), devices(&survey)]);
    sections.extend(survey.as_ref().ok().map(registration));
    sections.push(providers());
    sections.retain(|section| !section.rows.is_empty());

    let labels = sections.iter().flat_map(|section| &section.rows).map(|(label, _)| label.len());
    let width = labels.max().unwrap_or(0);
    let texts: Vec<_> = sections.iter().map(|section| section.text(width)).collect();
    console::print(texts.join("\n\n"))?;
    worker?;
    Ok(())
}

struct Section {
    title: &'static str,
    /// Each label and its text. A row with no label continues the one before.
    rows: Vec<(String, String)>,
}

impl Section {
    fn new(title: &'static str) -> Self {
        Self { title, rows: Vec::new() }
    }

    fn row(&mut self, label: &str, text: impl Into<String>) {
        self.rows.push((label.into(), text.into()));
    }

    fn obstacle(&mut self, label: &str, verdict: &str, obstacle: &Obstacle) {
        self.row(label, format!("{verdict}: {}", obstacle.reason));
        self.row("", format!("remedy: {}", obstacle.remedy));
    }

    fn text(&self, width: usize) -> String {
        let rows = self.rows.iter().map(|(label, text)| format!("\n  {label:<width$}  {text}"));
        self.title.to_owned() + &rows.collect::<String>()
    }
}

fn settings() -> Section {
    let mut section = Section::new("Settings");
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        let is_ours = name.starts_with("UCP_");
        let Some(value) = setting(&name).filter(|_| is_ours || name.starts_with("FI_")) else {
            continue;
        };
        let remark =
            if !is_ours || SETTINGS.contains(&&*name) { "" } else { " (ignored: no such setting)" };
        section.row(&name, value + remark);
    }
    section.rows.sort();
    section
}

/// As in the library, a variable that is blank counts as unset.
fn setting(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|it| !it.is_empty())
}

fn transports(worker: &LocalWorker, no_rdma: Option<&Obstacle>) -> Section {
    let mut section = Section::new("Transports, best first");
    for name in worker.transports() {
        section.row(name, try_out(name).unwrap_or_else(|error| format!("{UNUSABLE}: {error}")));
    }
    for unused in worker.unused_transports() {
        match no_rdma.filter(|obstacle| obstacle.to_string() == unused.reason) {
            Some(_) => section.row(unused.transport, format!("{UNUSABLE}: see the RDMA devices")),
            None => section.row(unused.transport, format!("not used: {}", unused.reason)),
        }
    }
    section
}

/// Connects a worker to itself, since only an endpoint shows that a transport works, and its limits.
fn try_out(transport: &str) -> ucp::Result<String> {
    let worker = Builder::new().transports([transport]).connect_timeout(PATIENCE).build_local()?;
    let listener = worker.listen("127.0.0.1:0")?;
    let (mut accepting, mut connecting) =
        (listener.accept(), worker.connect(listener.local_addr()));
    let mut accepted = None;
    // A connect that fails does not end the accept, so neither can be waited for alone.
    let endpoint = loop {
        if accepted.is_none() {
            accepted = accepting.test().transpose()?;
        }
        match connecting.test() {
            Some(result) => break result?,
            None => thread::yield_now(),
        }
    };
    let mut text = "usable".to_owned();
    if let Some(eager) = endpoint.max_eager() {
        text += &format!(", eager up to {}", size_name(eager as u64));
    }
    if let rails @ [_, ..] = &endpoint.rails()[..] {
        text += &format!(", reaches this host over {}", rails.join(" and "));
    }
    Ok(text)
}

fn tcp_drivers() -> Section {
    let mut section = Section::new("TCP drivers");
    let chosen = setting("UCP_TCP_DRIVER").unwrap_or_else(|| "epoll".into());
    for (name, driver) in [("epoll", TcpDriver::Epoll), ("io_uring", TcpDriver::IoUring)] {
        let text = match Builder::new().transports(["tcp"]).tcp_driver(driver).build_local() {
            Ok(_) if chosen.eq_ignore_ascii_case(name) => "usable, chosen".into(),
            Ok(_) => format!("usable, with UCP_TCP_DRIVER={name}"),
            Err(error) => format!("{UNUSABLE}: {error}"),
        };
        section.row(name, text);
    }
    section
}

fn devices(survey: &Result<Survey, Obstacle>) -> Section {
    let mut section = Section::new("RDMA devices");
    match survey {
        Ok(survey) => survey.devices.iter().for_each(|it| device(&mut section, it)),
        Err(obstacle) => section.obstacle("none", "reason", obstacle),
    }
    section
}

fn device(section: &mut Section, device: &DeviceReport) {
    let (limits, ports) = match &device.details {
        Ok(details) => details,
        Err(obstacle) => return section.obstacle(&device.name, UNUSABLE, obstacle),
    };
    section.row(&device.name, describe(limits));
    let wanted = setting("UCP_DEVICES").unwrap_or_default();
    for PortReport { name, link_layer, mtu, speed, addresses, .. } in ports {
        let label = format!("  {name}");
        let remark = if includes(&wanted, name) { "" } else { "; UCP_DEVICES leaves it out" };
        match addresses {
            Ok(addresses) => {
                section.row(&label, format!("{link_layer}, {speed} Gb/s, MTU {mtu}{remark}"));
                addresses.chunks(2).for_each(|two| section.row("", two.join("; ")));
            }
            Err(obstacle) => section.obstacle(&label, UNUSABLE, obstacle),
        }
    }
}

fn describe(limits: &Limits) -> String {
    let Limits { queue_pairs, registrations, registration_size, reads, .. } = *limits;
    let size = match registration_size {
        BOUNDLESS.. => "any size".into(),
        size => format!("up to {}", size_name(size)),
    };
    format!(
        "{queue_pairs} queue pairs with {reads} reads each, {registrations} registrations of {size}"
    )
}

/// Whether `wanted`, a value of UCP_DEVICES, covers a port such as `mlx5_0:1`.
fn includes(wanted: &str, port: &str) -> bool {
    fn parts(name: &str) -> (&str, Option<u8>) {
        let (device, number) = name.split_once(':').unwrap_or((name, ""));
        (device.trim(), number.trim().parse().ok())
    }
    let (device, number) = parts(port);
    let mut names = wanted.split(',').map(parts).filter(|(name, _)| !name.is_empty()).peekable();
    names.peek().is_none()
        || names.any(|it| it.0.eq_ignore_ascii_case(device) && (it.1.is_none() || it.1 == number))
}

fn registration(survey: &Survey) -> Section {
    let mut section = Section::new("Locked memory");
    section.row("limit", survey.locked_memory.map_or("none".into(), size_name));
    survey.hindrances.iter().for_each(|it| section.obstacle("", "hindered", it));
    section
}

fn providers() -> Section {
    let mut section = Section::new("libfabric providers");
    match fabric::survey() {
        Ok(survey) => {
            section.row("version", survey.version);
            survey.providers.iter().for_each(|it| provider(&mut section, it));
        }
        Err(obstacle) => section.obstacle("none", "reason", &obstacle),
    }
    section
}

fn provider(section: &mut Section, ProviderReport { name, devices, reads, .. }: &ProviderReport) {
    let how = if *reads { "gets and long messages are read" } else { "all bytes go in messages" };
    match devices {
        Ok(devices) => section.row(name, format!("on {}; {how}", devices.join(", "))),
        Err(obstacle) => section.obstacle(name, UNUSABLE, obstacle),
    }
}

const SETTINGS: [&str; 6] = [
    "UCP_DEVICES",
    "UCP_RAILS",
    "UCP_SERVICE_LEVEL",
    "UCP_TCP_DRIVER",
    "UCP_TRAFFIC_CLASS",
    "UCP_TRANSPORTS",
];
const UNUSABLE: &str = "not usable";
const PATIENCE: Duration = Duration::from_secs(10);
/// More than an address space holds.
const BOUNDLESS: u64 = 1 << 57;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_devices_covers_their_ports_and_an_empty_one_covers_all() {
        for wanted in ["", " , ", "mlx5_1", "a, MLX5_1 ", "mlx5_1:1,mlx5_1 : 2"] {
            assert!(includes(wanted, "mlx5_1:2"), "{wanted}");
        }
        for wanted in ["mlx5_10", "mlx5_1:1", "mlx5_0:2"] {
            assert!(!includes(wanted, "mlx5_1:2"), "{wanted}");
        }
    }
}
