//! What every benchmark needs.

/// Whether the command line asks for the row that has these names. Each of its words must be in one.
pub fn is_wanted(names: &[&str]) -> bool {
    let mut words = std::env::args().skip(1).filter(|word| !word.starts_with('-'));
    words.all(|word| names.iter().any(|name| name.to_lowercase().contains(&word.to_lowercase())))
}

pub fn print_heading(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
