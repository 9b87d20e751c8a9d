//! The spellings of sizes, durations, GPUs, addresses and lists.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use corelane_config::{
    DriverList, Gpu, InvalidValue, Listen, NicList, TransportList, format_duration, format_size,
    parse_duration, parse_seconds, parse_size,
};

/// Checks that each text is read and then written as its pair says.
#[track_caller]
fn assert_read<T: FromStr<Err = InvalidValue> + Display>(table: &[(&str, &str)]) {
    for (text, written) in table {
        assert_eq!(
            text.parse::<T>().map(|value| value.to_string()).as_deref(),
            Ok(*written)
        );
    }
}

/// Checks that each text is refused with a message that holds its pair.
#[track_caller]
fn assert_refused<T: FromStr<Err = InvalidValue>>(table: &[(&str, &str)]) {
    for (text, part) in table {
        let error = text.parse::<T>().err().expect(text).to_string();
        assert!(error.contains(part), "{part:?} is missing from: {error}");
    }
}

#[test]
fn every_spelling_of_a_size_means_the_same() {
    for text in [
        "64MiB",
        "64 MiB",
        "64m",
        "64Mi",
        " 64MB ",
        "67108864",
        "67_108_864B",
        ".0625G",
    ] {
        assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
    }
    assert_eq!(parse_size("0"), Ok(0));
}

#[test]
fn doubtful_sizes_are_refused() {
    let huge = "9".repeat(60);
    for text in [
        "",
        "MiB",
        "-1",
        "1.5",
        "65.536",
        "1,5M",
        "1.2.3k",
        "1e3",
        "16777216T",
        &huge,
    ] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn durations_are_exact_and_need_a_unit() {
    for (text, microseconds) in [
        ("200us", 200),
        ("200 \u{b5}s", 200),
        ("0.3s", 300_000),
        ("2min", 120_000_000),
        ("0", 0),
    ] {
        assert_eq!(
            parse_duration(text),
            Ok(Duration::from_micros(microseconds)),
            "{text}"
        );
    }
    for text in ["", "5", "0.5", "-1s", "5 days", "1m30s", "9999999999h"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn flags_take_bare_seconds() {
    assert_eq!(parse_seconds("0.25"), Ok(Duration::from_millis(250)));
    assert_eq!(parse_seconds("250ms"), Ok(Duration::from_millis(250)));
}

#[test]
fn sizes_and_durations_are_written_in_the_largest_exact_unit() {
    assert_eq!(
        [0, 1000, 1536 << 10, 1 << 30].map(format_size),
        ["0B", "1000B", "1536KiB", "1GiB"]
    );
    let durations = [0, 1, 90_000, 120_000].map(Duration::from_millis);
    assert_eq!(durations.map(format_duration), ["0s", "1ms", "90s", "2min"]);
}

#[test]
fn gpus_are_named_by_uuid_prefix_ordinal_or_all() {
    let uuid = "MIG-5f1c9a02-0000-1111-2222-333344445555";
    assert_read::<Gpu>(&[
        ("ALL", "all"),
        ("3", "3"),
        ("cuda:3", "3"),
        ("gpu-5F1C", "GPU-5f1c"),
        ("5f1c9a02-00", "GPU-5f1c9a02-00"),
        ("12345678", "GPU-12345678"),
        ("00001234", "GPU-00001234"),
        (uuid, uuid),
    ]);
    let too_long = format!("{uuid}5");
    let wrong = [
        "",
        "GPU-",
        "GPU-xyz",
        "GPU-5f1c-9a02",
        "-1",
        "0000:3b:00.0",
        &too_long,
    ];
    assert_refused::<Gpu>(&wrong.map(|text| (text, "does not name a GPU")));
}

#[test]
fn listen_takes_addresses_names_and_port_ranges() {
    assert_read::<Listen>(&[
        ("127.0.0.1:0", "127.0.0.1:0"),
        ("[::1]:7471", "[::1]:7471"),
        ("[::]", "[::]:7471"),
        ("ib0.8001", "ib0.8001:7471"),
        (
            "node-7.example.com:7000-7010",
            "node-7.example.com:7000-7010",
        ),
    ]);
    assert_refused::<Listen>(&[
        ("7471", "names no host"),
        (":7471", "names no host"),
        ("::1:7471", "brackets"),
        ("fe80::1:50000", "brackets"),
        ("10.0.1:7471", "not an IP address"),
        ("tcp://eth0:7471", "not an IP address"),
        ("eth0:", "not a port"),
        ("eth0:65536", "not a port"),
        ("eth0:9-8", "not a port"),
        ("eth0:0-8", "not a port"),
    ]);
}

#[test]
fn lists_share_one_grammar() {
    assert_read::<TransportList>(&[
        ("any", "any"),
        (" rc_mlx5 , shm, ", "rc_mlx5,shm"),
        ("^tcp,gda", "^tcp,gda"),
    ]);
    assert_refused::<TransportList>(&[
        ("", "empty"),
        ("^", "empty"),
        ("any,tcp", "stands alone"),
        ("^any", "stands alone"),
        ("all", "did you mean \"any\"?"),
        ("shm,^tcp", "did you mean \"^tcp\"?"),
        ("^gda,^tcp", "did you mean \"^gda,tcp\"?"),
        ("TCP", "did you mean \"tcp\"?"),
        ("verbs", "did you mean \"rc_verbs\"?"),
        ("sm", "did you mean \"shm\"?"),
        ("ud", "choose from shm, rc_mlx5, gda, rc_verbs, tcp"),
    ]);
    assert_refused::<DriverList>(&[("mlx* bnxt*", "between commas"), ("mlx[45]", "* and ?")]);
    assert_refused::<NicList>(&[("mlx5_*", "exact names"), ("mlx5_0:0", "\"mlx5_0:1\"")]);
}

#[test]
fn nics_match_whole_names_and_ports() {
    let nics: NicList = "mlx5_1,mlx5_2:2".parse().unwrap();
    assert!(nics.allows("mlx5_1", 1) && nics.allows("mlx5_1", 2) && nics.allows("mlx5_2", 2));
    assert!(!nics.allows("mlx5_11", 1) && !nics.allows("mlx5_", 1) && !nics.allows("mlx5_2", 1));
}
