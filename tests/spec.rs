//! Keeps `SPEC.md` and the tests tied together, by the ids that the tests' doc comments cite.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

#[test]
fn every_statement_is_cited_and_every_citation_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let spec = fs::read_to_string(root.join("SPEC.md")).unwrap();
    let stated: BTreeSet<_> = spec.split("**").filter(|it| is_id(it)).map(String::from).collect();
    let mut cited = BTreeSet::new();
    for folder in
        ["tests", "cli/tests", "fuzz/tests", "transports/api/tests", "transports/shm/tests"]
    {
        add_citations(&root.join(folder), &mut cited);
    }
    assert!(stated.contains("P1.1"), "no statement was found");
    assert!(stated.is_subset(&cited), "no test cites {:?}", &stated - &cited);
    assert!(cited.is_subset(&stated), "SPEC.md does not have {:?}", &cited - &stated);
}

fn add_citations(path: &Path, cited: &mut BTreeSet<String>) {
    if path.is_dir() && !path.ends_with("target") {
        fs::read_dir(path).unwrap().for_each(|entry| add_citations(&entry.unwrap().path(), cited));
    } else if path.extension().is_some_and(|it| it == "rs") {
        let source = fs::read_to_string(path).unwrap();
        let is_doc = |line: &&str| line.starts_with("///") || line.starts_with("//!");
        let comments = source.lines().map(str::trim).filter(is_doc);
        let words = comments.flat_map(|line| line.split([' ', ',', ':', '(', ')']));
        cited.extend(
            words.map(|it| it.trim_end_matches('.')).filter(|it| is_id(it)).map(Into::into),
        );
    }
}

/// A capital, and then numbers with dots between them.
fn is_id(word: &str) -> bool {
    let numbers = word.strip_prefix(|first: char| first.is_ascii_uppercase());
    numbers.is_some_and(|numbers| numbers.split('.').all(|it| it.parse::<u8>().is_ok()))
}
