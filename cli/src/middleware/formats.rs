//! The libraries' configuration files, each read as its own library reads it.
//!
//! A line that the library ignores is no choice, so it must not keep one of our settings out.
//! Each function gives variables' names and values, with the one that wins first.

pub type Pairs = Vec<(String, String)>;

pub const OPEN_MPI_PREFIX: &str = "OMPI_MCA_";

/// Nothing is trimmed, so a space or a byte order mark is part of the name.
pub fn libfabric(text: &str) -> Pairs {
    let pairs = text.split('\n').filter_map(|line| line.split_once('='));
    pairs.filter(|(name, _)| name.starts_with("FI_")).map(owned).collect()
}

/// Any variable can be set. The name is not trimmed, the value is one word, and a line that is
/// not an assignment ends the file.
pub fn mpich(text: &str) -> Pairs {
    let lines = text.split('\n').filter(|line| !line.is_empty() && !line.starts_with('#'));
    let pairs = lines.map_while(|line| {
        let (name, value) = line.split_once('=').filter(|(name, _)| !name.is_empty())?;
        Some((name, value.split_whitespace().next()?))
    });
    let mut winners = Pairs::new();
    for (name, value) in pairs {
        match name.split_once(":force") {
            Some((name, _)) => winners.insert(0, owned((name, value))),
            None => winners.push(owned((name, value))),
        }
    }
    winners
}

/// An INI file. A section may be for another CPU, but it is safer to heed it than to overrule it.
pub fn ucx(text: &str) -> Pairs {
    let lines = text.trim_start_matches('\u{feff}').lines().rev();
    let pairs = lines.filter_map(|line| line.split(" ;").next()?.split_once([':', '=']));
    let pairs = pairs.map(|(name, value)| (name.trim(), value.trim()));
    pairs.filter(|(name, _)| name.starts_with("UCX_")).map(owned).collect()
}

/// A line is `NAME = VALUE`, or options as for `mpirun`. Comments are as in C or in the shell.
pub fn open_mpi(text: &str) -> Pairs {
    let (mut pairs, mut rest) = (Pairs::new(), text);
    loop {
        // Open MPI reports a byte order mark, and goes on.
        rest = rest.trim_start_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
        if let Some(comment) = rest.strip_prefix("/*") {
            rest = comment.split_once("*/").map_or("", |(_, after)| after);
            continue;
        }
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        if line.is_empty() {
            return pairs.into_iter().rev().collect();
        } else if line.starts_with('-') {
            let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            pairs.extend(open_mpi_options(&Vec::from_iter(words)));
        } else if let Some((name, value)) = line.split_once('=') {
            // The mark of any other comment stays in the name.
            pairs.push((format!("{OPEN_MPI_PREFIX}{}", name.trim()), value.trim().into()));
        }
        rest = after;
    }
}

/// Each `--mca NAME VALUE` and `-x NAME=VALUE` among `words`.
pub fn open_mpi_options(words: &[&str]) -> Pairs {
    let unquoted = |value: &str| value.trim_matches(['"', '\'']).to_owned();
    let option_at = |at: usize| match words[at..] {
        ["-mca" | "--mca" | "-gmca" | "--gmca", name, value, ..] => {
            Some((format!("{OPEN_MPI_PREFIX}{name}"), unquoted(value)))
        }
        ["-x" | "--x", name, "=", value, ..] => Some((name.into(), unquoted(value))),
        ["-x" | "--x", assignment, ..] => {
            assignment.split_once('=').map(|(name, value)| (name.into(), unquoted(value)))
        }
        _ => None,
    };
    (0..words.len()).filter_map(option_at).collect()
}

fn owned((name, value): (&str, &str)) -> (String, String) {
    (name.into(), value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_reads(format: fn(&str) -> Pairs, name: &str, cases: &[(&str, Option<&str>)]) {
        for (text, expected) in cases {
            let value = format(text).into_iter().find(|pair| pair.0 == name).map(|pair| pair.1);
            assert_eq!(value.as_deref(), *expected, "{text:?}");
        }
    }

    #[test]
    fn libfabric_takes_only_a_bare_name() {
        let cases = [
            ("FI_PROVIDER=verbs\nFI_PROVIDER=tcp\n", Some("verbs")),
            ("FI_PROVIDER = verbs", None),
            (" FI_PROVIDER=verbs", None),
            ("\u{feff}FI_PROVIDER=verbs", None),
            ("FI_PROVIDER: verbs", None),
            ("#FI_PROVIDER=verbs", None),
        ];
        assert_reads(libfabric, "FI_PROVIDER", &cases);
        assert_reads(libfabric, "UCX_TLS", &[("UCX_TLS=tcp", None)]);
    }

    #[test]
    fn mpich_keeps_the_first_value_and_stops_at_a_bad_line() {
        let cases = [
            ("# why\n\nA= ofi # why\r\nA=ucx", Some("ofi")),
            ("A=ofi\nA:force=ucx", Some("ucx")),
            ("A = ofi", None),
            ("B=\nA=ofi", None),
            ("  # why\nA=ofi", None),
        ];
        assert_reads(mpich, "A", &cases);
    }

    #[test]
    fn open_mpi_takes_options_and_block_comments() {
        let cases = [
            ("memory = a\n\tmemory=b \r\n", Some("b")),
            ("--mca memory patcher\n", Some("patcher")),
            ("-mca pml cm -mca memory 'patcher' \n", Some("patcher")),
            ("/* why */ memory = patcher", Some("patcher")),
            ("/*\nmemory = patcher\n*/", None),
            ("# --mca memory patcher\n// memory = patcher", None),
            ("--mca pml cm # --mca memory patcher\n", None),
            ("memory: patcher", None),
        ];
        assert_reads(open_mpi, "OMPI_MCA_memory", &cases);
        assert_reads(open_mpi, "UCX_TLS", &[("-x UCX_TLS=tcp", Some("tcp")), ("-x UCX_TLS", None)]);
    }
}
