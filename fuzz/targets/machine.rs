//! libFuzzer's way into [`ucp_fuzz::machine`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ucp_fuzz::machine(input));
