//! What `qedr-rs run` sets for middleware, and what `qedr-rs env` prints.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use qedr_tests::compile::output_of;
use qedr_tests::release_directory;
use tempfile::TempDir;

type Variables = BTreeMap<String, String>;

/// An outer run plays a machine with a card, and keeps its own settings to itself.
const ON_A_CARD: &str = r#""$0" run --emulate sh -c '
    for name in $OTHERS; do mkdir "$SYSFS_PATH/class/infiniband/$name"; done
    exec env -i PATH="$PATH" HOME="$HOME" LD_PRELOAD="$LD_PRELOAD" SYSFS_PATH="$SYSFS_PATH" \
        QEDR_EMU_DIR="$QEDR_EMU_DIR" XDG_CACHE_HOME="$XDG_CACHE_HOME" $OWN "$@"' -"#;
const ANYWHERE: &str = "env $OWN";

struct Case {
    machine: &'static str,
    flag: &'static str,
    /// The user's own assignments.
    own: &'static str,
    other_nics: &'static str,
    /// Paths and contents, under a directory that has the user's `home`, the current directory
    /// `job`, and an installation whose `prefix/bin` is on PATH.
    files: &'static [(&'static str, &'static str)],
}

const EMULATOR: Case =
    Case { machine: ANYWHERE, flag: "--emulate", own: "", other_nics: "", files: &[] };
const CARD: Case = Case { machine: ON_A_CARD, flag: "", own: "", other_nics: "", files: &[] };

impl Case {
    fn output(&self, command: &str) -> String {
        let scratch = TempDir::new().unwrap();
        let tools = scratch.path().join("prefix/bin");
        for (name, text) in [("home/.keep", ""), ("job/.keep", "")].iter().chain(self.files) {
            let path = scratch.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        output_of(Command::new("install").args(["-D", "/bin/true"]).arg(tools.join("mpirun")));
        let mut shell = Command::new("sh");
        shell.env_clear().env("PATH", format!("{}:/usr/bin:/bin", tools.display()));
        shell.env("HOME", scratch.path().join("home")).current_dir(scratch.path().join("job"));
        // Root would otherwise use the machine's cache.
        shell.env("XDG_CACHE_HOME", scratch.path().join("home/.cache"));
        shell.env("OWN", self.own).env("OTHERS", self.other_nics);
        shell.args(["-c", &format!("{} {command}", self.machine)]);
        output_of(shell.arg(release_directory().join("qedr-rs")))
    }

    /// What a program finds, which must be the same under `run` as after `env`, with or
    /// without quotes.
    fn settings(&self) -> Variables {
        let Self { flag, .. } = self;
        let [run, env, unquoted] = [
            format!(r#""$0" run {flag} env"#),
            format!(r#"sh -ec 'script=$("$0" env {flag}); eval "$script"; env' "$0""#),
            format!(r#"bash -ec 'eval $("$0" env {flag}); env' "$0""#),
        ]
        .map(|command| {
            let prefixes = ["UCX_", "FI_", "OMPI_", "MPIR_", "MPICH_"];
            let output = self.output(&command);
            let all = output.lines().filter_map(|line| line.split_once('='));
            all.filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)))
                .map(|(name, value)| (name.into(), value.into()))
                .collect::<Variables>()
        });
        assert_eq!(run, env);
        assert_eq!(run, unquoted);
        run
    }
}

#[test]
fn shared_memory_and_memory_hooks_go_only_on_the_emulator() {
    let (card, emulator) = (CARD.settings(), EMULATOR.settings());
    assert_eq!(card["UCX_IB_GID_INDEX"], "0");
    assert_eq!(card["UCX_TLS"], "^ud,ud_verbs:aux,rc_verbs:aux");
    assert_eq!(emulator["UCX_TLS"], format!("{},sm", card["UCX_TLS"]));
    let added: Vec<_> = emulator.keys().filter(|name| !card.contains_key(*name)).collect();
    assert_eq!(added, ["FI_MR_CACHE_MONITOR", "OMPI_MCA_memory", "UCX_MEM_MMAP_HOOK_MODE"]);

    let own = "MPIR_CVAR_CH4_NETMOD=ofi";
    assert_eq!(Case { own, ..EMULATOR }.settings()["MPIR_CVAR_NOLOCAL"], "1");
    assert!(!Case { own, ..CARD }.settings().contains_key("MPIR_CVAR_NOLOCAL"));
}

#[test]
fn the_libraries_own_files_stand() {
    const TLS: &str = "UCX_TLS=tcp,self\n";
    const ATOMICS: &str = "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS";
    let cases: [(&[_], &str); 15] = [
        (&[("job/ucx.conf", TLS)], "UCX_TLS"),
        (&[("home/ucx.conf", "\u{feff}UCX_TLS = tcp ; why\r\n")], "UCX_TLS"),
        (&[("chosen dir/ucx.conf", "[ours]\nUCX_TLS: tcp")], "UCX_TLS"),
        (&[("prefix/etc/ucx/ucx.conf", TLS)], "UCX_TLS"),
        (&[("prefix/etc/ucx.conf", TLS)], "UCX_TLS"),
        (&[("job/ucx.conf", "UCX_GID_INDEX=1")], "UCX_IB_GID_INDEX"),
        (&[("home/.openmpi/mca-params.conf", "  memory = patcher\n")], "OMPI_MCA_memory"),
        (&[("prefix/etc/openmpi-mca-params.conf", "memory=")], "OMPI_MCA_memory"),
        (
            &[("prefix/etc/libfabric.conf", "FI_MR_CACHE_MONITOR=userfaultfd")],
            "FI_MR_CACHE_MONITOR",
        ),
        (&[("home/.openmpi/mca-params.conf", "--mca memory patcher\n")], "OMPI_MCA_memory"),
        (&[("home/.openmpi/mca-params.conf", "/*\nmemory = patcher\n*/\n")], ""),
        (&[("prefix/etc/libfabric.conf", "FI_PROVIDER=verbs\n")], ATOMICS),
        (&[("prefix/etc/libfabric.conf", "FI_PROVIDER = verbs\n")], ""),
        (&[("prefix/etc/libfabric.conf", "\u{feff}FI_PROVIDER=verbs\n\tFI_PROVIDER=verbs\n")], ""),
        (&[("job/ucx.conf", "# UCX_TLS=tcp\n;UCX_TLS=tcp\nUCX_TLSX=1\n")], ""),
    ];
    let emulator = Case { machine: "env UCX_CONFIG_DIR='../chosen dir'", ..EMULATOR };
    let all = emulator.settings();
    for (files, left_alone) in cases {
        let mut expected = all.clone();
        assert_eq!(expected.remove(left_alone).is_some(), !left_alone.is_empty());
        assert_eq!(Case { files, ..emulator }.settings(), expected, "{files:?}");
    }
}

#[test]
fn a_variable_on_the_command_line_stands() {
    let variables = EMULATOR.output(r#""$0" run --emulate env UCX_GID_INDEX=1 env"#);
    assert!(
        variables.contains("UCX_TLS=") && !variables.contains("UCX_IB_GID_INDEX"),
        "{variables}"
    );
}

#[test]
fn the_users_variables_stand() {
    let own =
        "UCX_TLS=tcp OMPI_MCA_memory= UCX_GID_INDEX=1 MPICH_NOLOCAL=0 MPIR_CVAR_CH4_NETMOD=ofi";
    for case in [Case { own, ..EMULATOR }, Case { own, ..CARD }] {
        let settings = case.settings();
        for (name, value) in own.split(' ').filter_map(|each| each.split_once('=')) {
            assert_eq!(settings[name], value);
        }
        // Each of these would take precedence over one of the user's, or hide a typing error.
        for name in ["UCX_IB_GID_INDEX", "MPIR_CVAR_NOLOCAL", "UCX_WARN_UNUSED_ENV_VARS"] {
            assert!(!settings.contains_key(name), "{settings:#?}");
        }
        assert_eq!(settings["UCX_RC_VERBS_TX_MIN_SGE"], "4");
    }
}

#[test]
fn beside_another_vendors_nic_nothing_is_narrowed() {
    let mixed = Case { other_nics: "mlx5_0", ..CARD };
    let names: Vec<_> = mixed.settings().into_keys().collect();
    assert_eq!(names, ["UCX_RC_VERBS_TX_MIN_SGE", "UCX_WARN_UNUSED_ENV_VARS"]);
    assert!(mixed.output(r#""$0" env"#).contains("mlx5_0"));
}

#[test]
fn each_assignment_follows_its_reason() {
    let script = EMULATOR.output(r#""$0" env --emulate"#);
    let lines: Vec<_> = script.lines().collect();
    assert_eq!(
        lines.len(),
        2 * (EMULATOR.settings().len() + ["RDMAV_DRIVERS", "QEDR_RS_DOORBELLS"].len())
    );
    for pair in lines.chunks(2) {
        assert!(pair[0].starts_with(": \"") && pair[1].starts_with("export "), "{pair:?}");
    }
}
