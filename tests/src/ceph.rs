//! The files of a small Ceph on RDMA, whose monitor is on 127.0.0.1 and whose OSD stores in memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::artefacts::storage_path;
use crate::compile::output_of;

const CLUSTER_ID: &str = "00000000-0000-4000-8000-000000000001";

const SETTINGS: &str = "
ms_type = async+rdma
ms_async_rdma_device_name = qedr0
ms_bind_msgr1 = false
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
keyring = /dev/null
osd_objectstore = memstore
osd_pool_default_size = 1
mon_data_avail_crit = 0
# The packages are only unpacked, so their plugins are not where Ceph looks.
osd_erasure_code_plugins = \"\"
osd_open_classes_on_start = false
# The rest only saves memory and time.
ms_async_op_threads = 1
ms_async_rdma_buffer_size = 8192
ms_async_rdma_send_buffers = 256
ms_async_rdma_receive_buffers = 4096
ms_async_rdma_receive_queue_len = 512
paxos_propose_interval = 0.05
";

pub struct Files(TempDir);

impl Files {
    /// With the store of a monitor `a`, which will listen on `port`.
    pub fn new(port: u16) -> Self {
        let files = Self(TempDir::new_in("/tmp").expect("a temporary directory"));
        let (top, monitor) = (files.path().display(), format!("v2:127.0.0.1:{port}"));
        let text = format!(
            "[global]\nfsid = {CLUSTER_ID}\nmon_host = {monitor}{SETTINGS}\
             run_dir = {top}\ncrash_dir = {top}\nadmin_socket = \"\"\n\
             log_file = {top}/$name.log\nmon_cluster_log_file = {top}/cluster.log\n\
             mon_data = {top}/mon\nosd_data = {top}/osd\n"
        );
        fs::write(files.configuration(), text).expect("the directory is ours");
        fs::create_dir(files.path().join("osd")).expect("the directory is ours");
        let mut map = Command::new("monmaptool");
        map.args(["--create", "--fsid", CLUSTER_ID, "--addv", "a", &format!("[{monitor}]"), "map"]);
        output_of(map.env("PATH", storage_path()).current_dir(files.path()));
        output_of(files.without_rdma("ceph-mon").args(["--mkfs", "--id", "a", "--monmap", "map"]));
        files
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn configuration(&self) -> PathBuf {
        self.path().join("ceph.conf")
    }

    /// A daemon's command for making its store, which needs no NIC.
    pub fn without_rdma(&self, daemon: &str) -> Command {
        let mut command = Command::new(daemon);
        command.env("CEPH_CONF", self.configuration()).args(["--ms_type", "async+posix"]);
        command.env("PATH", storage_path()).current_dir(self.path());
        command
    }
}
