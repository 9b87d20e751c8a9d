//! The `corelane` program.

fn main() -> std::process::ExitCode {
    corelane_engine::cli::main(std::env::args_os()).into()
}
