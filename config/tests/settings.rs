//! Settings as a user gives them: files, mistakes in files, and the environment.

use std::path::Path;
use std::time::Duration;

use corelane_config::{Config, Core, Gpu, Host, Idle, Transport, default_file};
use serde_json::{Value, json};

/// Sets every key to something other than its default.
const FULL: &str = r#"
[engine]
join_users = true
socket = "/run/a \"b\".sock"
group = 27
idle = "spin"
spin = "1.5ms"
drain = 0
restart_timeout = "1min"
slice = "1 MiB"

[[core]]
gpu = "GPU-5f1c9a02"
[[core]]
cpu = 5
[[core]]

[network]
listen = "[::]:7471-7480"
advertise = "node7"
key_file = "/etc/corelane/key"
encrypt = false
handshake_timeout = "2min"
link_timeout = "40ms"
peer_timeout = "300ms"

[select]
transports = ["rc_mlx5", "shm"]
drivers = "any"
nics = "^mlx5_1:2"
require_rdma = true

[rdma]
gid_index = 3
traffic_class = 0x6a
service_level = 15
mtu = "1KiB"
pkey = 0x8012
relaxed_ordering = false

[gda]
retain_inactive_ctx = true

[limits]
clients = 9
lanes = 8
regions = 7
memory = "1g"
in_flight = 6
weights = "a=3"

[metrics]
listen = "lo:7472"
"#;

const NO_VARIABLES: [(&str, &str); 0] = [];

fn parse(text: &str) -> Config {
    text.parse().unwrap()
}

fn as_json(config: &Config) -> Value {
    serde_json::from_str(&config.to_json()).unwrap()
}

/// Loads a file with these bytes, giving the settings and warnings or the error as text.
fn load(bytes: &[u8], variables: &[(&str, &str)]) -> Result<(Config, Vec<String>), String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("engine.toml");
    std::fs::write(&path, bytes).unwrap();
    match Config::load_with(Some(&path), variables.iter().copied()) {
        Ok((config, warnings)) => Ok((config, warnings.iter().map(|w| w.to_string()).collect())),
        Err(error) => Err(error.to_string()),
    }
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is missing from: {text}");
}

#[test]
fn no_file_and_an_empty_file_give_the_defaults() {
    let (config, warnings) = Config::load_with(None, NO_VARIABLES).unwrap();
    assert_eq!((&config, warnings), (&parse(""), vec![]));
    assert_eq!(config.engine.idle, Idle::Adaptive);
    assert_eq!(config.network.listen, None);
    assert!(!config.gda.retain_inactive_ctx);
}

#[test]
fn every_key_is_read_and_shown() {
    let config = parse(FULL);
    assert_eq!(config.engine.spin, Duration::from_micros(1500));
    assert_eq!(config.engine.slice, 1 << 20);
    assert_eq!(config.network.advertise, Some(Host::Name("node7".into())));
    let expected = json!({
        "engine": {"socket": "/run/a \"b\".sock", "group": "27", "idle": "spin", "spin": "1500us",
                   "drain": "0s", "restart_timeout": "1min", "slice": "1MiB", "join_users": true},
        "core": [{"gpu": "GPU-5f1c9a02"}, {"cpu": 5}, {}],
        "network": {"listen": "[::]:7471-7480", "advertise": "node7",
                    "key_file": "/etc/corelane/key", "encrypt": false, "handshake_timeout": "2min",
                    "link_timeout": "40ms", "peer_timeout": "300ms"},
        "select": {"transports": "rc_mlx5,shm", "drivers": "any", "nics": "^mlx5_1:2",
                   "require_rdma": true},
        "rdma": {"gid_index": 3, "traffic_class": 106, "service_level": 15, "mtu": 1024,
                 "pkey": 18, "relaxed_ordering": false},
        "gda": {"retain_inactive_ctx": true},
        "limits": {"clients": 9, "lanes": 8, "regions": 7, "memory": "1GiB", "in_flight": 6,
                   "weights": "a=3"},
        "metrics": {"listen": "lo:7472"},
    });
    assert_eq!(as_json(&config), expected);
}

#[test]
fn the_effective_settings_read_back_the_same() {
    for config in [Config::default(), parse(FULL)] {
        assert_eq!(parse(&config.to_toml()), config);
    }
}

#[test]
fn the_default_file_changes_nothing() {
    assert_eq!(parse(&default_file()), Config::default());
}

#[test]
fn the_default_file_shows_every_key_with_a_valid_value() {
    let file = default_file();
    let is_setting = |line: &&str| {
        line.starts_with("[[")
            || line
                .split_once(" = ")
                .is_some_and(|(key, _)| !key.contains(' '))
    };
    let lines = file
        .lines()
        .map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let all = as_json(&parse(&lines.collect::<Vec<_>>().join("\n")));
    for key in Config::keys().filter(|key| !key.starts_with("core.")) {
        let (table, name) = key.split_once('.').unwrap();
        assert!(!all[table][name].is_null(), "{key} has no example");
    }
    assert_eq!(all["core"].as_array().unwrap().len(), 2);
}

#[test]
fn the_manual_gives_every_key_with_its_default() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/configuration.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let defaults = as_json(&Config::default());
    for key in Config::keys() {
        let (table, name) = key.split_once('.').unwrap();
        let row = match &defaults[table][name] {
            Value::Null => format!("| `{key}` | unset |"),
            default => format!("| `{key}` | `{default}` |"),
        };
        assert!(
            manual.contains(&row),
            "docs/configuration.md has no row that starts {row}"
        );
    }
    for example in manual.split("```toml").skip(1) {
        parse(example.split("```").next().unwrap());
    }
}

#[test]
fn mistakes_give_file_line_cause_and_remedy() {
    let table = [
        (
            "[engine]\nidel = 'spin'",
            2,
            "unknown key \"idel\" in [engine]; did you mean \"idle\"?",
        ),
        (
            "\n\n[netwrok]",
            3,
            "unknown table \"netwrok\"; did you mean \"network\"?",
        ),
        ("[[cores]]\ncpu = 1", 1, "did you mean \"core\"?"),
        ("[[core]]\n[[core]]\ngpus = 1", 3, "did you mean \"gpu\"?"),
        (
            "[engine]\nzzz = 1\naaa = 1",
            2,
            "choose from socket, group, join_users",
        ),
        ("[engine]\nlisten = 'lo'", 2, "it belongs under [network]"),
        ("[network]\nkey-file = 'k'", 2, "did you mean \"key_file\"?"),
        ("idle = 'spin'", 1, "put idle under [engine]"),
        ("[[engine]]", 1, "open it with [engine]"),
        ("core = [1, 2]", 1, "open it with [[core]]"),
        ("[[core]]\ngpu = 0\ncpu = 1", 3, "not both"),
        ("[[core]]\ncpu = -1", 2, "not a CPU number"),
        ("[[core]]\ncpu = '0-99999999999'", 2, "not a CPU number"),
        ("[[core]]\ngpu = 'A100'", 2, "nvidia-smi -L"),
        ("engine.idle = 'adaptve'", 1, "did you mean \"adaptive\"?"),
        ("engine.idle = ['spin']", 1, "not this array"),
        ("limits.weights = { a = 3 }", 1, "or an array of strings"),
        ("engine.spin = 200", 1, "engine.spin: 200 needs a unit"),
        ("engine.slice = '1k'", 1, "choose from 4KiB to 16MiB"),
        ("engine.slice = '17MiB'", 1, "choose from 4KiB to 16MiB"),
        ("[engine]\nslice = 64KiB", 2, "write slice = \"64KiB\""),
        ("[engine]\nidle = spin # why", 2, "write idle = \"spin\""),
        ("[engine]\nidle = \u{201c}spin\u{201d}", 2, "curly quotes"),
        (
            "[engine]\nidle = 'spin'\nidle = 'sleep'",
            3,
            "duplicate key",
        ),
        ("network.advertise = 'node7:0'", 1, "not a port"),
        ("network.key_file = '~/key'", 1, "write the full path"),
        ("network.peer_timeout = '0s'", 1, "zero"),
        ("network.listen = 7471", 1, "names no host"),
        (
            "select.transports = 'shm,rc_mxl5'",
            1,
            "did you mean \"rc_mlx5\"?",
        ),
        (
            "select.transports = ['shm', '^tcp']",
            1,
            "did you mean \"^tcp\"?",
        ),
        ("select.transports = []", 1, "empty"),
        ("select.require_rdma = 'maybe'", 1, "neither true nor false"),
        ("rdma.mtu = 1500", 1, "not an RDMA MTU"),
        ("rdma.service_level = 16", 1, "from 0 to 15"),
        ("rdma.gid_index = 256", 1, "from 0 to 255"),
    ];
    for (text, line, part) in table {
        let error = load(text.as_bytes(), &[]).expect_err(text);
        assert_says(&error, &format!("engine.toml:{line}: "));
        assert_says(&error, part);
    }
}

#[test]
fn a_file_that_is_missing_or_endless_is_refused() {
    let error = |path| Config::load_with(Some(Path::new(path)), NO_VARIABLES).unwrap_err();
    assert_says(
        &error("/no/such.toml").to_string(),
        "cannot read /no/such.toml",
    );
    assert_says(&error("/dev/zero").to_string(), "at most 1MiB");
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let crlf = FULL.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let code_page = [b"# caf\xe9", crlf.as_bytes()].concat();
    for bytes in [crlf.as_bytes(), marked.as_bytes(), &utf16, &code_page] {
        assert_eq!(load(bytes, &[]).unwrap().0, parse(FULL));
    }
    assert_says(
        &load(b"\r\nengine.group = 'caf\xe9'", &[]).unwrap_err(),
        ":2: engine.group",
    );
}

#[test]
fn a_relative_path_starts_from_the_folder_of_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("engine.toml");
    std::fs::write(&path, "network.key_file = 'network.key'").unwrap();
    let (config, _) = Config::load_with(Some(&path), NO_VARIABLES).unwrap();
    assert_eq!(
        config.network.key_file,
        Some(folder.path().join("network.key"))
    );
}

#[test]
fn listening_beyond_loopback_needs_a_key_from_any_source() {
    for listen in ["127.0.0.1:1", "[::1]:0", "localhost"] {
        parse(&format!("network.listen = '{listen}'"));
    }
    for listen in ["0.0.0.0:1", "[::]:1", "192.0.2.1"] {
        let text = format!("network.listen = '{listen}'");
        assert_says(
            &load(text.as_bytes(), &[]).unwrap_err(),
            "needs network.key_file",
        );
        load(text.as_bytes(), &[("CORELANE_NETWORK_KEY_FILE", "/key")]).unwrap();
    }
}

#[test]
fn rdma_cannot_be_both_demanded_and_forbidden() {
    let text = b"[select]\nrequire_rdma = true\ntransports = 'shm,tcp'";
    assert_says(
        &load(text, &[]).unwrap_err(),
        "allows neither rc_mlx5 nor rc_verbs",
    );
}

#[test]
fn values_assigned_in_code_are_checked_too() {
    let mut config = Config::default();
    config.engine.slice = 0;
    assert_says(
        &config.check().unwrap_err().to_string(),
        "engine.slice: 0B is out of range",
    );
}

#[test]
fn keys_can_be_set_by_name() {
    let mut config = Config::default();
    config.set("select.transports", "^tcp").unwrap();
    config.set("core.gpu", "all").unwrap();
    assert!(!config.select.transports.allows(Transport::Tcp));
    assert_eq!(config.cores, [Core::Gpu(Gpu::All)]);
    let error = config.set("engine.idel", "spin").unwrap_err().to_string();
    assert_says(&error, "did you mean \"engine.idle\"?");
}

#[test]
fn a_variable_overrides_each_key() {
    let mut expected = parse(FULL);
    expected.cores.clear();
    let values = as_json(&expected);
    let variables = Config::keys().filter_map(|key| {
        let (table, name) = key.split_once('.').unwrap();
        let value = values[table].get(name)?;
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        Some((format!("CORELANE_{table}_{name}").to_uppercase(), text))
    });
    assert_eq!(
        Config::load_with(None, variables).unwrap(),
        (expected, vec![])
    );
}

#[test]
fn variables_win_over_the_file_unless_they_are_empty() {
    let variables = [
        ("CORELANE_ENGINE_IDLE", "sleep"),
        ("CORELANE_ENGINE_SLICE", ""),
        ("CORELANE_SOCKET", "/both.sock"),
        ("CORELANE_ENGINE_SOCKET", "/engine.sock"),
        ("CORELANE_CORE_GPU", "1"),
        ("CORELANE_CORE_CPU", "2,4-5"),
    ];
    let (config, warnings) = load(FULL.as_bytes(), &variables).unwrap();
    assert_eq!(
        (config.engine.idle, config.engine.slice),
        (Idle::Sleep, 1 << 20)
    );
    assert_eq!(config.engine.socket, Some("/both.sock".into()));
    let cores = [
        Core::Gpu(Gpu::Ordinal(1)),
        Core::Cpu(2),
        Core::Cpu(4),
        Core::Cpu(5),
    ];
    assert_eq!((config.cores, warnings), (cores.into(), vec![]));
}

#[test]
fn a_bad_value_in_a_variable_is_an_error_that_names_it() {
    let error = load(b"", &[("CORELANE_SELECT_TRANSPORTS", "tpc")]).unwrap_err();
    assert_eq!(
        error,
        "CORELANE_SELECT_TRANSPORTS: unknown transport \"tpc\"; did you mean \"tcp\"?"
    );
}

#[test]
fn a_misspelt_variable_is_a_warning_with_the_right_name() {
    for (wrong, right) in [
        ("CORELANE_ENGINE_IDEL", "CORELANE_ENGINE_IDLE"),
        ("CORELANE_TRANSPORTS", "CORELANE_SELECT_TRANSPORTS"),
        ("CORELANE_SELECT_TRANSPORT", "CORELANE_SELECT_TRANSPORTS"),
        ("CORELANE_SOKET", "CORELANE_SOCKET"),
        ("CORELANE_engine_idle", "CORELANE_ENGINE_IDLE"),
    ] {
        let (config, warnings) = load(b"", &[(wrong, "spin")]).unwrap();
        assert_eq!(config, Config::default());
        assert_eq!(warnings.len(), 1, "{wrong}");
        assert_says(&warnings[0], &format!("did you mean {right}?"));
    }
}

#[test]
fn variables_of_kubernetes_and_of_clients_are_passed_over() {
    let suffixes = [
        "PORT",
        "PORT_7471_TCP",
        "PORT_7471_TCP_ADDR",
        "PORT_7471_UDP_PROTO",
        "SERVICE_HOST",
        "SERVICE_PORT",
        "SERVICE_PORT_HTTP_METRICS",
    ];
    let services = [
        "CORELANE",
        "CORELANE_METRICS",
        "CORELANE_ENGINE",
        "CORELANE_RDMA",
    ];
    let names = services
        .iter()
        .flat_map(|service| suffixes.map(|end| format!("{service}_{end}")));
    let names = names.chain(["CORELANE_NAMESPACE", "CORELANE_LOG", "PATH"].map(String::from));
    let loaded = Config::load_with(None, names.map(|name| (name, "tcp://192.0.2.1:7471")));
    assert_eq!(loaded.unwrap(), (Config::default(), vec![]));
}

#[test]
fn the_advertised_host_may_have_a_port() {
    for (text, host, port) in [
        ("10.0.0.2:31000", "10.0.0.2", Some(31000)),
        (" [fd00::2]:31000 ", "[fd00::2]", Some(31000)),
        ("node7:1", "node7", Some(1)),
        ("fd00::2:7471", "[fd00::2:7471]", None),
    ] {
        let config: Config = format!("network.advertise = '{text}'").parse().unwrap();
        assert_eq!(config.network.advertise, host.parse().ok());
        assert_eq!(config.network.advertise_port, port);
        assert_eq!(config.to_toml().parse::<Config>().unwrap(), config);
    }
}
