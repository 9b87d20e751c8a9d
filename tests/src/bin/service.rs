//! The example of docs/async.md, which a test checks against it and runs.

use std::time::Duration;

use corelane::{AsyncLane, Buffer, Filter, Op, Options};
use corelane_engine::{Config, Engine};
use tokio::task::JoinSet;

/// Answers each request in a task of its own, under the request's tag.
async fn serve(lane: AsyncLane) -> corelane::Result<()> {
    loop {
        let next = Op::recv(Filter::any(), Vec::new()).timeout(Duration::MAX);
        let (request, lane) = (lane.run(next).await?, lane.clone());
        tokio::spawn(async move {
            let text = request.buffer.and_then(Buffer::into_vec).unwrap();
            let (caller, reply) = (request.peer.unwrap(), text.to_ascii_uppercase());
            lane.send(&caller, request.tag, &reply).await
        });
    }
}

/// The tag tells this call's reply from the others'.
async fn call(lane: AsyncLane, server: String, tag: u64) -> corelane::Result<Vec<u8>> {
    let server = lane.peer(&server)?;
    lane.send(&server, tag, &format!("request {tag}")).await?;
    Ok(lane.recv(Filter::tag(tag).from(&server)).await?.data)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::embedded(&Config::default())?;
    let server = AsyncLane::on_tokio(engine.attach(&Options::new())?)?;
    let client = AsyncLane::on_tokio(engine.attach(&Options::new())?)?;
    let address = server.address();
    let serving = tokio::spawn(serve(server));

    let calls = (0..2000).map(|tag| call(client.clone(), address.clone(), tag));
    let replies = JoinSet::from_iter(calls).join_all().await;
    let replies = replies.into_iter().collect::<Result<Vec<_>, _>>()?;
    let first = str::from_utf8(replies.iter().min().unwrap())?;
    println!("{} replies, such as {first:?}", replies.len());

    serving.abort();
    let _cancelled = serving.await;
    Ok(())
}
