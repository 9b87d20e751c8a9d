// What the documentation's examples take for granted: a daemon, here in a folder of its own, and
// a client "pong" that answers one message.
{
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: each example is a process, which has one thread so far.
    unsafe {
        std::env::set_var("XDG_RUNTIME_DIR", folder.path());
        std::env::set_var("CORELANE_SOCKET", folder.path().join("corelane/engine.sock"));
    }
    let engine = corelane_engine::Engine::daemon(&Default::default()).unwrap();
    let pong = corelane::Options::new().name("pong").attach::<corelane::Serialized>().unwrap();
    std::thread::spawn(move || {
        let ping = pong.recv(corelane::Filter::any())?;
        pong.send(&ping.peer, ping.tag, &ping.data)
    });
    (engine, folder)
}
