//! The options of ucx_perftest that `ucp perf` does not have.

use clap::error::{ContextKind, Error, ErrorKind};

/// Replaces the error for such an option with one that says what to do instead.
pub fn explain(error: Error) -> Error {
    let is_perf = error.get(ContextKind::Usage).is_some_and(|it| it.to_string().contains(" perf "));
    let Some(option) = error.get(ContextKind::InvalidArg).map(ToString::to_string) else {
        return error;
    };
    let lacked = LACKING.iter().find(|(options, _)| options.split(' ').any(|it| it == option));
    match lacked {
        Some((_, advice)) if is_perf && error.kind() == ErrorKind::UnknownArgument => {
            let text =
                format!("{option} is an option of ucx_perftest that ucp perf lacks: {advice}\n");
            Error::raw(ErrorKind::UnknownArgument, text)
        }
        _ => error,
    }
}

const LACKING: &[(&str, &str)] = &[
    ("-x", "choose the transport with UCP_TRANSPORTS"),
    ("-d", "choose the devices with UCP_DEVICES"),
    ("-l", "--local runs both sides on this host"),
    ("-e", "errors are always handled"),
    ("-I", "a worker can always sleep, and does so with -E sleep"),
    ("-y", "an active message is always copied into a buffer"),
    ("-z -B", "memory is always registered before the clock starts"),
    ("-6", "give --bind and the client an IPv6 address"),
    ("-m -a -L -F -Y", "there is only host memory"),
    ("-D -i", "every buffer is contiguous"),
    ("-C -U -r", "receives are posted ahead, for one tag, into buffers"),
    ("-o -A", "-M chooses who makes progress"),
    ("-W", "flow control needs no setting"),
    ("-b", "run it once for each test"),
    ("-R -N -X -q", "the figures come as a table, or with -v as CSV"),
    (
        "-K -g -G --daemon-local --daemon-remote",
        "the two sides meet over TCP, and do the work themselves",
    ),
];
