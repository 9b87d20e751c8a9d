//! The service on an async lane. Requests and replies lie in regions, so a large one is copied once.

use std::time::Duration;

use anyhow::{Context, Result};
use corelane::{AsyncLane, Filter, MAX_IN_PLACE, Op, Peer, Region};
use tokio::task::JoinSet;

use super::{Line, Load, request};

/// A part of a region.
struct Part {
    region: Region,
    start: usize,
    len: usize,
}

impl Part {
    fn all(lane: &AsyncLane, load: Load) -> Result<impl Iterator<Item = Self> + use<>> {
        let (region, len) = (lane.client().alloc(load.lines() * load.size)?, load.size);
        Ok((0..load.lines()).map(move |index| Self {
            region: region.clone(),
            start: index * len,
            len,
        }))
    }

    fn ends(&self) -> [usize; 2] {
        [self.start, self.start + self.len - 8]
    }

    fn view(&self) -> corelane::View<'_> {
        let bytes = self.region.bytes().view().get(self.start, self.len);
        bytes.expect("a part lies in its region")
    }

    async fn send(&self, lane: &AsyncLane, peer: &Peer, tag: u64) -> corelane::Result<()> {
        if self.len <= MAX_IN_PLACE {
            return lane.send(peer, tag, self.view()).await;
        }
        let buffer = self.region.slice(self.start, self.len);
        lane.run(Op::send_buffer(peer, tag, buffer)).await.map(drop)
    }

    fn receive<'a>(&self, filter: Filter<'a>) -> Op<'a> {
        Op::recv(filter, self.region.slice(self.start, self.len))
    }
}

pub(super) async fn serve(lane: AsyncLane, load: Load) -> Result<()> {
    async fn echo(lane: AsyncLane, part: Part) -> Result<()> {
        loop {
            let next = part.receive(Filter::any()).timeout(Duration::MAX);
            let request = lane.run(next).await?;
            let caller = request.peer.context("a request has a sender")?;
            part.send(&lane, &caller, request.tag).await?;
        }
    }
    let mut tasks = JoinSet::from_iter(Part::all(&lane, load)?.map(|it| echo(lane.clone(), it)));
    println!("{}", lane.address());
    tasks.join_next().await.context("there is a task")??
}

pub(super) struct Caller {
    lane: AsyncLane,
    server: Peer,
    request: Part,
    reply: Part,
}

pub(super) fn lines(lane: &AsyncLane, server: &str, load: Load) -> Result<Vec<Caller>> {
    let (server, bytes) = (lane.peer(server)?, request(load.size));
    let caller = |(request, reply): (Part, Part)| {
        request.region.write(request.start, &bytes)?;
        let (lane, server) = (lane.clone(), server.clone());
        Ok(Caller {
            lane,
            server,
            request,
            reply,
        })
    };
    Part::all(lane, load)?
        .zip(Part::all(lane, load)?)
        .map(caller)
        .collect()
}

impl Line for Caller {
    async fn call(&mut self, number: u64) -> Result<bool> {
        let Self {
            lane,
            server,
            request,
            reply,
        } = &*self;
        let stamp = number.to_le_bytes();
        for end in request.ends() {
            request.region.bytes().write(end, &stamp);
        }
        request.send(lane, server, number).await?;
        lane.run(reply.receive(Filter::tag(number))).await?;
        let is_stamped = |end| {
            let mut found = [0; 8];
            reply.region.bytes().view().read(end, &mut found);
            found == stamp
        };
        Ok(reply.ends().into_iter().all(is_stamped))
    }

    fn is_echoed(&self) -> bool {
        self.reply.view().to_vec() == self.request.view().to_vec()
    }
}
