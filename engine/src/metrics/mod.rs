//! The Prometheus endpoint: an HTTP server with one page.

#![forbid(unsafe_code)]

mod page;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use corelane::abi::fork::CloseOnFork;
use corelane_config::Listen;
use rustix::net::Shutdown;

use crate::Error;
use crate::control::Postbox;

/// Requests served at once, so that a stalled one keeps no other waiting.
const SERVERS: usize = 4;
const LONGEST_REQUEST: usize = 16 << 10;
/// For reading a request, and again for writing its answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Dropping it frees the port. Its threads end after the requests that they are answering.
pub(crate) struct Endpoint {
    listener: Arc<Listener>,
    pub address: String,
}

struct Listener {
    socket: CloseOnFork<TcpListener>,
    is_closed: AtomicBool,
}

impl Endpoint {
    /// Serves the statistics of the engine that has this postbox.
    pub fn start(listen: &Listen, engine: &Arc<Postbox>) -> Result<Self, Error> {
        let (socket, address) = crate::net::listen_openly(listen).map_err(|error| {
            let text = format!("metrics.listen: {error}");
            match error.is_bad_config() {
                true => Error::bad_config(text),
                false => Error::failure(text),
            }
        })?;
        let listener = Arc::new(Listener {
            socket,
            is_closed: false.into(),
        });
        let endpoint = Self { listener, address };
        let start = |_| {
            let (listener, engine) = (Arc::clone(&endpoint.listener), Arc::clone(engine));
            listener.socket.set_nonblocking(false)?;
            let thread = thread::Builder::new().name("corelane-metrics".into());
            thread.spawn(move || accept(&listener, &engine)).map(drop)
        };
        (0..SERVERS).try_for_each(start).map_err(Error::starting)?;
        Ok(endpoint)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.listener.is_closed.store(true, Release);
        // This ends each `accept`. It fails only for a socket that does not listen.
        let _ = rustix::net::shutdown(&*self.listener.socket, Shutdown::Both);
    }
}

fn accept(listener: &Listener, engine: &Postbox) {
    while !listener.is_closed.load(Acquire) {
        match listener.socket.accept() {
            Ok((stream, _)) => {
                if let Err(error) = answer(&mut CloseOnFork::from(stream), engine) {
                    tracing::debug!("a request for metrics failed: {error}");
                }
            }
            // With no descriptor free, the listener stays readable.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn answer(stream: &mut TcpStream, engine: &Postbox) -> io::Result<()> {
    let request = read_head(stream)?;
    let mut words = request.split_whitespace();
    let (method, path) = (
        words.next(),
        words.next().and_then(|target| target.split('?').next()),
    );
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match engine.stat() {
            Some(stat) => ("200 OK", page::render(&stat)),
            None => ("503 Service Unavailable", "the engine has stopped\n".into()),
        },
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "the only page is /metrics\n".into()),
        _ => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body },
    );
    let (began, mut rest) = (Instant::now(), response.as_bytes());
    while !rest.is_empty() {
        stream.set_write_timeout(Some(time_left(began)?))?;
        rest = &rest[stream.write(rest)?..];
    }
    Ok(())
}

fn read_head(stream: &mut TcpStream) -> io::Result<String> {
    let (began, mut head, mut len) = (Instant::now(), [0; LONGEST_REQUEST], 0);
    loop {
        stream.set_read_timeout(Some(time_left(began)?))?;
        match stream.read(&mut head[len..])? {
            0 => return Err(io::Error::other("the request is cut short, or too long")),
            count => len += count,
        }
        let text = String::from_utf8_lossy(&head[..len]);
        if text.contains("\n\r\n") || text.contains("\n\n") {
            return Ok(text.into_owned());
        }
    }
}

fn time_left(began: Instant) -> io::Result<Duration> {
    let left = PATIENCE.checked_sub(began.elapsed());
    left.ok_or_else(|| io::ErrorKind::TimedOut.into())
}
