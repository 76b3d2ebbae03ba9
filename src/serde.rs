//! Keys and addresses with serde.
