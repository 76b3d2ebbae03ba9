//! Misuse that must not compile (P1.3). After a deliberate change to the API or the toolchain,
//! `TRYBUILD=overwrite cargo test --test compile_fail` rewrites the expected errors.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("compile_fail/*.rs");
}
