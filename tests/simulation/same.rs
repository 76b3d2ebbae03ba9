//! Compares long runs of bytes.

/// Like `assert_eq!`, without printing the bytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {at} of {} is {:#x}, not {:#x}", actual.len(), actual[at], expected[at]);
    }
}
