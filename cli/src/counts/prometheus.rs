//! Live counts in Prometheus' text format.

use super::Row;
use super::file::{ByName, Device, Process};

/// Where a metric's values come from.
enum Source {
    Process(fn(&Process) -> u64),
    Device(fn(&Device) -> u64),
    /// A device has one for each value of this label.
    Labelled(&'static str, fn(&Device) -> &ByName),
}

/// Each one's name after `qedr_rs_`, and its help. Those that end in `_total` are counters.
const METRICS: [(&str, &str, Source); 11] = [
    ("process_live", "1 while the process runs.", Source::Process(|of| of.live.into())),
    (
        "process_start_time_seconds",
        "When the process opened its first device.",
        Source::Process(|of| of.started),
    ),
    (
        "process_incomplete",
        "1 if some queue is missing from the counts.",
        Source::Process(|of| of.incomplete.into()),
    ),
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
        "errors_total",
        "Work completions with an error.",
        Source::Labelled("status", |of| &of.totals.errors),
    ),
];

pub fn render(rows: &[Row]) -> String {
    let mut text = String::new();
    for (name, help, source) in METRICS {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP qedr_rs_{name} {help}\n# TYPE qedr_rs_{name} {kind}\n");
        for Row { process, .. } in rows {
            let Process { pid, program, file, .. } = process;
            let who = format!("pid=\"{pid}\"") + &label("program", program) + &label("file", file);
            for (labels, value) in source.samples(process) {
                text += &format!("qedr_rs_{name}{{{who}{labels}}} {value}\n");
            }
        }
    }
    text
}

impl Source {
    /// Each value, with its labels beyond the process's.
    fn samples(&self, process: &Process) -> Vec<(String, u64)> {
        let devices = process.devices.iter().map(|device| (label("device", &device.name), device));
        match self {
            Self::Process(value) => vec![(String::new(), value(process))],
            Self::Device(value) => devices.map(|(labels, of)| (labels, value(of))).collect(),
            Self::Labelled(key, values) => devices
                .flat_map(|(labels, of)| {
                    let sample = move |(name, value): (&&str, &u64)| {
                        (labels.clone() + &label(key, name), *value)
                    };
                    values(of).iter().map(sample)
                })
                .collect(),
        }
    }
}

/// With the comma before it.
fn label(key: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!(",{key}=\"{value}\"")
}
