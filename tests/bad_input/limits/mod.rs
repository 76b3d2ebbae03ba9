//! The limits of `SPEC.md`, just under and just over. Those of RDMA are with its tests.

mod adapters;
mod budgets;
mod pair;
mod sizes;
mod tables;
mod times;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [adapters::tests, budgets::tests, sizes::tests, tables::tests, times::tests]
        .iter()
        .flat_map(|tests| tests())
        .collect()
}
