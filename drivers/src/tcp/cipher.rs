//! Encrypts and authenticates a wire's stream, as records under AES-128-GCM.
//!
//! A record is opened in private memory, so no byte leaves this file before its tag has been
//! checked. Its nonce is its number in the stream, so none can be dropped, repeated or moved.

use std::ops::Range;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};

use crate::protocol::{LinkError, Source, Span, Spans, Wire};

/// A length and its complement. The tag covers both, and the second shows an altered length at
/// once, where the tag would wait for bytes that may never come.
const HEADER: usize = 8;
const TAG: usize = 16;
/// The most plain bytes in a record.
const RECORD: usize = 64 << 10;
/// What one system call moves. It stays in the CPU's cache from the cipher to the kernel.
const BUFFER: usize = 4 * (HEADER + RECORD + TAG);
/// A key protects at most 64 GiB, which is well within the bounds of RFC 8446, section 5.5.
const RECORDS_A_KEY: u64 = 1 << 20;

/// What one engine gives to the keys of one set of sockets: new random bytes, which it sends over
/// the handshake's encrypted channel.
pub type Seed = [u8; 32];

/// The source of the keys of one set of sockets, as one end sees it.
pub struct Secret {
    root: Prk,
    end: u8,
}

impl Secret {
    /// Both ends give the same `seeds`, and each says which of them is its own.
    pub fn new(seeds: [Seed; 2], end: usize) -> Self {
        Self {
            root: Salt::new(HKDF_SHA256, b"corelane tcp").extract(seeds.as_flattened()),
            end: end as u8,
        }
    }

    fn keys(&self, socket: usize, sender: u8) -> Keys {
        let label = [&(socket as u64).to_le_bytes()[..], &[sender]];
        let source = self.root.expand(&label, HKDF_SHA256);
        let source: Prk = source.expect("HKDF gives 32 bytes").into();
        Keys {
            key: derive(&source, 0),
            source,
            records: 0,
        }
    }
}

/// The successive keys of one socket in one direction.
struct Keys {
    source: Prk,
    key: LessSafeKey,
    records: u64,
}

fn derive(source: &Prk, first_record: u64) -> LessSafeKey {
    let label = [&first_record.to_le_bytes()[..]];
    let key = source.expand(&label, &AES_128_GCM);
    LessSafeKey::new(UnboundKey::from(key.expect("HKDF gives 16 bytes")))
}

impl Keys {
    fn for_next_record(&mut self) -> (&LessSafeKey, Nonce) {
        if self.records != 0 && self.records.is_multiple_of(RECORDS_A_KEY) {
            self.key = derive(&self.source, self.records);
        }
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.records.to_le_bytes());
        self.records += 1;
        (&self.key, Nonce::assume_unique_for_key(nonce))
    }
}

fn header(len: u32) -> [u8; HEADER] {
    (u64::from(!len) << 32 | u64::from(len)).to_le_bytes()
}

#[cold]
fn altered() -> LinkError {
    "its data was altered on the way, and has been discarded".into()
}

pub(super) struct Encrypted<W> {
    inner: W,
    sealing: Keys,
    opening: Keys,
    outgoing: Vec<u8>,
    /// The part of `outgoing` that the inner wire has yet to take.
    unsent: Range<usize>,
    /// Plain bytes that are sealed, and reported as taken only once nothing is `unsent`. Until
    /// then the caller offers them again, which is what gets the rest of their records sent.
    unreported: usize,
    incoming: Vec<u8>,
    /// The parts of `incoming` that have been opened and not yet read, and not yet opened.
    plain: Range<usize>,
    sealed: Range<usize>,
}

impl<W: Wire> Encrypted<W> {
    /// `socket` numbers this one among all that share the secret.
    pub fn new(inner: W, secret: &Secret, socket: usize) -> Self {
        Self {
            inner,
            sealing: secret.keys(socket, secret.end),
            opening: secret.keys(socket, secret.end ^ 1),
            outgoing: Vec::new(),
            unsent: 0..0,
            unreported: 0,
            incoming: Vec::new(),
            plain: 0..0,
            sealed: 0..0,
        }
    }

    /// Refills `outgoing`, which has been sent, with as many records as fit.
    ///
    /// # Safety
    /// The spans must be readable.
    unsafe fn seal(&mut self, from: &mut Spans<'_>) {
        self.outgoing.clear();
        while self.outgoing.len() + HEADER + RECORD + TAG <= BUFFER && !from.is_empty() {
            let start = self.outgoing.len() + HEADER;
            self.outgoing.extend_from_slice(&[0; HEADER]);
            while let Some(part) = from.next(start + RECORD - self.outgoing.len()) {
                // SAFETY: the caller's promise.
                unsafe { part.view() }.append_to(&mut self.outgoing);
            }
            let (front, body) = self.outgoing.split_at_mut(start);
            let header = header(body.len() as u32);
            front[start - HEADER..].copy_from_slice(&header);
            self.unreported += body.len();
            let (key, nonce) = self.sealing.for_next_record();
            let tag = key.seal_in_place_separate_tag(nonce, Aad::from(header), body);
            (self.outgoing).extend_from_slice(tag.expect("a record is short").as_ref());
        }
        self.unsent = 0..self.outgoing.len();
    }

    /// Opens the next record, if all of it has arrived.
    fn open(&mut self) -> Result<Option<Range<usize>>, LinkError> {
        let arrived = &mut self.incoming[self.sealed.clone()];
        let Some((&mut stated, rest)) = arrived.split_first_chunk_mut::<HEADER>() else {
            return Ok(None);
        };
        let len = u64::from_le_bytes(stated) as u32 as usize;
        if stated != header(len as u32) || len > RECORD {
            return Err(altered());
        }
        let Some(record) = rest.get_mut(..len + TAG) else {
            return Ok(None);
        };
        let (key, nonce) = self.opening.for_next_record();
        (key.open_in_place(nonce, Aad::from(stated), record)).map_err(|_| altered())?;
        let start = self.sealed.start + HEADER;
        self.sealed.start = start + len + TAG;
        Ok(Some(start..start + len))
    }

    /// Reads more records. Returns whether there may be more still.
    fn fill(&mut self) -> Result<bool, LinkError> {
        if self.sealed.is_empty() || self.sealed.start + HEADER + RECORD + TAG > BUFFER {
            self.incoming.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        self.incoming.resize(BUFFER, 0);
        let room = Span::of_mut(&mut self.incoming[self.sealed.end..]);
        // SAFETY: the span was borrowed just above.
        let got = unsafe { self.inner.receive(&[room]) }?;
        self.sealed.end += got;
        Ok(got == room.len)
    }
}

impl<W: Wire> Wire for Encrypted<W> {
    fn gauge(&self) -> Option<super::Gauge> {
        self.inner.gauge()
    }

    fn source(&self) -> Source<'_> {
        self.inner.source()
    }

    unsafe fn transmit(&mut self, from: &[Span]) -> Result<usize, LinkError> {
        let (mut from, mut taken) = (Spans::new(from), 0);
        let mut repeated = 0;
        while let Some(part) = from.next(self.unreported - repeated) {
            repeated += part.len;
        }
        loop {
            if !self.unsent.is_empty() {
                let records = Span::of(&self.outgoing[self.unsent.clone()]);
                // SAFETY: the span was borrowed just above.
                self.unsent.start += unsafe { self.inner.transmit(&[records]) }?;
                if !self.unsent.is_empty() {
                    return Ok(taken);
                }
            }
            taken += repeated;
            self.unreported -= repeated;
            if from.is_empty() {
                return Ok(taken);
            }
            // SAFETY: the caller's promise.
            unsafe { self.seal(&mut from) };
            repeated = self.unreported;
        }
    }

    unsafe fn receive(&mut self, into: &[Span]) -> Result<usize, LinkError> {
        let (mut into, mut got, mut may_have_more) = (Spans::new(into), 0, true);
        loop {
            while let Some(part) = into.next(self.plain.len()) {
                let bytes = &self.incoming[self.plain.start..][..part.len];
                // SAFETY: the caller's promise.
                unsafe { part.view_mut() }.write(0, bytes);
                self.plain.start += part.len;
                got += part.len;
            }
            if into.is_empty() {
                return Ok(got);
            }
            match self.open()? {
                Some(plain) => self.plain = plain,
                None if !may_have_more => return Ok(got),
                None => match self.fill() {
                    Ok(more) => may_have_more = more,
                    // What came before a hang-up is delivered, and the next call fails again.
                    Err(_) if got > 0 => return Ok(got),
                    Err(error) => return Err(error),
                },
            }
        }
    }

    fn trim(&mut self) {
        if self.unsent.is_empty() {
            self.outgoing = Vec::new();
        }
        if self.plain.is_empty() && self.sealed.is_empty() {
            (self.incoming, self.plain, self.sealed) = (Vec::new(), 0..0, 0..0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tag of an empty record under the next key, with a fixed nonce.
    fn fingerprint(keys: &mut Keys) -> Vec<u8> {
        let (key, _) = keys.for_next_record();
        let nonce = Nonce::assume_unique_for_key([0; NONCE_LEN]);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut []);
        tag.unwrap().as_ref().to_vec()
    }

    #[test]
    fn each_seed_socket_direction_and_64_gib_has_a_key_of_its_own() {
        let keys = |seeds, socket, sender| Secret::new(seeds, 0).keys(socket, sender);
        let first = || keys([[1; 32], [2; 32]], 0, 0);
        let mut all = [
            first(),
            keys([[3; 32], [2; 32]], 0, 0),
            keys([[1; 32], [3; 32]], 0, 0),
            keys([[1; 32], [2; 32]], 1, 0),
            keys([[1; 32], [2; 32]], 0, 1),
            Keys {
                records: RECORDS_A_KEY,
                ..first()
            },
        ];
        let prints: std::collections::HashSet<_> = all.iter_mut().map(fingerprint).collect();
        assert_eq!(prints.len(), all.len());
        assert!(prints.contains(&fingerprint(&mut first())));
    }
}
