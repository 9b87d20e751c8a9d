//! The C library: installed under a prefix, and used through pkg-config.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use corelane_tests::daemon::Site;
use corelane_tests::gpus::{Gpu, StandIns};
use corelane_tests::process::{Ended, run};
use corelane_tests::{artifacts, skip};

use crate::{guide, scratch, source, with_no_settings};

pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| {
        let (prefix, built) = (
            scratch("c-prefix"),
            artifacts::c_library().parent().unwrap(),
        );
        run(Command::new(source("bindings/c/install")).args([&prefix, built])).success();
        prefix
    })
}

/// Shell commands, as a user of the installed library.
fn as_user(site: &Site, script: &str) -> Command {
    let mut bash = with_no_settings(site, "bash");
    bash.args(["-euo", "pipefail", "-c", script])
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"))
        .env("LD_LIBRARY_PATH", prefix().join("lib"))
        .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
        .env("OMPI_MCA_pml", "ob1")
        .env("OMPI_MCA_btl", "self,vader")
        .env("OMPI_MCA_oob_tcp_if_include", "lo");
    bash
}

fn shell(site: &Site, script: &str) -> Ended {
    run(&mut as_user(site, script))
}

/// The program of `calls.c`.
fn calls() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| {
        let (code, program) = (source("tests/tests/bindings/calls.c"), scratch("c-calls"));
        let flags =
            "-std=c11 -Wall -Wextra -Werror -pthread $(pkg-config --cflags --libs corelane)";
        shell(
            &Site::new(),
            &format!("cc {code:?} {flags} -ldl -o {program:?}"),
        )
        .success();
        program
    })
}

/// Runs one case of it, and gives its standard error.
fn case(name: &str) -> String {
    let ended = shell(&Site::new(), &format!("{:?} {name}", calls()));
    assert!(ended.status.success(), "{ended:#?}");
    ended.log
}

macro_rules! cases {
    ($($test:ident: $case:literal,)*) => {$(
        #[test]
        fn $test() {
            case($case);
        }
    )*};
}

cases! {
    messages_match_by_tag_and_name_their_sender: "messages",
    regions_are_written_notified_and_guarded: "regions",
    many_regions_move_as_one_operation: "parts",
    posts_complete_by_wait_cancel_deadline_and_descriptor: "asynchronous",
    bad_arguments_get_a_code_and_a_message: "bad_arguments",
    a_panic_becomes_a_status: "panic",
    the_statistics_show_what_waits_on_an_embedded_engine: "statistics",
    structs_of_older_and_newer_releases_are_understood: "other_releases",
    single_mode_refuses_another_thread: "single",
    single_mode_refuses_a_thread_with_an_ended_threads_id: "single_after_its_thread",
    nothing_writes_a_freed_region: "freed_region",
    serialized_mode_refuses_overlapping_calls: "serialized",
    a_forked_child_is_refused_and_attaches_anew: "forked",
}

#[test]
fn completed_sends_survive_an_exit_without_detaching() {
    assert_eq!(case("exits"), "");
}

#[test]
fn gpu_work_follows_the_default_streams_or_a_named_one() {
    let (site, gpus) = (Site::new(), StandIns::new([Gpu::new(0)]));
    let (libraries, program) = (prefix().join("lib"), calls());
    let script = format!("LD_LIBRARY_PATH+=:{libraries:?} {program:?} streams");
    run(gpus.apply(&mut as_user(&site, &script))).success();
    assert_eq!(gpus.violations(), [""; 0]);
}

#[test]
fn an_unknown_mpi_level_warns_and_allows_any_threads() {
    assert!(case("multi").contains("17 is not an MPI thread level"));
}

/// The guide's block of commands that starts with `program`.
fn commands(program: &str) -> String {
    let mut blocks = guide::snippets("c.md", "sh").into_iter();
    blocks.find(|block| block.starts_with(program)).unwrap()
}

#[test]
fn the_guides_program_runs_shared_and_static() {
    let site = Site::new();
    let code = guide::snippets("c.md", "c");
    let program = code[0].replace("// The later examples go here.", &code[1..].concat());
    fs::write(site.folder().join("hello.c"), program).unwrap();
    let once = "hello, with tag 7\nsecond\nfs\noperation 42: ok\n";
    assert_eq!(shell(&site, &commands("cc ")).success(), once.repeat(2));
    assert!(!shell(&site, "ldd hello").success().contains("libcorelane"));
}

#[test]
fn a_running_daemon_is_preferred_to_an_embedded_engine() {
    let daemon = Site::new().start();
    let _holder: corelane::Client = daemon.options().name("pong").attach().unwrap();
    let program = &guide::snippets("c.md", "c")[0];
    // No embedded engine could start with this.
    let script = commands("cc ").replace("./hello", "CORELANE_ENGINE_IDLE=never ./hello");
    fs::write(daemon.folder().join("hello.c"), program).unwrap();
    shell(&daemon, script.lines().next().unwrap()).failure(1, "refused: ");
}

#[test]
fn the_mpi_example_runs_with_64_ranks() {
    if skip::is_missing("mpicc") {
        skip!("mpicc is not installed");
    }
    let site = Site::new();
    symlink(source("bindings"), site.folder().join("bindings")).unwrap();
    let expected = "64 ranks, thread mode 2, over shm: 0 words wrong\n";
    assert_eq!(shell(&site, &commands("mpicc ")).success(), expected);
}
