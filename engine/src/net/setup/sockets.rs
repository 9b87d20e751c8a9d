//! Sets up the data sockets of a `tcp` connection. The engine that dialled the control connection
//! dials these too, since the other may not listen, and each presents a ticket from the listener,
//! which answers with one byte.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use corelane_drivers::tcp::{self, STREAMS};
use zerocopy::IntoBytes;

use super::exchange::Exchange;
use super::{Links, SetUp};
use crate::net::error::Failure;
use crate::net::framed::frame;
use crate::net::handshake::Ticket;
use crate::net::key::random;
use crate::net::preamble::{Preamble, Purpose};
use crate::net::switchboard::Command;

impl SetUp<'_> {
    pub(super) fn tcp_links(self, paths: usize) -> Result<Links, Failure> {
        let (exchange, count) = (self.exchange, paths * STREAMS);
        let sockets = match self.meeting.dialled {
            Some(listener) => dial(exchange, listener, self.meeting.keyed, count)?,
            None => admit(exchange, count)?,
        };
        let mut sockets = sockets.into_iter();
        let silence = self.workshop.config.network.peer_timeout;
        let path = |_| {
            let sockets = std::array::from_fn(|_| sockets.next().expect("there are enough"));
            Ok((tcp::wires(sockets, silence)?, Vec::new()))
        };
        let paths = (0..paths).map(path).collect::<io::Result<_>>()?;
        Ok(Links {
            paths,
            rails: Vec::new(),
            ports: 0,
        })
    }
}

fn dial(
    exchange: &Exchange,
    listener: SocketAddr,
    keyed: bool,
    count: usize,
) -> Result<Vec<TcpStream>, Failure> {
    let preamble = Preamble::new(Purpose::Join, keyed);
    let join = |_| {
        let ticket: Ticket = exchange.receive()?;
        let mut socket = TcpStream::connect_timeout(&listener, exchange.patience)?;
        socket.write_all(&[preamble.as_bytes(), &frame(&ticket)].concat())?;
        Ok(socket)
    };
    let sockets: Vec<_> = (0..count).map(join).collect::<Result<_, Failure>>()?;
    for mut socket in &sockets {
        socket.set_read_timeout(Some(exchange.patience))?;
        socket
            .read_exact(&mut [0])
            .map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Failure::passing("a data socket got no answer"),
                _ => error.into(),
            })?;
    }
    Ok(sockets)
}

fn admit(exchange: &Exchange, count: usize) -> Result<Vec<TcpStream>, Failure> {
    let tickets: Vec<Ticket> = (0..count).map(|_| random()).collect::<io::Result<_>>()?;
    let admit = Command::Admit(exchange.round, tickets.clone());
    exchange.mailbox.post(admit);
    tickets.iter().for_each(|ticket| exchange.send(ticket));
    let arrivals = (0..count).map(|_| exchange.receive_socket());
    let mut sockets = arrivals.collect::<Result<Vec<_>, _>>()?;
    sockets.sort_by_key(|&(number, _)| number);
    let welcome = |(_, mut socket): (_, TcpStream)| {
        socket.write_all(&[1])?;
        Ok(socket)
    };
    sockets.into_iter().map(welcome).collect()
}
