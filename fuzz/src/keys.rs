//! Keys and addresses, which users keep and pass around as bytes and as text.

use ucp::{Error, ErrorKind, Key, WorkerAddress};

/// Each parser refuses the input clearly, or gives something that is written as it was read.
pub fn keys(input: &[u8]) {
    match Key::from_bytes(input) {
        Ok(key) => assert_eq!(key.to_bytes(), input),
        Err(error) => check(&error),
    }
    match WorkerAddress::from_bytes(input) {
        Ok(address) => {
            assert_eq!(address.to_bytes(), input);
            assert_eq!(address.to_string().parse::<WorkerAddress>().unwrap().to_bytes(), input);
        }
        Err(error) => check(&error),
    }
    let text = String::from_utf8_lossy(input);
    match text.parse::<WorkerAddress>() {
        Ok(address) => assert!(address.to_string().eq_ignore_ascii_case(text.trim())),
        Err(error) => check(&error),
    }
}

fn check(error: &Error) {
    let kinds = [ErrorKind::InvalidInput, ErrorKind::InvalidKey, ErrorKind::Incompatible];
    assert!(kinds.contains(&error.kind()), "{error:?}");
    assert_is_text(error);
}

pub fn assert_is_text(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}
