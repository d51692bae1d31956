//! Live counts in Prometheus' text format.

use super::file::{ByName, Device, Process};
use super::sums::Program;

/// A metric's name after `qedr_rs_`, its help, and where its values come from. Those that end in
/// `_total` are counters.
type Metric<Source> = (&'static str, &'static str, Source);
type Value<Of> = fn(&Of) -> u64;

enum Source {
    Device(Value<Device>),
    /// A device has one value for each value of this label.
    Labelled(&'static str, fn(&Device) -> &ByName),
}

const OF_PROCESS: [Metric<Value<Process>>; 3] = [
    ("process_live", "1 while the process runs.", |of| of.live.into()),
    ("process_start_time_seconds", "When the process opened its first device.", |of| of.started),
    ("process_incomplete", "1 if some queue is missing from the counts.", |of| {
        of.incomplete.into()
    }),
];

const OF_PROGRAM: [Metric<Value<Program>>; 2] = [
    ("processes_live", "Processes that are running.", |of| of.live),
    ("processes_incomplete", "Running processes whose counts lack some queue.", |of| of.incomplete),
];

const OF_DEVICE: [Metric<Source>; 9] = [
    ("qps", "Queue pairs that exist.", Source::Device(|of| of.qps)),
    ("cqs", "Completion queues that exist.", Source::Device(|of| of.cqs)),
    ("edpm_total", "Sends that went by EDPM.", Source::Device(|of| of.totals.edpm)),
    ("ldpm_total", "Sends that went by LDPM.", Source::Device(|of| of.totals.ldpm)),
    (
        "plain_total",
        "Sends that took the plain doorbell.",
        Source::Labelled("reason", |of| &of.totals.plain),
    ),
    (
        "sq_doorbells_total",
        "Plain doorbells of send queues.",
        Source::Device(|of| of.totals.sq_doorbells),
    ),
    (
        "signals_added_total",
        "Sends that the provider signalled for itself.",
        Source::Device(|of| of.totals.signals_added),
    ),
    (
        "small_not_inline_total",
        "Sends and writes that fitted the inline limit and were not inline.",
        Source::Device(|of| of.totals.small_not_inline),
    ),
    (
        "errors_total",
        "Work completions with an error.",
        Source::Labelled("status", |of| &of.totals.errors),
    ),
];

pub fn by_process(processes: &[Process], skipped_files: usize) -> String {
    let labelled = processes.iter().map(|process| {
        let Process { pid, program, file, devices, .. } = process;
        let labels =
            [label("pid", &pid.to_string()), label("program", program), label("file", file)];
        (labels.join(","), process, &devices[..])
    });
    render(&OF_PROCESS, &Vec::from_iter(labelled), skipped_files)
}

pub fn by_program(programs: &[Program], skipped_files: usize) -> String {
    let labelled = programs.iter().map(|it| (label("program", &it.name), it, &it.devices[..]));
    render(&OF_PROGRAM, &Vec::from_iter(labelled), skipped_files)
}

/// Each of the `owners` of counts comes with its labels and its devices.
fn render<Owner>(
    of_owner: &[Metric<Value<Owner>>],
    owners: &[(String, &Owner, &[Device])],
    skipped_files: usize,
) -> String {
    let mut text = String::new();
    for (name, help, value) in of_owner {
        text += &heading(name, help);
        text.extend(owners.iter().map(|(labels, owner, _)| sample(name, labels, value(owner))));
    }
    for (name, help, source) in OF_DEVICE {
        text += &heading(name, help);
        for (labels, _, devices) in owners {
            text.extend(devices.iter().map(|device| source.samples(name, labels, device)));
        }
    }
    text += &heading("skipped_files", "Files that could not be read, and are in no other metric.");
    text + &format!("qedr_rs_skipped_files {skipped_files}\n")
}

impl Source {
    fn samples(&self, name: &str, labels: &str, device: &Device) -> String {
        let labels = format!("{labels},{}", label("device", &device.name));
        match self {
            Self::Device(value) => sample(name, &labels, value(device)),
            Self::Labelled(key, values) => values(device)
                .iter()
                .map(|(kind, value)| {
                    sample(name, &format!("{labels},{}", label(key, kind)), *value)
                })
                .collect(),
        }
    }
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP qedr_rs_{name} {help}\n# TYPE qedr_rs_{name} {kind}\n")
}

fn sample(name: &str, labels: &str, value: u64) -> String {
    format!("qedr_rs_{name}{{{labels}}} {value}\n")
}

fn label(key: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{key}=\"{value}\"")
}
