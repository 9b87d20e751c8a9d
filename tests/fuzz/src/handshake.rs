//! The handshake, against engines that listen on loopback and never dial: any bytes to one that has
//! a key, which must not connect, and any control messages to one whose key has been proved.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use corelane_engine::net::generate_key;
use corelane_engine::{Config, Engine};
use serde_json::json;

use crate::stranger::{PATIENCE, private_runtime_folder};

thread_local!(static ENGINES: [Engine; 2] = [false, true].map(start));

fn start(is_keyed: bool) -> Engine {
    private_runtime_folder();
    let (folder, mut config) = (tempfile::tempdir().expect("a folder"), Config::default());
    config
        .set("network.listen", "127.0.0.1:0")
        .expect("a setting");
    config.set("select.transports", "tcp").expect("a setting");
    if is_keyed {
        let file = config.network.key_file.insert(folder.path().join("key"));
        generate_key(file).expect("a key");
    }
    Engine::inline(&config).expect("an engine")
}

fn preamble(purpose: u8, is_keyed: bool) -> Vec<u8> {
    [
        &b"CORELANE\0\x02"[..],
        &[0; 20],
        &[purpose, is_keyed.into()],
    ]
    .concat()
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u16).to_be_bytes(), body].concat()
}

/// The openings of a dial and of a data socket, and a dialler's messages with each kind of id.
pub fn seeds() -> Vec<Vec<u8>> {
    let messages = |engine: u64| {
        let hello = json!({
            "engine": engine, "published": "127.0.0.1:1#0", "neighbourhood": null,
            "peer_timeout": {"secs": 5, "nanos": 0}, "serial": 1, "resumes": false,
        });
        let tcp = json!({"name": "tcp", "available": true, "priority": 20, "reason": ""});
        let profile = json!([0, {
            "offer": {"transports": [tcp]}, "cores": 1, "encrypt": true, "boot": null,
            "seed": vec![0; 32], "tickets": [],
        }]);
        let later = "\x021\n\x06{}\n\x07[0,\"\"]\n\x08[1,{\"Err\":\"\"}]\n\x040\n\x03{}";
        format!("\x01\x01{hello}\n\x05{profile}\n{later}").into_bytes()
    };
    vec![
        [vec![0], preamble(1, true), frame(&[7; 48])].concat(),
        [vec![0], preamble(2, true), frame(&[7; 16])].concat(),
        messages(0),
        messages(u64::MAX),
    ]
}

/// The first byte chooses the engine. For the one without a key, each line is a message.
pub fn check(input: &[u8]) {
    let Some((choice, input)) = input.split_first() else {
        return;
    };
    ENGINES.with(|[open, keyed]| {
        let engine = if choice % 2 == 0 { keyed } else { open };
        let mut socket =
            TcpStream::connect(engine.advertised().expect("it listens")).expect("dialling");
        socket.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        let bytes = match choice % 2 {
            0 => input.to_vec(),
            _ => seal(&mut socket, input),
        };
        // The engine may hang up at any point.
        let _ = socket
            .write_all(&bytes)
            .and_then(|()| socket.shutdown(Shutdown::Write));
        let end = io::copy(&mut socket, &mut io::sink()).map_err(|error| error.kind());
        assert_ne!(end, Err(io::ErrorKind::WouldBlock), "the engine hangs");
        if choice % 2 == 0 {
            assert_eq!(keyed.stat()["network"]["counters"]["handshakes"], 0);
        }
    });
}

/// Proves the key of an engine that has none, and encrypts each line of `input` for it.
fn seal(socket: &mut TcpStream, input: &[u8]) -> Vec<u8> {
    let (preamble, mut buffer) = (preamble(1, false), vec![0; 1 << 16]);
    let pattern = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse();
    let builder =
        pattern.and_then(|it| snow::Builder::new(it).prologue(&preamble)?.psk(0, &[0; 32]));
    let mut noise = builder
        .and_then(snow::Builder::build_initiator)
        .expect("Noise");
    let len = noise.write_message(&[], &mut buffer).expect("Noise");
    socket
        .write_all(&[preamble.clone(), frame(&buffer[..len])].concat())
        .expect("sending");
    let mut head = [0; 34];
    socket.read_exact(&mut head).expect("the engine answers");
    let mut proof = vec![0; u16::from_be_bytes([head[32], head[33]]).into()];
    socket.read_exact(&mut proof).expect("the engine answers");
    noise
        .read_message(&proof, &mut buffer)
        .expect("the engine's proof");
    let mut cipher = noise.into_transport_mode().expect("Noise");
    let seal = |line| {
        cipher
            .write_message(line, &mut buffer)
            .ok()
            .map(|len| frame(&buffer[..len]))
    };
    input
        .split(|&byte| byte == b'\n')
        .filter_map(seal)
        .flatten()
        .collect()
}
