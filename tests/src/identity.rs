//! The attach request of a client that does without the library. The fuzz targets include this file.

use corelane::ThreadLevel;
use corelane::abi::control::{Attach, Cookie};

/// A client with one thread and no GPU, whose peers go through the engine.
pub fn identity(namespace: &str, name: &str) -> Attach {
    Attach {
        namespace: namespace.into(),
        name: name.into(),
        level: ThreadLevel::Single,
        allows_direct: false,
        gpu: None,
        visible_devices: None,
        locator: None,
        // It proves nothing, so the engine never reaches into this process by address.
        cookie: Cookie {
            address: 0,
            value: 0,
        },
    }
}
