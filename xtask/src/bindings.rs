//! Regenerates the checked-in bindings to libibverbs' public types and the kernel's ABI.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const COMMON: &[&str] = &[
    "--use-core",
    "--generate=types,vars",
    "--no-prepend-enum-name",
    "--no-layout-tests",
    "--no-doc-comments",
    "--with-derive-default",
    "--rust-edition=2024",
    "--rust-target=1.85",
];

/// The sizes of pthread types differ between architectures, so libc supplies them.
const VERBS: &[&str] = &[
    "--allowlist-file=.*/infiniband/verbs(_api)?\\.h",
    "--allowlist-item=IB_UVERBS_ACCESS_.*",
    "--blocklist-type=pthread_.*|__pthread_.*|timespec",
    "--raw-line=use libc::{pthread_cond_t, pthread_mutex_t, timespec};",
];

const KERNEL: &[&str] = &[
    "--allowlist-file=.*/rdma/.*\\.h",
    "--blocklist-item=IB_UVERBS_FLOW_.*|ib_uverbs_flow_.*|ib_uverbs_create_flow.*",
];

pub fn generate(sh: &Shell) -> Result<()> {
    let kernel_headers = [
        "rdma/ib_user_verbs.h",
        "rdma/ib_user_ioctl_cmds.h",
        "rdma/ib_user_ioctl_verbs.h",
        "rdma/rdma_user_ioctl_cmds.h",
        "rdma/rdma_user_cm.h",
        "rdma/qedr-abi.h",
    ];
    bind(sh, "verbs", &["infiniband/verbs.h"], VERBS)?;
    bind(sh, "kernel", &kernel_headers, KERNEL)
}

fn bind(sh: &Shell, module: &str, headers: &[&str], options: &[&str]) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let wrapper = scratch.path().join("wrapper.h");
    let includes: Vec<_> = headers.iter().map(|header| format!("#include <{header}>")).collect();
    sh.write_file(&wrapper, includes.join("\n"))?;
    let output = format!("rdma-core-sys/src/bindings/{module}.rs");
    cmd!(sh, "bindgen {wrapper} {COMMON...} {options...} --output {output}")
        .run()
        .context("this needs libibverbs-dev, libclang and `cargo install bindgen-cli`")?;
    Ok(cmd!(sh, "rustfmt --edition 2024 {output}").run()?)
}
