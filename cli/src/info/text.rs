//! The report as sections of labelled rows.

use super::report::{Device, Either, Named, Problem, Report, Server, State};
use crate::units::size_name;

pub fn of(report: &Report) -> String {
    let mut sections = vec![settings(report), transports(report), tcp_drivers(report)];
    sections.extend([devices(report), registration(report), providers(report), problems(report)]);
    sections.extend(report.server.as_ref().map(server));
    sections.retain(|section| !section.rows.is_empty());

    let labels = sections.iter().flat_map(|section| &section.rows).map(|(label, _)| label.len());
    let width = labels.max().unwrap_or(0);
    let texts: Vec<_> = sections.iter().map(|section| section.text(width)).collect();
    format!("ucp-rs {}\n\n{}", report.version, texts.join("\n\n"))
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

    fn problem(&mut self, label: &str, verdict: &str, problem: &Problem) {
        self.row(label, format!("{verdict}: {}", problem.reason));
        self.row("", format!("remedy: {}", problem.remedy));
    }

    fn text(&self, width: usize) -> String {
        let rows = self.rows.iter().map(|(label, text)| format!("\n  {label:<width$}  {text}"));
        self.title.to_owned() + &rows.collect::<String>()
    }
}

fn settings(report: &Report) -> Section {
    let mut section = Section::new("Settings");
    for setting in &report.settings {
        let value = if setting.value.is_empty() { "all" } else { &setting.value };
        let text = format!("{} ({})", value.escape_debug(), setting.origin);
        section.row(setting.variable.unwrap_or(setting.name), text);
    }
    for name in &report.unknown_variables {
        section.row(&name.escape_debug().to_string(), "ignored: no such setting");
    }
    for (name, value) in &report.libfabric_variables {
        section.row(
            &name.escape_debug().to_string(),
            format!("{} (environment)", value.escape_debug()),
        );
    }
    section
}

fn transports(report: &Report) -> Section {
    let mut section = Section::new("Transports, best first");
    let no_rdma = |reason: &str| matches!(&report.rdma, Either::Unusable { problem } if reason.starts_with(&problem.reason));
    for transport in &report.transports {
        let text = match &transport.state {
            State::Usable { max_eager, rails } => {
                let eager = max_eager.map(|it| format!(", eager up to {}", size_name(it as u64)));
                let rails = (!rails.is_empty())
                    .then(|| format!(", reaches this host over {}", rails.join(" and ")));
                format!("usable{}{}", eager.unwrap_or_default(), rails.unwrap_or_default())
            }
            State::Failed { reason } => format!("{UNUSABLE}: {reason}"),
            State::Unused { reason } if no_rdma(reason) => {
                format!("{UNUSABLE}: see the RDMA devices")
            }
            State::Unused { reason } => format!("not used: {reason}"),
        };
        section.row(transport.name, text);
    }
    section
}

fn tcp_drivers(report: &Report) -> Section {
    let mut section = Section::new("TCP drivers");
    for driver in &report.tcp_drivers {
        let text = match &driver.error {
            None if driver.chosen => "usable, chosen".into(),
            None => format!("usable, with UCP_TCP_DRIVER={}", driver.name),
            Some(error) => format!("{UNUSABLE}: {error}"),
        };
        section.row(&driver.name, text);
    }
    section
}

fn devices(report: &Report) -> Section {
    let mut section = Section::new("RDMA devices");
    match &report.rdma {
        Either::Usable(rdma) => rdma.devices.iter().for_each(|it| device(&mut section, it)),
        Either::Unusable { problem } => section.problem("none", "reason", problem),
    }
    section
}

fn device(section: &mut Section, Named { name, details }: &Named<Device>) {
    let Device { queue_pairs, reads, registrations, registration_size, ports } = match details {
        Either::Usable(device) => device,
        Either::Unusable { problem } => return section.problem(name, UNUSABLE, problem),
    };
    let size = match *registration_size {
        BOUNDLESS.. => "any size".into(),
        size => format!("up to {}", size_name(size)),
    };
    let queues = format!("{queue_pairs} queue pairs with {reads} reads each");
    section.row(name, format!("{queues}, {registrations} registrations of {size}"));
    for Named { name, details } in ports {
        let label = format!("  {name}");
        match details {
            Either::Usable(port) => {
                let remark = if port.allowed { "" } else { "; UCP_DEVICES leaves it out" };
                let (layer, speed, mtu) = (&port.link_layer, port.gigabits_per_second, port.mtu);
                section.row(&label, format!("{layer}, {speed} Gb/s, MTU {mtu}{remark}"));
                port.addresses.chunks(2).for_each(|two| section.row("", two.join("; ")));
            }
            Either::Unusable { problem } => section.problem(&label, UNUSABLE, problem),
        }
    }
}

fn registration(report: &Report) -> Section {
    let mut section = Section::new("Locked memory");
    if let Either::Usable(rdma) = &report.rdma {
        section.row("limit", rdma.locked_memory_limit.map_or("none".into(), size_name));
        rdma.hindrances.iter().for_each(|it| section.problem("", "hindered", it));
    }
    section
}

fn providers(report: &Report) -> Section {
    let mut section = Section::new("libfabric providers");
    let libfabric = match &report.libfabric {
        Either::Usable(libfabric) => libfabric,
        Either::Unusable { problem } => {
            section.problem("none", "reason", problem);
            return section;
        }
    };
    section.row("version", &libfabric.version);
    for Named { name, details } in &libfabric.providers {
        match details {
            Either::Usable(provider) => {
                let how = if provider.reads {
                    "gets and long messages are read"
                } else {
                    "all bytes go in messages"
                };
                section.row(name, format!("on {}; {how}", provider.devices.join(", ")));
            }
            Either::Unusable { problem } => section.problem(name, UNUSABLE, problem),
        }
    }
    section
}

fn problems(report: &Report) -> Section {
    let mut section = Section::new("This host");
    report.problems.iter().for_each(|it| section.problem("", "problem", it));
    if report.problems.is_empty() {
        section.row("problems", "none");
    }
    section
}

fn server(server: &Server) -> Section {
    let mut section = Section::new("The server");
    section.row("address", server.address.as_deref().unwrap_or_default());
    let rails = server.rails.iter().map(|rail| format!(", over {rail}"));
    section.row(
        "chosen",
        server.transport.unwrap_or_default().to_owned() + &rails.collect::<String>(),
    );
    for (transport, reason) in &server.passed_over {
        section.row(&format!("not {transport}"), reason);
    }
    section
}

const UNUSABLE: &str = "not usable";
/// More than an address space holds.
const BOUNDLESS: u64 = 1 << 57;
