//! `qedr-rs enable` and `qedr-rs disable`.

mod trial;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::trial::Trial;
use crate::driver_files::{COPY_DIRECTORY, DriverFiles, cannot_change};
use crate::libibverbs::Libibverbs;
use crate::libraries::{self, PROVIDER, PROVIDER_STEM};
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{access, emulation, helper, nic, output, passes, selftest, settings};

/// The provider of the .deb or the .rpm is named where it is, so that upgrades take effect. Any
/// other is copied: it may be in a place that its owner can rewrite and other users cannot read.
const PACKAGED: [&str; 2] = ["/usr/lib/qedr-rs", "/usr/lib64/qedr-rs"];

struct System {
    config_directory: PathBuf,
    copy_directory: PathBuf,
    _lock: Option<File>,
}

impl System {
    /// Waits for any other `enable` or `disable` to finish.
    fn lock(libibverbs: &Libibverbs) -> Result<Self> {
        let config_directory = libibverbs.config_directory.clone().with_context(|| {
            format!("cannot tell where {} keeps its configuration", libibverbs.path.display())
        })?;
        let copy_directory = libibverbs.path.with_file_name(COPY_DIRECTORY);
        let _lock = lock(&config_directory)
            .with_context(|| format!("cannot lock {}", config_directory.display()))?;
        Ok(Self { config_directory, copy_directory, _lock })
    }

    fn driver_files(&self) -> Result<DriverFiles> {
        DriverFiles::read(&self.config_directory)
    }

    /// Returns the stem of the links.
    fn install_provider(&self) -> Result<PathBuf> {
        if let Ok(path) = PROVIDER.find()
            && PACKAGED.iter().any(|place| path.parent() == Some(Path::new(place)))
        {
            return Ok(path.with_file_name(PROVIDER_STEM));
        }
        let directory = &self.copy_directory;
        ensure!(
            !directory.as_os_str().as_bytes().iter().any(u8::is_ascii_whitespace),
            "libibverbs' configuration cannot name {}, because of the space",
            directory.display()
        );
        let (contents, file) = (PROVIDER.contents()?, directory.join(PROVIDER.file_name));
        let copy = || {
            fs::create_dir(directory)?;
            fs::write(&file, contents)?;
            fs::set_permissions(directory, Permissions::from_mode(0o755))?;
            fs::set_permissions(&file, Permissions::from_mode(0o644))?;
            libraries::link_provider(directory)
        };
        copy().map_err(cannot_change(directory))
    }

    /// Returns the configuration files that it changed.
    fn restore(&self) -> Result<Vec<PathBuf>> {
        let changed = self.driver_files()?.remove()?;
        match fs::remove_dir_all(&self.copy_directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.map_err(cannot_change(&self.copy_directory))?,
        }
        Ok(changed)
    }
}

/// `None` if there is no such directory.
fn lock(directory: &Path) -> io::Result<Option<File>> {
    let file = match File::open(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    if file.try_lock().is_err() {
        let directory = directory.display();
        output::complain(format_args!(
            "qedr-rs: waiting for another process to unlock {directory}"
        ));
        file.lock()?;
    }
    Ok(Some(file))
}

pub fn enable(options: &selftest::Options) -> Result<Ending> {
    let libibverbs = Libibverbs::find()?;
    libibverbs.ensure_supported()?;
    let system = System::lock(&libibverbs)?;
    // After the lock, so that Ctrl-C can end the wait for it.
    let supervisor = Supervisor::new()?;
    // Before the self-test, so that nobody waits for it only to hear that they need sudo.
    system.driver_files()?.ensure_writable().context("not enabled")?;
    let mut trials = test_cards(&supervisor, options).context("not enabled")?;
    trials.iter().try_for_each(Trial::ensure_no_worse_than_stock)?;
    trials.iter().try_for_each(Trial::revoke_pass_if_failed).context("not enabled")?;

    system.restore()?;
    let attempt = || -> Result<_> {
        let changed = system.driver_files()?.add(&system.install_provider()?)?;
        Ok((changed, confirm(&supervisor)?))
    };
    let (changed, proof) = attempt().or_else(|error| {
        system.restore()?;
        Err(error.context("not enabled"))
    })?;
    trials.iter_mut().for_each(Trial::record_pass_if_earned);

    for file in changed {
        output::print(format_args!("Added qedr-rs to {}.\n", file.display()))?;
    }
    let shortcuts = match trials.is_empty() {
        true => NO_CARD.into(),
        false => Vec::from_iter(trials.iter().map(Trial::describe)).join("\n"),
    };
    output::print(format_args!(
        "{proof}\n\
         Programs that load this libibverbs use it from now on: {}.\n\
         Those that load another, such as conda's, need `eval \"$(qedr-rs env)\"`.\n\
         {shortcuts}\n\
         `qedr-rs disable` undoes this.\n",
        libibverbs.describe()
    ))?;
    Ok(Ending::SUCCESS)
}

const NO_CARD: &str = "There is no card to test, so no pass was recorded. A card without one gets \
                       no shortcuts: run `enable` again when it is installed.";

fn test_cards(supervisor: &Supervisor, options: &selftest::Options) -> Result<Vec<Trial>> {
    if !nic::exists() {
        ensure!(options.devices().is_empty(), "there is no FastLinQ RDMA device for --device");
        return Ok(Vec::new());
    }
    let session = Session::new(Provider::Ours, None)?;
    trial::run_all(supervisor, &served_nics(supervisor, &session, &[])?, options)
}

/// Checks who serves the NICs in a program with no settings; an emulated NIC stands in for none.
fn confirm(supervisor: &Supervisor) -> Result<String> {
    let has_nic = nic::exists();
    let emulate = (!has_nic).then(emulation::Options::default);
    let session = Session::new(Provider::Ours, emulate.as_ref())?;
    let nics = served_nics(supervisor, &session, &["RDMAV_DRIVERS", "IBV_DRIVERS"])?;
    let library = nics.first().and_then(|nic| nic.provider.as_ref());
    let library = library.context("there is no NIC to check on")?.display();
    let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
    let names =
        if has_nic { names.join(", ") } else { "an emulated NIC (no real one is here)".into() };
    Ok(format!("Checked: {library} serves {names}."))
}

/// The NICs as a program sees them that has none of our settings, nor the variables in `unset`.
/// Fails unless our provider serves them all.
fn served_nics(
    supervisor: &Supervisor,
    session: &Session,
    unset: &[&str],
) -> Result<Vec<nic::Nic>> {
    let mut survey = helper::command(session, "survey")?;
    for name in [settings::DOORBELLS, settings::DPM, settings::INLINE].iter().chain(unset) {
        survey.env_remove(name);
    }
    let nics: Vec<nic::Nic> = helper::ask(supervisor, &mut survey)?;
    nics.iter().try_for_each(|nic| nic.ensure_served_by(Provider::Ours))?;
    Ok(nics)
}

pub fn disable() -> Result<Ending> {
    let libibverbs = Libibverbs::find()?;
    let system = System::lock(&libibverbs)?;
    // No signal may end this between two steps of one change.
    let _signals_held = Supervisor::new()?;
    let changed = system.restore()?;
    let removed_passes = passes::remove_all();
    if changed.is_empty() {
        output::print(format_args!("qedr-rs was not enabled for {}.\n", libibverbs.describe()))?;
    }
    for file in changed {
        output::print(format_args!("Removed qedr-rs from {}.\n", file.display()))?;
    }
    match removed_passes {
        Ok(true) => output::print("Removed the passes of the self-test.\n")?,
        Ok(false) => {}
        // A user who is not root may disable a libibverbs of their own.
        Err(error) if !access::is_root() => {
            output::print(format_args!("The passes of the self-test stay: {error:#}.\n"))?;
        }
        Err(error) => return Err(error),
    }
    for (file, stem) in system.driver_files()?.naming_ours() {
        let (file, stem) = (file.display(), stem.display());
        output::print(format_args!("{file} still names {stem}, which `enable` did not add.\n"))?;
    }
    Ok(Ending::SUCCESS)
}
