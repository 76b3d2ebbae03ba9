//! libFuzzer's way into [`ucp_fuzz::keys`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ucp_fuzz::keys(input));
