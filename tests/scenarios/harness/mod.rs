//! Runs each test in a process of its own, once for each case, under a watchdog.
//!
//! A panic on any thread of a test or of its peers ends that process, and so fails the test.
//!
//! The cases on verbs and libfabric are ignored unless they are asked for, and then fail if those
//! are missing.

pub mod case;
pub mod census;
pub mod child;
pub mod devices;
pub mod exercise;
pub mod heap;
pub mod host;
pub mod network;
pub mod pattern;

use std::fs::File;
use std::io::{Read, Seek};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use ucp::{Error, ErrorKind};

use self::case::{Case, Memory, TRANSPORTS, Transport};
use self::child::{Child, Role};
use self::devices::Side;

/// A test function, and the cases in which it runs.
pub struct Test {
    name: String,
    bodies: Vec<(&'static str, Role)>,
    transports: Vec<usize>,
    memories: &'static [Memory],
    /// Set if it needs the guest's links to itself. It mends them after a failure.
    mend: Option<fn()>,
}

/// A test that runs on each transport.
macro_rules! case {
    ($name:ident) => {
        $crate::harness::Test::new(module_path!(), stringify!($name), vec![("", $name)])
    };
}

/// A test that runs on each transport, with each of the two workers.
macro_rules! each_worker {
    ($name:ident) => {
        $crate::harness::Test::new(
            module_path!(),
            stringify!($name),
            vec![("::worker", $name::<ucp::Shared>), ("::local", $name::<ucp::Local>)],
        )
    };
}

impl Test {
    pub fn new(module: &str, name: &str, bodies: Vec<(&'static str, Role)>) -> Self {
        let name = format!("{}::{name}", module.rsplit("::").next().unwrap());
        let transports = (0..TRANSPORTS.len()).collect();
        Self { name, bodies, transports, memories: &[Memory::Library], mend: None }
    }

    /// Runs it with `Vec`s as well as with library memory.
    pub fn each_memory(self) -> Self {
        Self { memories: &[Memory::Library, Memory::Vec], ..self }
    }

    pub fn only(mut self, wanted: fn(&Transport) -> bool) -> Self {
        self.transports.retain(|index| wanted(&TRANSPORTS[*index]));
        self
    }

    /// For a test that has no use for the case's transport.
    pub fn once(mut self) -> Self {
        self.transports.truncate(1);
        self
    }

    /// For a test that counts what crosses the links, or breaks them. No other runs beside it.
    #[allow(dead_code, reason = "only the tests of RDMA use it")]
    pub fn alone_in_the_guest(self, mend: fn()) -> Self {
        Self { mend: Some(mend), ..self }
    }

    fn add_to(self, trials: &mut Vec<Trial>, with_ignored: bool) {
        for &transport in &self.transports {
            for (row, &memory) in self.memories.iter().enumerate() {
                for (column, &(worker, body)) in self.bodies.iter().enumerate() {
                    let case = Case { transport, memory, side: Side::Near };
                    let (transport, mend) = (case.transport(), self.mend);
                    let how = match transport.name {
                        "verbs" => Some(devices::HOW),
                        "fabric" => Some("run it with tools/test-fabric"),
                        _ => None,
                    };
                    // In an emulator, there is time for each worker with one kind of memory.
                    let is_square = self.memories.len() > 1 && self.bodies.len() > 1;
                    if transport.is_rdma() && is_square && row != column {
                        continue;
                    }
                    let mut name = self.name.clone();
                    if self.transports.len() > 1 || how.is_some() {
                        name = format!("{name}::{}", transport.label);
                    }
                    if self.memories.len() > 1 {
                        name += &format!("::{memory:?}").to_lowercase();
                    }
                    let run = move || match how {
                        // A trial that is only flagged as ignored cannot say why.
                        Some(how) if !with_ignored => Ok(Completion::ignored_with(how)),
                        _ if transport.is_rdma() => watch_on_devices(case, body, mend),
                        _ => watch(case, body),
                    };
                    let trial = Trial::ignorable_test(name + worker, run);
                    trials.push(trial.with_ignored_flag(how.is_some() && with_ignored));
                }
            }
        }
    }
}

pub fn main(topics: &[fn() -> Vec<Test>]) -> ExitCode {
    if child::play_role() {
        return ExitCode::SUCCESS;
    }
    let (arguments, mut trials) = (Arguments::from_args(), Vec::new());
    let with_ignored = arguments.ignored || arguments.include_ignored;
    topics.iter().flat_map(|tests| tests()).for_each(|test| test.add_to(&mut trials, with_ignored));
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn watch_on_devices(case: Case, body: Role, mend: Option<fn()>) -> Result<Completion, Failed> {
    devices::pairs()?;
    let _turn = devices::take_turn(mend.is_some())?;
    let Some(mend) = mend else { return watch(case, body) };
    if !devices::is_guest() {
        return Ok(Completion::ignored_with("it needs the guest, so set SOFT_ROCE_FORCE=1"));
    }
    watch(case, body).inspect_err(|_| mend())
}

fn watch(case: Case, body: Role) -> Result<Completion, Failed> {
    if let Err(error) = case.probe() {
        return skipped(format!("{} is unavailable: {error}", case.transport().label));
    }
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    fcntl_setfl(&output, OFlags::APPEND)?;
    let mut command = Child::command(&case.peer(), body);
    if !Arguments::from_args().nocapture {
        command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    }
    let problem = match Child::start(command).supervise(PATIENCE + extra_time()) {
        Ok(reason) => return reason.map_or(Ok(Completion::Completed), skipped),
        Err(problem) => problem,
    };
    let mut text = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut text)?;
    Err(format!("{problem}\n{}", String::from_utf8_lossy(&text)).into())
}

/// CI must run every test.
fn skipped(reason: String) -> Result<Completion, Failed> {
    if env::var_os("CI").is_some() {
        Err(reason.into())
    } else {
        Ok(Completion::ignored_with(reason))
    }
}

/// Ends a test that this machine cannot run.
pub fn skip(reason: &str) -> ! {
    child::tell(reason);
    child::exit_unchecked()
}

/// Waits for a state that no descriptor announces.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(start.elapsed() < PATIENCE / 3, "gave up waiting until {what}"),
        }
        thread::yield_now();
    }
}

/// Repeats an attempt, whose assertions hold each time, until it reports that it won its race.
#[track_caller]
pub fn until_caught(what: &str, mut attempt: impl FnMut() -> bool) {
    assert!((0..300).any(|_| attempt()), "no attempt caught {what}");
}

/// Returns the error of a result that must have failed as `kind`.
#[track_caller]
pub fn fails_as<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind) -> Error {
    let Err(error) = result.map_err(Into::into) else { panic!("it succeeded, and not {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub fn mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// What an endpoint says of shm and TCP. What it says of the others depends on the machine.
pub fn passed_over<M: ucp::Mode>(endpoint: &ucp::Endpoint<M>) -> Vec<ucp::PassedOver> {
    endpoint.passed_over().into_iter().filter(|it| ["shm", "tcp"].contains(&it.transport)).collect()
}

/// How long a soak has been asked to run.
pub fn extra_time() -> Duration {
    Duration::from_secs(env::var("SOAK_SECONDS").map_or(0, |it| it.trim().parse().unwrap()))
}

/// Far longer than any test takes on a busy machine under a sanitizer.
const PATIENCE: Duration = Duration::from_secs(90);
