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

/// The structures that the emulator reads from a program's bytes, and their parts.
const FROM_BYTES: &str = "
    __IncompleteArrayField ib_uverbs_alloc_pd ib_uverbs_attr ib_uverbs_attr__bindgen_ty_1
    ib_uverbs_attr__bindgen_ty_1__bindgen_ty_1 ib_uverbs_attr__bindgen_ty_2 ib_uverbs_close_xrcd
    ib_uverbs_cmd_hdr ib_uverbs_create_comp_channel ib_uverbs_create_cq ib_uverbs_create_qp
    ib_uverbs_create_srq ib_uverbs_create_xsrq ib_uverbs_dealloc_pd ib_uverbs_dereg_mr
    ib_uverbs_destroy_cq ib_uverbs_destroy_qp ib_uverbs_destroy_srq ib_uverbs_ex_cmd_hdr
    ib_uverbs_ex_create_cq ib_uverbs_ex_create_qp ib_uverbs_ex_query_device ib_uverbs_get_context
    ib_uverbs_ioctl_hdr ib_uverbs_modify_qp ib_uverbs_modify_srq ib_uverbs_open_qp
    ib_uverbs_open_xrcd ib_uverbs_qp_cap ib_uverbs_qp_dest ib_uverbs_query_device
    ib_uverbs_query_port ib_uverbs_query_qp ib_uverbs_query_srq ib_uverbs_reg_mr in6_addr
    in6_addr__bindgen_ty_1 qedr_alloc_ucontext_req qedr_create_cq_ureq qedr_create_qp_ureq
    qedr_create_srq_ureq rdma_ucm_accept rdma_ucm_bind_ip rdma_ucm_cmd_hdr rdma_ucm_conn_param
    rdma_ucm_connect rdma_ucm_create_id rdma_ucm_destroy_id rdma_ucm_disconnect rdma_ucm_ece
    rdma_ucm_get_event rdma_ucm_init_qp_attr rdma_ucm_listen rdma_ucm_migrate_id rdma_ucm_notify
    rdma_ucm_query rdma_ucm_reject rdma_ucm_resolve_ip rdma_ucm_resolve_route rdma_ucm_set_option
    sockaddr_in6";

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
    bind(sh, "kernel", &kernel_headers, KERNEL)?;
    derive_from_bytes(sh, "rdma-core-sys/src/bindings/kernel.rs")
}

/// bindgen's own option for derives leaves out the type that it gives to flexible arrays.
fn derive_from_bytes(sh: &Shell, path: &str) -> Result<()> {
    let mut source = String::new();
    for line in sh.read_file(path)?.lines() {
        let item = line.strip_prefix("pub struct ").or(line.strip_prefix("pub union "));
        let name = item.and_then(|item| item.split([' ', '<']).next());
        if FROM_BYTES.split_whitespace().any(|listed| name == Some(listed)) {
            source += "#[derive(zerocopy::FromBytes)]\n";
        }
        source.extend([line, "\n"]);
    }
    sh.write_file(path, source)?;
    Ok(cmd!(sh, "rustfmt --edition 2024 {path}").run()?)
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
