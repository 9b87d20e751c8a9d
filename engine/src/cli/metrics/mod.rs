//! The Prometheus endpoint: an HTTP server with one page.

#![forbid(unsafe_code)]

mod page;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use corelane::abi::fork::CloseOnFork;
use corelane_config::Listen;

use super::{Failure, Outcome};

/// Requests served at once, so that a stalled one keeps no other waiting.
const SERVERS: usize = 4;
const LONGEST_REQUEST: usize = 16 << 10;
/// For reading a request, and again for writing its answer.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Endpoint {
    listener: Arc<CloseOnFork<TcpListener>>,
    pub address: String,
}

impl Endpoint {
    pub fn bind(listen: &Listen) -> Outcome<Self> {
        let (listener, address) = crate::net::listen_openly(listen).map_err(|error| {
            Failure::of_kind(format!("metrics.listen: {error}"), error.is_bad_config())
        })?;
        Ok(Self {
            listener: Arc::new(listener),
            address,
        })
    }

    /// Serves the statistics of the engine at `socket` until the process ends.
    pub fn serve(&self, socket: &Path) -> Outcome {
        let start = |_| {
            let (listener, socket) = (Arc::clone(&self.listener), socket.to_owned());
            listener.set_nonblocking(false)?;
            let thread = thread::Builder::new().name("corelane-metrics".into());
            thread.spawn(move || accept(&listener, socket)).map(drop)
        };
        let started = (0..SERVERS).try_for_each(start);
        started.map_err(|cause| Failure::new(format!("cannot serve metrics: {cause}")))
    }
}

fn accept(listener: &TcpListener, socket: PathBuf) {
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                let mut stream = CloseOnFork::from(stream);
                if let Err(error) = answer(&mut stream, &socket) {
                    tracing::debug!("a request for metrics failed: {error}");
                }
            }
            // With no descriptor free, the listener stays readable.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn answer(stream: &mut TcpStream, socket: &Path) -> io::Result<()> {
    let request = read_head(stream)?;
    let mut words = request.split_whitespace();
    let (method, path) = (
        words.next(),
        words.next().and_then(|target| target.split('?').next()),
    );
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match crate::stat(Some(socket)) {
            Ok(stat) => ("200 OK", page::render(&stat)),
            Err(error) => ("503 Service Unavailable", format!("{error}\n")),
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
