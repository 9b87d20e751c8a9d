//! The manual page and the shells' completions, both made from the command line's definition.

#![forbid(unsafe_code)]

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::{Command, ENVIRONMENT, EXIT_STATUS};

pub(super) fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "corelane", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub(super) fn page() -> String {
    let mut program = Command::command()
        .disable_help_subcommand(true)
        .disable_help_flag(true);
    program.build();
    let (man, mut head) = (Man::new(program.clone()), Vec::new());
    man.render_title(&mut head)
        .and_then(|()| man.render_name_section(&mut head))
        .and_then(|()| man.render_synopsis_section(&mut head))
        .expect("a vector takes any write");

    let mut roff = Roff::new();
    roff.control("SH", ["COMMANDS"]);
    describe(&program, &mut roff);
    roff.control("SH", ["ENVIRONMENT"]);
    for (name, meaning) in ENVIRONMENT {
        entry(&mut roff, name, meaning);
    }
    roff.control("SH", ["EXIT STATUS"])
        .text([roman(EXIT_STATUS)]);
    roff.control("SH", ["SEE ALSO"]).text([roman(
        "\"corelane config default\" explains every setting. The guides are in share/doc/corelane.",
    )]);
    String::from_utf8_lossy(&head).into_owned() + &roff.to_roff()
}

fn describe(command: &clap::Command, roff: &mut Roff) {
    if command.has_subcommands() {
        return command
            .get_subcommands()
            .for_each(|command| describe(command, roff));
    }
    let usage = command.clone().render_usage().to_string();
    let about = command
        .get_about()
        .map(ToString::to_string)
        .unwrap_or_default();
    entry(roff, usage.trim_start_matches("Usage: "), &about);
    roff.control("RS", []);
    for argument in command.get_arguments() {
        let mut help = argument
            .get_help()
            .map(ToString::to_string)
            .unwrap_or_default();
        if let ([default], true) = (
            argument.get_default_values(),
            argument.get_action().takes_values(),
        ) {
            help += &format!(" [default: {}]", default.display());
        }
        entry(roff, &argument.to_string(), &help);
    }
    roff.control("RE", []);
}

fn entry(roff: &mut Roff, term: &str, meaning: &str) {
    roff.control("TP", [])
        .text([bold(term)])
        .text([roman(meaning)]);
}
