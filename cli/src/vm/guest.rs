//! The guest's `init`: it runs the job, and passes its streams and its end to the host.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::Pid;

use super::channel::{self, CHUNK_BYTES, Sender, Stream, ToGuest, ToHost};
use super::job::Job;
use super::{boot, network};
use crate::middleware::{self, Host};
use crate::process::executable::Executable;
use crate::process::{Ending, StartError, Supervisor};
use crate::session::Session;
use crate::stats::ProviderLog;
use crate::{helper, output, settings};

const EVERY_PROCESS: Pid = Pid::from_raw(-1);

/// By [`Stream`]: whether the host's reader has gone.
static IS_CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

#[derive(clap::Subcommand)]
pub enum Stage {
    Boot,
    Serve,
}

pub fn perform(stage: Stage) -> Result<Ending> {
    anyhow::ensure!(std::process::id() == 1, "only the guest of --vm runs this");
    let outcome = match stage {
        Stage::Boot => boot::enter_host_files().map(drop),
        Stage::Serve => serve(),
    };
    // The host shows the console's last lines.
    if let Err(error) = outcome {
        output::complain(format_args!("{error:#}"));
        let _ = nix::sys::termios::tcdrain(io::stderr());
    }
    match reboot(RebootMode::RB_AUTOBOOT)? {}
}

fn serve() -> Result<()> {
    let supervisor = Supervisor::new()?;
    let job = serde_json::from_reader(BufReader::new(io::stdin()))?;
    let port = network::wait_for("the host's channel", || {
        let name = fs::read_dir("/sys/class/virtio-ports").ok()?.next()?.ok()?.file_name();
        File::options().read(true).write(true).open(std::path::Path::new("/dev").join(name)).ok()
    })?;
    let sender = Sender::new(port.try_clone()?);
    let (inputs, input) = mpsc::channel();
    let listener = thread::spawn(move || listen(port, &inputs));
    let last = match run(&job, &supervisor, &sender, input) {
        Ok(Ending::Code(code)) => ToHost::Exited(code),
        Ok(Ending::Signal(signal)) => ToHost::Killed(signal),
        Err(error) => ToHost::Failed(format!("{error:#}")),
    };
    sender.send(last, &[])?;
    // The host ends the guest once it has read everything.
    let _ = listener.join();
    Ok(())
}

/// `inputs` gets [`ToGuest::Start`] as its first message.
fn listen(port: File, inputs: &mpsc::Sender<Vec<u8>>) -> io::Result<()> {
    let mut port = BufReader::new(port);
    loop {
        match channel::receive(&mut port)? {
            (ToGuest::Start | ToGuest::Input, data) => drop(inputs.send(data)),
            (ToGuest::Close(stream), _) => IS_CLOSED[stream as usize].store(true, SeqCst),
            // As a terminal would, to the command and to all that it started.
            (ToGuest::Signal(number), _) => drop(kill(EVERY_PROCESS, Signal::try_from(number)?)),
        }
    }
}

fn run(
    job: &Job,
    supervisor: &Supervisor,
    sender: &Sender,
    input: Receiver<Vec<u8>>,
) -> Result<Ending> {
    std::env::set_current_dir(&job.directory)
        .with_context(|| format!("cannot enter {}", job.directory.display()))?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
    network::set_up(job)?;
    let session = Session::for_command(job.provider, None)?;
    let nics = helper::survey(supervisor, &session)?;
    nics.iter().try_for_each(|nic| nic.ensure_served_by(job.provider))?;
    let library = nics.first().and_then(|nic| nic.provider.as_ref()).context("it has no NIC")?;
    sender.send(
        ToHost::Ready { provider: session.original_of(library).to_string_lossy().into() },
        &[],
    )?;
    input.recv()?;

    let mut command = session.command(&job.command[0]);
    let (output, output_relay) = relay(Stream::Output, job, sender)?;
    let (error, error_relay) = relay(Stream::Error, job, sender)?;
    command.args(&job.command[1..]).env(settings::IN_GUEST, "1");
    middleware::apply(&mut command, &Host::guest(&nics), &Executable::all_in(&job.command));
    command.stdin(feed(input, sender.clone())?).stdout(output).stderr(error);
    let log = ProviderLog::attach(&mut command, &session)?;
    let ending = supervisor.run(&mut command);
    // Whatever is left would keep the streams open.
    drop(command);
    let _ = kill(EVERY_PROCESS, Signal::SIGKILL);
    for relay in [output_relay, error_relay] {
        relay.join().ok().context("a relay failed")??;
    }
    sender.send(ToHost::Counted, &log.finish()?)?;
    ending.or_else(|error| {
        let error = error.downcast::<StartError>()?;
        sender.send(ToHost::Written(Stream::Error), format!("qedr-rs: {error}\n").as_bytes())?;
        Ok(Ending::Code(error.exit_code()))
    })
}

/// Gives the command's end of its standard input.
fn feed(input: Receiver<Vec<u8>>, sender: Sender) -> io::Result<io::PipeReader> {
    let (reader, mut writer) = io::pipe()?;
    thread::spawn(move || {
        loop {
            sender.send(ToHost::WantInput, &[])?;
            match input.recv().unwrap_or_default() {
                data if data.is_empty() => return Ok::<_, io::Error>(()),
                data => writer.write_all(&data)?,
            }
        }
    });
    Ok(reader)
}

/// Gives the command's end of an output stream, and the thread that lasts while that is open.
fn relay(
    stream: Stream,
    job: &Job,
    sender: &Sender,
) -> Result<(OwnedFd, JoinHandle<io::Result<()>>)> {
    let (reader, writer) = match job.terminals[stream as usize] {
        true => terminal()?,
        false => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
    };
    let (mut reader, sender) = (File::from(reader), sender.clone());
    let thread = thread::spawn(move || {
        let mut buffer = [0; CHUNK_BYTES];
        // A terminal ends with an error.
        while let Ok(length @ 1..) = reader.read(&mut buffer)
            && !IS_CLOSED[stream as usize].load(SeqCst)
        {
            sender.send(ToHost::Written(stream), &buffer[..length])?;
        }
        Ok(())
    });
    Ok((writer, thread))
}

/// One that changes no byte, as the host's terminal will do that.
fn terminal() -> nix::Result<(OwnedFd, OwnedFd)> {
    let pair = nix::pty::openpty(None, None)?;
    let mut settings = tcgetattr(&pair.slave)?;
    cfmakeraw(&mut settings);
    tcsetattr(&pair.slave, SetArg::TCSANOW, &settings)?;
    for end in [&pair.master, &pair.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    Ok((pair.master, pair.slave))
}
