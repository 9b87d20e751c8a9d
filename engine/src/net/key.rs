//! The secret that the engines of one cluster share: making its file, and reading it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use blake2::{Blake2s256, Digest};

use super::Error;

const SHORTEST: usize = 32;
const LONGEST: usize = 4096;

/// The hash of a key file's contents.
pub(super) struct Secret(pub [u8; 32]);

impl Secret {
    /// Reads a key file. White space around the key is not part of it, so that an editor or a
    /// secret store that changes line ends does not change the key.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::UnreadableKey {
            path: path.into(),
            cause,
        };
        let file = File::open(path).map_err(unreadable)?;
        let mut contents = Vec::new();
        (&file)
            .take(LONGEST as u64 + 1)
            .read_to_end(&mut contents)
            .map_err(unreadable)?;
        let key = contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&contents);
        let key = std::str::from_utf8(key).map_or(key, |text| text.trim_ascii().as_bytes());
        if key.len() < SHORTEST || contents.len() > LONGEST {
            return Err(Error::NotAKey { path: path.into() });
        }
        if file.metadata().is_ok_and(|file| file.mode() & 0o004 != 0) {
            tracing::warn!(
                "every user of this host can read the key {0}; run \"chmod 600 {0}\"",
                path.display()
            );
        }
        Ok(Self(Blake2s256::digest(key).into()))
    }
}

/// Writes a new random key to a file that does not exist yet and that only its owner can read.
pub fn generate_key(path: &Path) -> Result<(), Error> {
    let unwritable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::AlreadyExists => Error::KeyExists { path: path.into() },
        _ => Error::UnwritableKey {
            path: path.into(),
            cause,
        },
    };
    let key = random::<32>().map_err(unwritable)?;
    let text: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .map_err(unwritable)?;
    writeln!(file, "{text}")
        .and_then(|()| file.sync_all())
        .map_err(|cause| {
            let _ = fs::remove_file(path);
            unwritable(cause)
        })
}

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_keys_are_private_distinct_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        generate_key(&first).unwrap();
        generate_key(&second).unwrap();
        assert_eq!(first.metadata().unwrap().mode() & 0o777, 0o600);
        let secret = Secret::read(&first).unwrap().0;
        assert_ne!(secret, Secret::read(&second).unwrap().0);

        assert!(matches!(generate_key(&first), Err(Error::KeyExists { .. })));
        assert_eq!(secret, Secret::read(&first).unwrap().0);
    }

    #[test]
    fn a_key_saved_on_windows_is_the_same_key_and_a_short_one_is_none() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text: String| {
            fs::write(file.path(), text).unwrap();
            Secret::read(file.path()).map(|secret| secret.0)
        };
        let key = "0123456789abcdef".repeat(4);
        assert_eq!(
            read(format!("\u{feff}{key}\r\n")).unwrap(),
            read(key).unwrap()
        );
        for wrong in [String::new(), "password\n".into(), "a".repeat(LONGEST + 1)] {
            assert!(matches!(read(wrong), Err(Error::NotAKey { .. })));
        }
    }
}
