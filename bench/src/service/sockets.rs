//! The service on tokio's loopback TCP. Both ends know the length of a request, so it has no header.

use std::io;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};

use super::{Carrier, Line, Load, request};

/// Of a pipeline's buffers. Longer requests bypass them.
const BATCH: usize = 64 << 10;

pub(super) async fn serve(load: Load) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    let batch = if load.carrier == Carrier::Pipeline {
        BATCH
    } else {
        1
    };
    loop {
        tokio::spawn(echo(listener.accept().await?.0, load.size, batch));
    }
}

async fn echo(mut stream: TcpStream, size: usize, batch: usize) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let ((reader, writer), mut request) = (stream.split(), vec![0; size]);
    let mut reader = BufReader::with_capacity(batch, reader);
    let mut writer = BufWriter::with_capacity(batch, writer);
    loop {
        reader.read_exact(&mut request).await?;
        writer.write_all(&request).await?;
        if reader.buffer().len() < size {
            writer.flush().await?;
        }
    }
}

async fn connect(server: &str) -> Result<TcpStream> {
    let stream = TcpStream::connect(server.parse::<std::net::SocketAddr>()?).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

#[derive(Default)]
struct Exchange {
    request: Vec<u8>,
    reply: Vec<u8>,
}

/// An exchange on its way through a pipeline, and where it goes afterwards.
type Ticket = (Exchange, oneshot::Sender<Exchange>);

enum Way {
    Connection(TcpStream),
    Pipeline(mpsc::UnboundedSender<Ticket>),
}

pub(super) struct Caller(Way, Exchange);

impl Caller {
    fn new(way: Way, size: usize) -> Self {
        let (request, reply) = (request(size), vec![0; size]);
        Self(way, Exchange { request, reply })
    }
}

pub(super) async fn connections(server: &str, load: Load) -> Result<Vec<Caller>> {
    let mut lines = Vec::new();
    for _ in 0..load.lines() {
        let mut caller = Caller::new(Way::Connection(connect(server).await?), load.size);
        // So that the server has accepted it, and its backlog drops none.
        caller.call(0).await?;
        lines.push(caller);
    }
    Ok(lines)
}

pub(super) async fn pipeline(server: &str, load: Load) -> Result<Vec<Caller>> {
    let (reader, writer) = connect(server).await?.into_split();
    let (queue, mut queued) = mpsc::unbounded_channel::<Ticket>();
    let (note_sent, mut sent) = mpsc::unbounded_channel::<Ticket>();
    tokio::spawn(async move {
        let mut writer = BufWriter::with_capacity(BATCH, writer);
        while let Some(ticket) = queued.recv().await {
            writer.write_all(&ticket.0.request).await?;
            drop(note_sent.send(ticket));
            if queued.is_empty() {
                writer.flush().await?;
            }
        }
        io::Result::Ok(())
    });
    tokio::spawn(async move {
        let mut reader = BufReader::with_capacity(BATCH, reader);
        while let Some((mut exchange, caller)) = sent.recv().await {
            reader.read_exact(&mut exchange.reply).await?;
            drop(caller.send(exchange));
        }
        io::Result::Ok(())
    });
    let caller = |_| Caller::new(Way::Pipeline(queue.clone()), load.size);
    Ok((0..load.lines()).map(caller).collect())
}

impl Line for Caller {
    async fn call(&mut self, number: u64) -> Result<bool> {
        let Self(way, exchange) = self;
        let (stamp, ends) = (number.to_le_bytes(), [0, exchange.request.len() - 8]);
        for end in ends {
            exchange.request[end..][..8].copy_from_slice(&stamp);
        }
        match way {
            Way::Connection(stream) => {
                stream.write_all(&exchange.request).await?;
                stream.read_exact(&mut exchange.reply).await?;
            }
            Way::Pipeline(queue) => {
                let (caller, reply) = oneshot::channel();
                drop(queue.send((std::mem::take(exchange), caller)));
                *exchange = reply.await.context("the connection has failed")?;
            }
        }
        Ok(ends.iter().all(|&end| exchange.reply[end..][..8] == stamp))
    }

    fn is_echoed(&self) -> bool {
        self.1.reply == self.1.request
    }
}
