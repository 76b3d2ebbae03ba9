//! libFuzzer's way into [`ucp_fuzz::rings`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ucp_fuzz::rings(input));
