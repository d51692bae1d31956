//! The QEMU process. Its files are all in memory, so it leaves none.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use qedr_module::Kernel;
use qedr_vm::Hardware;

use super::initramfs::LIBRARIES;

/// The 9P tag of the host's files.
pub const ROOT_TAG: &str = "host";

const KERNEL_ARGUMENTS: &[&str] = &[
    // The console gets warnings and worse. After an oops, QEMU ends.
    "console=ttyS0 loglevel=5 printk.time=0 oops=panic panic=-1 reboot=t",
    // A busy host may leave the guest's CPU standing for any time.
    "no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // This machine has no MTRRs, and Linux then refuses to fork a process that has a doorbell page.
    "nopat",
    // These only cost time in a guest that has one user.
    "mitigations=off cryptomgr.notests nokaslr init_on_alloc=0 audit=0",
    // It also keeps from `init` any of the above that the kernel does not know.
    "rdinit=/init",
];

pub struct Qemu {
    child: Child,
    console: File,
    messages: File,
}

/// What the guest's kernel and QEMU printed.
pub struct Remains {
    pub console: String,
    messages: String,
}

pub fn program() -> Result<PathBuf> {
    qedr_module::program("qemu-system-x86_64", "qemu-system-x86")
}

impl Qemu {
    pub fn start(
        program: &Path,
        kernel: &Kernel,
        initramfs: File,
        channel: UnixStream,
        mut hardware: Hardware,
    ) -> Result<Self> {
        let new_file = |name| memfd_create(name, MFdFlags::MFD_CLOEXEC).map(File::from);
        let (console, messages) = (new_file("console")?, new_file("messages")?);
        let (initramfs, channel) = (hardware.pass(initramfs), hardware.pass(channel));
        let serial = hardware.pass(console.try_clone()?);
        for line in [
            // On q35, QEMU 10 crashes when a proxy device has no KVM to route its interrupt.
            "-machine microvm,pcie=on,acpi=on,rtc=on,pit=on,pic=on,memory-backend=ram",
            // QEMU drops an access to a proxy device while another CPU is in it.
            "-accel tcg -cpu max,la57=off -smp 1",
            "-nodefaults -no-user-config -display none -no-reboot",
            &format!("-initrd /proc/self/fd/{initramfs} -serial file:/proc/self/fd/{serial}"),
            "-fsdev local,id=root,path=/,readonly=on,security_model=none,multidevs=remap",
            &format!("-device virtio-9p-pci,fsdev=root,mount_tag={ROOT_TAG}"),
            &format!("-chardev socket,id=channel,fd={channel}"),
            "-device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=channel",
        ] {
            hardware.add(line);
        }
        let arguments = KERNEL_ARGUMENTS.join(" ");
        let mut command = Command::new(program);
        command.args(&hardware.arguments).arg("-kernel").arg(kernel.image()).arg("-append");
        command.arg(format!(
            "{arguments} tsc_early_khz={} LD_LIBRARY_PATH={LIBRARIES} -- guest boot",
            timestamp_khz()
        ));
        command.stdin(Stdio::null()).stdout(messages.try_clone()?).stderr(messages.try_clone()?);
        let child = spawn(command, hardware).context("cannot start QEMU")?;
        Ok(Self { child, console, messages })
    }

    pub fn stop(mut self) -> io::Result<Remains> {
        self.child.kill()?;
        self.child.wait()?;
        let [console, messages] = [self.console, self.messages].map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
            Ok::<_, io::Error>(String::from_utf8_lossy(&bytes).into_owned())
        });
        Ok(Remains { console: console?, messages: messages? })
    }
}

impl Remains {
    pub fn last_words(&self) -> String {
        let console: Vec<_> = self.console.lines().collect();
        let last = console[console.len().saturating_sub(20)..].iter().copied();
        last.chain(self.messages.lines()).collect::<Vec<_>>().join("\n")
    }
}

/// It has a process group of its own, so that the terminal's keys reach the command instead.
#[allow(unsafe_code)]
fn spawn(mut command: Command, hardware: Hardware) -> io::Result<Child> {
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            for descriptor in &hardware.descriptors {
                fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    command.process_group(0).spawn()
}

/// The guest reads this CPU's timestamp counter, but is too slow to measure its rate.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn timestamp_khz() -> u64 {
    use std::time::{Duration, Instant};
    // The reading that was least disturbed.
    let reading = || {
        let timed = |_| {
            let before = Instant::now();
            // SAFETY: every x86-64 has the instruction, and it touches no memory.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        };
        (0..8).map(timed).min().map(|(_, time, ticks)| (time, ticks)).expect("there are eight")
    };
    let (start, first) = reading();
    std::thread::sleep(Duration::from_millis(20));
    let (end, last) = reading();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1e3) as u64
}

#[cfg(not(target_arch = "x86_64"))]
fn timestamp_khz() -> u64 {
    0
}
