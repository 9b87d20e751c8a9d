//! Keys and addresses: whatever is accepted comes back the same from its own bytes or text.

use corelane::Key;
use corelane::abi::address::Address;

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let key = [&[1, 7, 0, 0, 0, 0, 0, 0][..], &[9; 24]].concat();
    vec![key, b"job:name/3@[::1]:7471".into(), b"name".into()]
}

/// Parses `input` as each.
pub fn check(input: &[u8]) {
    match Key::from_bytes(input) {
        Ok(key) => assert_eq!(Key::from_bytes(&key.to_bytes()), Ok(key)),
        Err(error) => assert!(error.to_string().contains("key")),
    }
    if let Ok(address) = Address::parse(&String::from_utf8_lossy(input), "") {
        let text = address.to_string();
        assert!(text.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(Address::parse(&text, ""), Ok(address));
    }
}
