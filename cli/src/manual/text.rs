//! What the man pages add to `--help`. Each fact is written once, with the pages that show it.

use crate::settings::{STATS, STATS_DIR};

pub struct Entry {
    /// The names of subcommands, or [`MAIN`].
    pub pages: &'static [&'static str],
    /// A variable, a status, a path, or an example's commands.
    pub term: &'static str,
    pub text: &'static str,
}

const MAIN: &str = "qedr-rs";
const EVERY_PAGE: &[&str] =
    &[MAIN, "run", "env", "doctor", "selftest", "stats", "enable", "disable", "completions"];

pub const ENVIRONMENT: &[Entry] = &[
    Entry {
        pages: &[MAIN, "run", "doctor"],
        term: "QEDR_RS_DOORBELLS=fast",
        text: "Take the shortcuts that get more sends a fast doorbell, even on a card that has no \
               recorded pass of the self-test. By default, only a card with a pass gets them. \
               Emulated NICs need no pass.",
    },
    Entry {
        pages: &[MAIN, "run", "doctor", "selftest"],
        term: "QEDR_RS_DOORBELLS=stock",
        text: "Take no shortcut, even on a card that has a pass. The provider then rings the \
               doorbells that the stock C provider would ring.",
    },
    Entry {
        pages: &[MAIN, "run", "doctor", "selftest"],
        term: "QEDR_RS_DPM=off",
        text: "Never push a request to the NIC with its doorbell. The NIC then reads every request \
               from memory.",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: "QEDR_RS_INLINE=on",
        text: "Treat each small send or write as if the program had flagged it inline, so that it \
               can go by EDPM. The CPU then reads the buffer, which must be mapped host memory, \
               and a wrong lkey no longer fails. It is off by default.",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: STATS,
        text: "A file. Each process that exits normally appends one line of JSON to it, which \
               counts the doorbells of each kind.",
    },
    Entry {
        pages: &[MAIN, "run", "stats"],
        term: STATS_DIR,
        text: "A directory. Each process that opens a NIC keeps its counts in a file there while it \
               runs. The stats command reads those files.",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: "VERBS_LOG_LEVEL=1",
        text: "Have the provider say why it refused a verb. It writes to standard error, or to the \
               file that VERBS_LOG_FILE names.",
    },
    Entry {
        pages: &[MAIN, "run", "env", "enable"],
        term: "RDMAV_DRIVERS",
        text: "The providers that libibverbs tries first. The run and env commands choose a \
               provider by setting it, and sudo and ssh drop it. With RDMAV_DRIVERS=qedr, a program \
               gets the stock provider even where this one is enabled.",
    },
    Entry {
        pages: &[MAIN, "run", "env", "doctor", "selftest", "enable", "disable"],
        term: "LD_LIBRARY_PATH",
        text: "The command works with the libibverbs that the dynamic loader finds. Set this to \
               choose another, such as conda's.",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: "TMPDIR",
        text: "Where a run makes the temporary directory that holds its provider and its emulated \
               devices.",
    },
    Entry {
        pages: &[MAIN, "run", "env"],
        term: "XDG_CACHE_HOME",
        text: "Takes the place of ~/.cache.",
    },
];

pub const EXIT_STATUS: &[Entry] = &[
    Entry { pages: &[MAIN, "env", "stats", "disable", "completions"], term: "0", text: "Success." },
    Entry {
        pages: &["enable"],
        term: "0",
        text: "This provider is now the default. The output says whether the card gets the shortcuts.",
    },
    Entry {
        pages: &["enable"],
        term: "1",
        text: "This provider was not enabled, and standard error says why. For example, it failed a \
               check with stock's doorbells that the stock provider passed.",
    },
    Entry {
        pages: &[MAIN],
        term: "1",
        text: "The command failed, or found a problem. The run command has other statuses, which \
               qedr-rs-run(1) lists.",
    },
    Entry {
        pages: &["env", "stats", "disable", "completions"],
        term: "1",
        text: "The command failed. Standard error says why.",
    },
    Entry { pages: &["doctor"], term: "0", text: "No problem was found. A hint is not a problem." },
    Entry { pages: &["doctor"], term: "1", text: "A problem was found, or the command failed." },
    Entry {
        pages: &["selftest"],
        term: "0",
        text: "This provider failed no check. The stock provider's failures do not count.",
    },
    Entry {
        pages: &["selftest"],
        term: "1",
        text: "This provider failed a check, or no check could start.",
    },
    Entry {
        pages: &["run"],
        term: "The status of COMMAND",
        text: "COMMAND ran. If a signal ended it, the same signal ends qedr-rs.",
    },
    Entry {
        pages: &["run"],
        term: "1",
        text: "COMMAND succeeded, but --strict was given and the emulated NIC saw a violation.",
    },
    Entry { pages: EVERY_PAGE, term: "2", text: "There is a mistake in the arguments." },
    Entry {
        pages: &["run"],
        term: "125",
        text: "qedr-rs itself failed, or the kernel of the --vm guest reported a fault.",
    },
    Entry { pages: &["run"], term: "126", text: "COMMAND was found, but cannot be run." },
    Entry { pages: &["run"], term: "127", text: "COMMAND was not found." },
];

pub const FILES: &[Entry] = &[
    Entry {
        pages: &[MAIN, "run", "doctor", "enable", "disable"],
        term: qedr_passes::DIRECTORY,
        text: "The recorded passes of the self-test. Each is a file that is named after a kind of \
               card and its firmware, so new firmware needs a new pass. The enable command writes \
               them, and the disable command removes them.",
    },
    Entry {
        pages: &[MAIN, "doctor", "enable", "disable"],
        term: "/etc/libibverbs.d/qedr.driver",
        text: "Tells libibverbs which providers to load. The enable command appends a line for this \
               provider, and the disable command removes that line.",
    },
    Entry {
        pages: &[MAIN, "enable", "disable"],
        term: "qedr-rs-enabled/, in the directory of libibverbs",
        text: "The copy of the provider that the enable command makes, unless the provider came in \
               the Debian or RPM package. The disable command deletes it.",
    },
    Entry {
        pages: &[MAIN, "env"],
        term: "~/.cache/qedr-rs/providers/",
        text: "The copies of the provider that the env command makes, for a build that is neither \
               packaged nor enabled. Root's copies are in /var/cache/qedr-rs/providers/.",
    },
    Entry {
        pages: &[MAIN, "run", "selftest"],
        term: "~/.cache/qedr-rs/",
        text: "Holds the kernel module that --vm builds at its first use. The module is built again \
               if you delete it.",
    },
    Entry {
        pages: &["stats"],
        term: "DIR/PID-NANOSECONDS.counts",
        text: "The counts of one process. The file stays when the process ends, until \
               --remove-ended removes it.",
    },
    Entry {
        pages: &["stats"],
        term: "DIR/ended.sums",
        text: "With --sum, the counts of the files that --remove-ended has removed. They stay in \
               the sums, so that no counter falls.",
    },
];

pub const EXAMPLES: &[Entry] = &[
    Entry {
        pages: &[MAIN, "doctor"],
        term: "qedr-rs doctor",
        text: "See the NICs, and what to do about each problem:",
    },
    Entry {
        pages: &["doctor"],
        term: "qedr-rs doctor --json --no-middleware",
        text: "Give a monitoring script the findings, without starting MPI, UCX or libfabric:",
    },
    Entry {
        pages: &[MAIN, "selftest"],
        term: "qedr-rs selftest",
        text: "Test the provider between two ports of this host that reach each other:",
    },
    Entry {
        pages: &["selftest"],
        term: "qedr-rs selftest --listen\nqedr-rs selftest --connect HOST",
        text: "Test between two hosts. Run the first command on HOST, and the second on the other:",
    },
    Entry {
        pages: &["selftest"],
        term: "qedr-rs selftest --emulate --check edpm",
        text: "Try one check with no card:",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: "qedr-rs run -- ibv_devinfo",
        text: "Run one program on this provider, and change nothing on the system:",
    },
    Entry {
        pages: &["run"],
        term: "qedr-rs run --stock -- ibv_devinfo",
        text: "Run it on the stock provider, to compare:",
    },
    Entry {
        pages: &[MAIN, "run"],
        term: "qedr-rs run --emulate --strict -- ibv_devinfo",
        text: "Run a program with no card, and fail if it misuses the NIC:",
    },
    Entry {
        pages: &["run"],
        term: "qedr-rs run --vm -- ibv_devices",
        text: "Run a program on the real qedr.ko, in a QEMU guest:",
    },
    Entry {
        pages: &["env"],
        term: "eval \"$(qedr-rs env)\"",
        text: "Give the provider and its settings to every later command of a job script:",
    },
    Entry {
        pages: &["stats"],
        term: "mkdir -p counts\nQEDR_RS_STATS_DIR=$PWD/counts qedr-rs run -- ibv_devinfo\nqedr-rs stats counts",
        text: "Have a program keep counts, and then read them:",
    },
    Entry {
        pages: &["stats"],
        term: "mkdir -p counts\nqedr-rs stats --prometheus --sum --remove-ended counts",
        text: "Print metrics for Prometheus, summed by program and device:",
    },
    Entry {
        pages: &[MAIN, "enable"],
        term: "sudo qedr-rs enable",
        text: "Test the card, and make this provider the default for programs that start from now on:",
    },
    Entry {
        pages: &[MAIN, "disable"],
        term: "sudo qedr-rs disable",
        text: "Go back to the stock provider:",
    },
    Entry {
        pages: &["completions"],
        term: "eval \"$(qedr-rs completions bash)\"",
        text: "Have this bash session complete the subcommands and options:",
    },
];
