//! With an engine running: `cargo run -p corelane --example ping_pong -- pong`, and again with `ping`.

use corelane::Filter;

fn main() -> corelane::Result<()> {
    let name = std::env::args().nth(1).unwrap_or_default();
    let client = corelane::attach(&name)?;
    for round in 0..1000 {
        if name == "ping" {
            client.send(&client.peer("pong")?, round, b"hello")?;
            assert_eq!(client.recv(Filter::tag(round))?.data, b"hello");
        } else {
            let message = client.recv(Filter::any())?;
            client.send(&message.peer, message.tag, &message.data)?;
        }
    }
    Ok(())
}
