//! A peer in a process of its own, for tests that kill, pause or confine one.
//!
//! `actor NAME direct|engine|embedded` attaches and answers messages by their tags; see
//! `corelane_tests::actor`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use corelane::{Client, Filter, Key, Op, Options, Piece, Received, Region};
use corelane_engine::{Config, Engine};
use corelane_tests::actor::{DROPPED, ECHO, FORK, KEYS, READ, REGION_LEN, SCRIBBLE};

fn main() -> corelane::Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let options = Options::new().name(&args[1]).direct(args[2] != "engine");
    let embed = || Engine::embedded(&Config::load(None).unwrap().0).unwrap();
    let engine = (args[2] == "embedded").then(embed);
    let client: Client = match &engine {
        Some(engine) => engine.attach(&options)?,
        None => options.attach()?,
    };
    let regions = [
        client.alloc(REGION_LEN)?,
        client.register(vec![0; REGION_LEN])?,
    ];
    loop {
        if let Err(error) = client
            .recv(Filter::any())
            .and_then(|message| answer(&client, &regions, message))
        {
            eprintln!("{error}");
        }
    }
}

fn answer(
    client: &Client,
    regions: &[Region],
    Received {
        peer, tag, data, ..
    }: Received,
) -> corelane::Result<()> {
    static DROPS: AtomicU64 = AtomicU64::new(0);
    match tag {
        DROPPED => client.send(&peer, tag, &DROPS.load(Relaxed).to_le_bytes()),
        ECHO => client.send(&peer, tag, &data),
        KEYS => client.send(
            &peer,
            tag,
            &regions
                .iter()
                .flat_map(|it| it.key().to_bytes())
                .collect::<Vec<_>>(),
        ),
        READ | SCRIBBLE => {
            let key = Key::from_bytes(&data)?;
            let (local, remote, len) = (0, 0, key.region_len());
            let whole = Piece { local, remote, len };
            if tag == READ {
                client.run(Op::read(&peer, &regions[0], &key, whole))?;
            } else {
                regions[0].bytes().fill(1);
                while client
                    .run(Op::write(&peer, &regions[0], &key, whole))
                    .is_ok()
                {}
            }
            client.send(&peer, tag, b"")
        }
        FORK => {
            // SAFETY: the child takes no lock that another thread of the parent could have held,
            // but the allocator's, which the C library makes safe across a fork.
            if unsafe { libc::fork() } == 0 {
                let errors = [
                    client.try_send(&peer, ECHO, b"from the child").err(),
                    client.send(&peer, ECHO, b"from the child").err(),
                    client.recv(Filter::any()).err(),
                    client.alloc(1).err(),
                ];
                eprintln!(
                    "child: {:?}",
                    errors.map(|error| error.map(|error| error.kind()))
                );
                // Lives on, with all that it inherited, until the test closes its input.
                let _ = std::io::stdin().read_line(&mut String::new());
                std::process::exit(0);
            }
            Ok(())
        }
        _ => {
            DROPS.fetch_add(1, Relaxed);
            Ok(())
        }
    }
}
