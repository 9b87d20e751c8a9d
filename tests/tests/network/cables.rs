//! The namespaces' cables really carry, lose and stop packets, so tests that use them prove something.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use corelane_tests::namespaces;

#[test]
fn a_cable_loses_packets_goes_down_and_comes_back_while_another_rail_works() {
    namespaces::inside(|network| {
        let (a, b) = (network.host(2), network.host(2));
        let listener = b.enter(|| TcpListener::bind("0.0.0.0:7471")).unwrap();
        let dial = |rail, seconds| {
            let (address, patience) = ((b.address(rail), 7471), Duration::from_secs_f64(seconds));
            let near = a.enter(|| TcpStream::connect_timeout(&address.into(), patience));
            near.ok().map(|near| (near, listener.accept().unwrap().0))
        };
        let (mut near, mut far) = dial(0, 60.0).unwrap();
        assert_eq!(far.peer_addr().unwrap().ip(), a.address(0));

        b.link(0).set_loss(0.05);
        let (sent, mut got) = (vec![7; 1 << 20], vec![0; 1 << 20]);
        let rounds = (0..200).take_while(|_| b.link(0).lost() < 5);
        rounds.for_each(|_| {
            thread::scope(|scope| {
                scope.spawn(|| near.write_all(&sent).unwrap());
                far.read_exact(&mut got).unwrap();
            })
        });
        assert!(got == sent && b.link(0).lost() >= 5);

        b.link(0).set_loss(1.0);
        assert!(dial(0, 0.2).is_none() && dial(1, 60.0).is_some());
        b.link(0).set_loss(0.0);
        b.link(1).set_up(false);
        assert!(dial(1, 0.2).is_none() && dial(0, 60.0).is_some());
        b.link(1).set_up(true);
        assert!(dial(1, 60.0).is_some());
    });
}
