//! The man pages: what `--help` says of each subcommand, and then the sections of [`text`].

mod text;

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use self::text::{ENVIRONMENT, EXAMPLES, EXIT_STATUS, Entry, FILES};

/// Writes a page for the command, and one for each subcommand that is not hidden.
pub fn write_pages(command: Command, directory: &Path) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    pages(&command).try_for_each(|page| {
        let (man, mut source) = (Man::new(page.clone()), Vec::new());
        man.render(&mut source)?;
        write_sections(page.get_name(), &command, &mut source)?;
        fs::write(directory.join(man.get_filename()), source)
    })
}

fn pages(command: &Command) -> impl Iterator<Item = &Command> {
    [command].into_iter().chain(command.get_subcommands().filter(|page| !page.is_hide_set()))
}

fn write_sections(page: &str, command: &Command, out: &mut dyn Write) -> io::Result<()> {
    let mut roff = Roff::new();
    // A hyphen at the end of a line would look like part of a path or a name.
    roff.control("nh", []).control("ad", ["l"]);
    for (title, entries) in
        [("ENVIRONMENT", ENVIRONMENT), ("EXIT STATUS", EXIT_STATUS), ("FILES", FILES)]
    {
        for entry in start_section(&mut roff, title, entries, page) {
            roff.control("TP", []).text([bold(entry.term)]).text([roman(entry.text)]);
        }
    }
    for example in start_section(&mut roff, "EXAMPLES", EXAMPLES, page) {
        roff.control("PP", []).text([roman(example.text)]).control("IP", []).control("EX", []);
        for line in example.term.lines() {
            roff.text([roman("$ "), bold(line)]);
        }
        roff.control("EE", []);
    }
    if page != command.get_name() {
        roff.control("SH", ["SEE ALSO"]).text([bold(command.get_name()), roman("(1)")]);
    }
    roff.to_writer(out)
}

/// Gives the entries for `page`, and writes the title if there are any.
fn start_section<'a>(
    roff: &mut Roff,
    title: &str,
    entries: &'a [Entry],
    page: &str,
) -> Vec<&'a Entry> {
    let entries = Vec::from_iter(entries.iter().filter(|entry| entry.pages.contains(&page)));
    if !entries.is_empty() {
        roff.control("SH", [title]);
    }
    entries
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::{Arguments, settings};

    #[test]
    fn every_page_has_its_statuses_and_an_example_and_no_entry_names_another() {
        let command = Arguments::command();
        let names = Vec::from_iter(pages(&command).map(Command::get_name));
        for (name, entries) in names.iter().flat_map(|it| [(it, EXIT_STATUS), (it, EXAMPLES)]) {
            assert!(entries.iter().any(|entry| entry.pages.contains(name)), "{name}");
        }
        for entry in [ENVIRONMENT, EXIT_STATUS, FILES, EXAMPLES].into_iter().flatten() {
            assert!(entry.pages.iter().all(|page| names.contains(page)), "{}", entry.term);
        }
    }

    #[test]
    fn every_setting_is_described() {
        for setting in settings::SETTINGS {
            let is_about_it = |entry: &Entry| entry.term.split('=').next() == Some(setting);
            assert!(ENVIRONMENT.iter().any(is_about_it), "{setting}");
        }
    }

    /// Those that need no root, guest or second host are also run, by `tests/programs/manual.rs`.
    #[test]
    fn every_example_is_accepted() {
        for line in EXAMPLES.iter().flat_map(|example| example.term.lines()) {
            let Some(start) = line.find("qedr-rs ") else { continue };
            let words = line[start..].split([')', '&', '>']).next().unwrap().split_whitespace();
            assert!(Arguments::try_parse_from(words).is_ok(), "{line}");
        }
    }
}
