//! libFuzzer's way into [`ucp_fuzz::frames`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ucp_fuzz::frames(input));
