//! A Ceph of one monitor and one OSD. Each process has an emulated NIC of its own.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use qedr_tests::compile::output_of;
use qedr_tests::{Emulated, Outcome, Running};

use super::{TELLING_ITS_ID, Way, in_each_way, kill};
use crate::pair::{assert_says, free_port, listens_on_tcp, take_turn, wait_until};

const OSD_ID: &str = "00000000-0000-4000-8000-000000000002";
/// How long stock is given where it is known to hang. It fails no test either way.
const STOCKS_TIME: Duration = Duration::from_secs(10);

struct Cluster {
    files: qedr_tests::ceph::Files,
    emulated: Emulated,
    port: u16,
}

impl Cluster {
    fn new(way: Way) -> Self {
        let port = free_port();
        let files = qedr_tests::ceph::Files::new(port);
        let emulated = way.emulated().env("CEPH_CONF", files.configuration());
        Self { files, emulated: emulated.limit(Duration::from_secs(300)), port }
    }

    fn start(&self, daemon: &str) -> Running {
        self.emulated.clone().under(TELLING_ITS_ID).spawn(daemon.split(' ').chain(["--foreground"]))
    }

    fn start_monitor(&self) -> Running {
        let mut monitor = self.start("ceph-mon --id a");
        wait_until(&mut monitor, |_| listens_on_tcp(self.port));
        monitor
    }

    fn client(&self, line: &str) -> Outcome {
        self.emulated.run(line.split(' ')).passed()
    }
}

in_each_way!(objects_come_back_as_they_were_written, connections_that_fail_stop_nothing);

fn objects_come_back_as_they_were_written(way: Way) {
    let (_turn, cluster) = (take_turn(), Cluster::new(way));
    let monitor = cluster.start_monitor();
    let _ = cluster.client(&format!("ceph osd new {OSD_ID}"));
    let format = ["--mkfs", "--id", "0", "--osd-uuid", OSD_ID, "--no-mon-config"];
    output_of(cluster.files.without_rdma("ceph-osd").args(format));
    let osd = cluster.start("ceph-osd --id 0");
    let _ = cluster.client("ceph osd pool create pool 4");

    let path = |name| cluster.files.path().join(name).display().to_string();
    let mut random = fastrand::Rng::with_seed(29);
    // An object is written in pieces of the size given, one at a time.
    for (bytes, piece) in [(1, 4096), (1 << 20, 1 << 20), (1 << 20, 4096)] {
        let data: Vec<_> = (0..bytes).map(|_| random.u8(..)).collect();
        fs::write(path("written"), &data).unwrap();
        let rados = format!("rados --pool pool -b {piece}");
        let writer = cluster.client(&format!("{rados} put object {}", path("written")));
        let _ = cluster.client(&format!("{rados} get object {}", path("read")));
        assert!(fs::read(path("read")).unwrap() == data, "{bytes} bytes in pieces of {piece}");
        way.report(&format!("rados, {bytes} bytes in pieces of {piece}"), &writer);
    }
    for (name, daemon) in [("ceph-osd", osd), ("ceph-mon", monitor)] {
        // On stock, a daemon may hang at SIGTERM.
        let is_stock = way == Way::Stock;
        kill(if is_stock { "KILL" } else { "TERM" }, &daemon);
        let outcome = daemon.wait();
        way.report(name, &if is_stock { outcome.ended_cleanly() } else { outcome.passed() });
    }
}

/// Ceph closes a connection by moving its QP to ERR and waiting for one last send to be flushed.
/// Linux flushes nothing on a QP that never connected, so on stock Ceph waits for ever.
fn connections_that_fail_stop_nothing(way: Way) {
    let (_turn, cluster) = (take_turn(), Cluster::new(way));
    let mut monitor = cluster.start_monitor();
    // Its pool is only there to be listed.
    let _ = cluster.client("ceph osd pool create pool 4");

    let monitors = format!("v2:127.0.0.1:{},v2:127.0.0.1:{}", free_port(), cluster.port);
    let with_one_down = ["rados", "-m", &monitors, "lspools"];
    if way == Way::Stock {
        let outcome = cluster.emulated.clone().limit(STOCKS_TIME).run(with_one_down);
        println!("stock: `rados lspools` with a monitor down hangs: {}", !outcome.status.success());
    } else {
        assert_says(&cluster.emulated.run(with_one_down).passed(), "pool\n");
    }

    for _health_check in 0..30 {
        TcpStream::connect((Ipv4Addr::LOCALHOST, cluster.port)).unwrap();
    }
    // The monitor accepts this connection after those.
    assert_says(&cluster.client("rados lspools"), "pool\n");
    kill("TERM", &monitor);
    if way == Way::Stock {
        std::thread::sleep(STOCKS_TIME);
        println!(
            "stock: the monitor hangs at SIGTERM after health checks: {}",
            !monitor.has_ended()
        );
    } else {
        drop(monitor.wait().passed());
    }
}
