//! The guest's first steps: loading the modules, and making the host's files its root.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::{MsFlags, mount};

use super::initramfs::{ALL_MODULES, JOB, MODULES};
use super::job::Job;
use super::qemu::ROOT_TAG;

/// Starts this executable again from the host's files, where it finds its libraries. The job is
/// its standard input.
pub fn enter_host_files() -> Result<Infallible> {
    let job: Job = serde_json::from_slice(&fs::read(JOB)?)?;
    let mut next = Command::new(&job.executable);
    next.args(["guest", "serve"]).env_clear().envs(job.environment).stdin(File::open(JOB)?);
    load_modules()?;

    let options = "trans=virtio,version=9p2000.L,msize=512000,cache=loose";
    mount_at("/host", "9p", ROOT_TAG, MsFlags::MS_RDONLY, options)?;
    mount_at("/writes", "tmpfs", "tmpfs", MsFlags::empty(), "")?;
    ["/writes/upper", "/writes/work"].into_iter().try_for_each(fs::create_dir)?;
    let layers = "lowerdir=/host,upperdir=/writes/upper,workdir=/writes/work";
    mount_at("/root", "overlay", "overlay", MsFlags::empty(), layers)?;
    mount_at("/root/proc", "proc", "proc", MsFlags::empty(), "")?;
    mount_at("/root/sys", "sysfs", "sysfs", MsFlags::empty(), "")?;
    mount_at("/shm", "", "/root/dev/shm", MsFlags::MS_BIND, "")?;
    mount_at("/root/dev", "devtmpfs", "devtmpfs", MsFlags::empty(), "")?;
    mount_at("/root/dev/shm", "", "/shm", MsFlags::MS_BIND, "")?;
    mount_at("/root/dev/pts", "devpts", "devpts", MsFlags::empty(), "")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/root/dev/{name}"))?;
    }

    let all_modules = fs::read_link(ALL_MODULES)?;
    std::env::set_current_dir("/root")?;
    mount_at("/", "", ".", MsFlags::MS_MOVE, "")?;
    chroot(".")?;
    offer_modules(&all_modules)?;
    nix::unistd::sethostname(&job.host_name)?;
    Err(next.current_dir("/").exec())
        .with_context(|| format!("cannot run {}", job.executable.display()))
}

fn load_modules() -> Result<()> {
    let mut paths =
        fs::read_dir(MODULES)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| {
        finit_module(File::open(path)?, c"", ModuleInitFlags::empty())
            .with_context(|| format!("cannot load {}", path.display()))
    })
}

/// Lets `modprobe` find the modules of a kernel that was only unpacked.
fn offer_modules(directory: &Path) -> Result<()> {
    let usual = Path::new("/lib/modules").join(directory.file_name().unwrap_or_default());
    // A user who is not root on the host may be unable to read what is there.
    if usual != directory && fs::create_dir_all(&usual).is_ok() {
        mount(Some(directory), &usual, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    Ok(())
}

fn mount_at(place: &str, kind: &str, source: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(place)?;
    mount(Some(source), place, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {place}"))
}
