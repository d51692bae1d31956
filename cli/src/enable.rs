//! `qedr-rs enable` and `qedr-rs disable`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::driver_files::{DriverFiles, cannot_change};
use crate::libibverbs::Libibverbs;
use crate::libraries::{self, PROVIDER, PROVIDER_STEM};
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{emulation, helper, nic, output};

/// The provider of the .deb or the .rpm is named where it is, so that upgrades take effect. Any
/// other is copied: it may be in a place that its owner can rewrite and other users cannot read.
const PACKAGED: [&str; 2] = ["/usr/lib/qedr-rs", "/usr/lib64/qedr-rs"];

struct System {
    config_directory: PathBuf,
    copy_directory: PathBuf,
}

impl System {
    fn of(libibverbs: &Libibverbs) -> Result<Self> {
        let config_directory = libibverbs.config_directory.clone().with_context(|| {
            format!("cannot tell where {} keeps its configuration", libibverbs.path.display())
        })?;
        let copy_directory = libibverbs.path.with_file_name("qedr-rs-enabled");
        Ok(Self { config_directory, copy_directory })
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

pub fn enable() -> Result<Ending> {
    let supervisor = Supervisor::new()?;
    let libibverbs = Libibverbs::find()?;
    libibverbs.ensure_supported()?;
    let system = System::of(&libibverbs)?;
    system.restore()?;
    let attempt = || -> Result<_> {
        let changed = system.driver_files()?.add(&system.install_provider()?)?;
        Ok((changed, confirm(&supervisor)?))
    };
    let (changed, proof) = attempt().or_else(|error| {
        system.restore()?;
        Err(error.context("not enabled"))
    })?;
    for file in changed {
        output::print(format_args!("Added qedr-rs to {}.\n", file.display()))?;
    }
    output::print(format_args!(
        "{proof}\nPrograms started from now on use it. `qedr-rs disable` undoes this.\n"
    ))?;
    Ok(Ending::SUCCESS)
}

/// Checks who serves the NICs in a program with no settings; an emulated NIC stands in for none.
fn confirm(supervisor: &Supervisor) -> Result<String> {
    let has_nic = nic::exists();
    let emulate = (!has_nic).then(emulation::Options::default);
    let session = Session::new(Provider::Ours, emulate.as_ref())?;
    let mut survey = helper::command(&session, "survey")?;
    survey.env_remove("RDMAV_DRIVERS").env_remove("IBV_DRIVERS");
    let nics: Vec<nic::Nic> = helper::ask(supervisor, &mut survey)?;
    let Some(first) = nics.first() else { bail!("there is no NIC to check on") };
    for nic in &nics {
        nic.ensure_served_by(Provider::Ours)?;
    }
    let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
    let names =
        if has_nic { names.join(", ") } else { "an emulated NIC (no real one is here)".into() };
    Ok(format!("Checked: {} serves {names}.", first.provider.clone().unwrap_or_default().display()))
}

pub fn disable() -> Result<Ending> {
    let changed = System::of(&Libibverbs::find()?)?.restore()?;
    if changed.is_empty() {
        output::print("qedr-rs was not enabled.\n")?;
    }
    for file in changed {
        output::print(format_args!("Removed qedr-rs from {}.\n", file.display()))?;
    }
    Ok(Ending::SUCCESS)
}
