//! Engines whose runtime folder is emptied under them, or has too long a path.

use std::fs;
use std::time::{Duration, SystemTime};

use corelane::abi::folder::heartbeat_file;
use corelane::{Client, Filter, Single};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::process::{Signal, run};
use corelane_tests::waiting::eventually;

/// Empties the folder while the engine cannot refill it.
fn clean(daemon: &Daemon) {
    daemon.process.pause();
    fs::remove_dir_all(daemon.folder().join("corelane")).unwrap();
}

/// Another engine of the same user, with an attach socket of its own.
fn sibling(site: &Site) -> (Daemon, Client) {
    let socket = site.folder().join("sibling.sock");
    let daemon = site.clone().env("CORELANE_SOCKET", &socket).start();
    let client = daemon.options().socket(socket).attach().unwrap();
    (daemon, client)
}

fn greet(from: &Client, to: &Client) {
    from.send(&from.peer(to.name()).unwrap(), 0, b"hello")
        .unwrap();
    assert_eq!(to.recv(Filter::any()).unwrap().data, b"hello");
}

#[test]
fn a_server_is_still_found_after_the_folder_or_only_its_name_is_removed() {
    let daemon = Site::new().start();
    let server: Client = daemon.options().name("server").attach().unwrap();
    clean(&daemon);
    daemon.process.signal(Signal::CONT);
    let newcomer = eventually("the socket", || daemon.options().attach().ok());
    greet(&newcomer, &server);
    greet(&sibling(&daemon).1, &server);

    for entry in fs::read_dir(daemon.folder().join("corelane")).unwrap() {
        let path = entry.unwrap().path();
        if path.is_symlink() {
            let _ = fs::remove_file(path);
        }
    }
    greet(&sibling(&daemon).1, &server);
}

#[test]
fn an_engine_leaves_alone_the_socket_of_one_that_took_its_place() {
    let first = Site::new().start();
    clean(&first);
    let second = first.start();
    first.process.signal(Signal::CONT);
    first.process.await_log("no new client can attach");
    first.stop().success();
    assert_eq!(second.stat()["pid"], second.process.id());
}

#[test]
fn a_daemon_records_that_it_is_alive_and_leaves_the_record_behind() {
    let site = Site::new();
    let daemon = site.start();
    let (file, began) = (heartbeat_file(&daemon.socket()), SystemTime::now());
    let touched = || file.metadata().unwrap().modified().unwrap();
    eventually("a later heartbeat", || {
        (touched() > began + Duration::from_millis(100)).then_some(())
    });
    daemon.stop().success();
    assert!(file.exists());
}

#[test]
fn a_path_too_long_for_a_socket_is_named_by_engine_and_client() {
    let site = Site::new();
    let long = site.folder().join("x".repeat(110));
    let complaint = |file: &str| format!("{}{file} is too long for a socket", long.display());
    let error = site.options().socket(&long).attach::<Single>().unwrap_err();
    assert!(error.to_string().contains(&complaint("")), "{error}");
    let named = site.clone().env("CORELANE_SOCKET", &long);
    run(&mut named.configured(&["run"])).failure(2, &complaint(""));

    let deep = site.clone().env("XDG_RUNTIME_DIR", &long);
    run(deep.command(&["stat"]).env_remove("CORELANE_SOCKET"))
        .failure(1, &complaint("/corelane/engine.sock"));
    // The engine serves its own clients, and says why it finds no others.
    let daemon = deep.start();
    run(&mut daemon.command(&["send", "elsewhere", "--timeout", "1s"]))
        .failure(1, ".sock is too long for a socket");
}

#[test]
fn a_client_reaches_itself_where_shm_is_left_out() {
    let config = "network.listen = '127.0.0.1:0'\nselect.transports = 'tcp'";
    let daemon = Site::new().config(config).start();
    let client: Client = daemon.options().attach().unwrap();
    let port = daemon.address().rsplit_once(':').unwrap().1;
    let typed = format!("{}@localhost:{port}", client.name());
    for address in [&typed, &client.address(), client.name()] {
        let itself = client.peer(address).unwrap();
        client.send(&itself, 0, address.as_bytes()).unwrap();
        assert_eq!(client.recv(Filter::any()).unwrap().data, address.as_bytes());
    }
}
