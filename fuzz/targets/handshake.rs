//! libFuzzer's way into [`ucp_fuzz::handshake`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ucp_fuzz::handshake(input));
