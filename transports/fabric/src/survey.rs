//! Finding the providers, and saying why one cannot be used.

use std::path::Path;
use std::{env, fs};

use ucp_transport::Obstacle;

use crate::Settings;
use crate::ofi::{self, Info, Scope};
use crate::profile::{self, LEAST_SLOT, Profile};

/// What libfabric has on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The library's release, such as `1.17`.
    pub version: String,
    /// The usable ones first, in libfabric's order.
    pub providers: Vec<ProviderReport>,
}

/// One provider.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProviderReport {
    /// As `FI_PROVIDER` names it.
    pub name: String,
    /// Its devices, as settings name them, or why it cannot be used.
    pub devices: Result<Vec<String>, Obstacle>,
    /// Whether gets and long messages can go without a copy.
    pub reads: bool,
}

/// Loads libfabric, and lists the providers that `FI_PROVIDER` allows.
pub fn survey() -> Result<Survey, Obstacle> {
    let ((major, minor), infos) = (ofi::version()?, ofi::list()?);
    let mut providers: Vec<ProviderReport> = Vec::new();
    let (usable, unusable): (Vec<_>, _) = infos.iter().partition(|info| check(info).is_ok());
    for info in usable.into_iter().chain(unusable) {
        match (providers.iter_mut().find(|it| it.name == info.provider), check(info)) {
            (None, checked) => providers.push(ProviderReport {
                name: info.provider.clone(),
                devices: checked.map(|()| vec![info.device.clone()]),
                reads: Profile::of(info).reads.is_some(),
            }),
            (Some(ProviderReport { devices: Ok(devices), .. }), Ok(()))
                if !devices.contains(&info.device) =>
            {
                devices.push(info.device.clone());
            }
            _ => {}
        }
    }
    for name in ofi::installed()? {
        let has_it = |it: &ProviderReport| it.name.split(';').any(|layer| layer == name);
        // The others are layers, which work only on top of a provider.
        if !providers.iter().any(has_it) && !name.starts_with("ofi_") && !name.starts_with("off_") {
            let obstacle = Obstacle::new(
                "it has no device here, FI_PROVIDER leaves it out, or its endpoints do not fit",
                ASK_LIBFABRIC,
            );
            providers.push(ProviderReport { name, devices: Err(obstacle), reads: false });
        }
    }
    Ok(Survey { version: format!("{major}.{minor}"), providers })
}

/// Whether this machine has an adapter for EFA, Slingshot or Omni-Path. It does not load libfabric.
pub fn has_hardware() -> bool {
    let entries = |class| fs::read_dir(Path::new("/sys/class").join(class)).into_iter().flatten();
    let driver = |device: fs::DirEntry| fs::read_link(device.path().join("device/driver")).ok();
    let mut drivers = entries("infiniband").flatten().filter_map(driver);
    entries("cxi").next().is_some() || drivers.any(|it| it.ends_with("efa") || it.ends_with("hfi1"))
}

/// The ways that a worker with these settings may use, best first.
pub(crate) fn choose(settings: &Settings) -> Result<Vec<Info>, Obstacle> {
    let any_provider = settings.is_asked_for || env::var_os("FI_PROVIDER").is_some();
    let (mut infos, mut first_obstacle) = (Vec::<Info>::new(), None);
    for info in ofi::list()? {
        let is_same = |it: &Info| {
            (&it.provider, &it.network, &it.device, it.address_format)
                == (&info.provider, &info.network, &info.device, info.address_format)
        };
        let is_wanted = any_provider || profile::is_hardware(&info.provider);
        match check(&info) {
            Ok(()) if is_wanted && !infos.iter().any(is_same) => infos.push(info),
            Err(Obstacle { reason, remedy, .. }) if is_wanted => {
                let reason = format!("libfabric's {} cannot be used: {reason}", info.provider);
                first_obstacle.get_or_insert(Obstacle::new(reason, remedy));
            }
            _ => {}
        }
    }
    if infos.is_empty() {
        let reason = match env::var("FI_PROVIDER") {
            Ok(names) => format!("libfabric has no usable provider among FI_PROVIDER={names:?}"),
            Err(_) => "libfabric has no usable provider for this machine's network".into(),
        };
        return Err(
            first_obstacle.unwrap_or(Obstacle::new(reason, "`ucp info` lists the providers"))
        );
    }
    // A name such as `mlx5_0:1` is of a port, which libfabric does not tell apart.
    let names = settings.devices.iter().filter_map(|name| name.split(':').next()).map(str::trim);
    let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
    let is_named = |info: &Info| {
        let device = info.device.strip_suffix("-rdm").unwrap_or(&info.device);
        names.iter().any(|it| [device, &info.device].iter().any(|own| own.eq_ignore_ascii_case(it)))
    };
    infos.retain(|info| names.is_empty() || is_named(info));
    if infos.is_empty() {
        let reason = format!("libfabric has none of the devices {}", names.join(", "));
        return Err(Obstacle::new(reason, "`ucp info` lists its devices"));
    }
    Ok(infos)
}

fn check(info: &Info) -> Result<(), Obstacle> {
    let is_set = |name, values: &[&str]| {
        env::var(name).is_ok_and(|set| values.iter().any(|it| set.to_lowercase().contains(it)))
    };
    let (reason, remedy) = match &*info.provider {
        _ if info.scope == Scope::Link => {
            ("its only addresses are link-local", "give the interface another")
        }
        _ if info.max_message < LEAST_SLOT => ("its messages are under 1 KiB", ASK_LIBFABRIC),
        _ if info.is_inherited() => {
            ("its devices belong to the parent of this forked process", "start a new program")
        }
        "efa" if info.network == "efa-direct" => {
            ("its messages are shorter than it says", ASK_LIBFABRIC)
        }
        // It posts a buffer to a connection that it has freed, if a message came just before the end.
        "verbs;ofi_rxm" if !is_set("FI_OFI_RXM_USE_SRX", &["1", "on", "yes", "true"]) => (
            "without a shared receive queue it can crash when a peer leaves",
            "set FI_OFI_RXM_USE_SRX=1, or use the verbs transport",
        ),
        "shm" if !is_set("FI_PROVIDER", &["shm"]) => (
            "a peer that is stopped or killed inside it can hang this process",
            "use the shm transport, or set FI_PROVIDER=shm to take that risk",
        ),
        _ => return Ok(()),
    };
    Err(Obstacle::new(reason, remedy))
}

const ASK_LIBFABRIC: &str = "FI_LOG_LEVEL=info has libfabric say more";
