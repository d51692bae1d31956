//! The files of `--record` and `--pcap`, to which each process of an emulated run appends.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use qedr_emu_api::config::SPOOL_EXTENSION;

use crate::output;

pub struct Log {
    name: PathBuf,
    file: File,
    /// Takes the entries of processes that cannot open the file, as after they have dropped root.
    pub spool: PathBuf,
}

impl Log {
    /// `file` is what the user called `name`. The processes find it through `link`.
    pub fn new(name: &Path, mut file: File, header: &[u8], link: &Path) -> Result<Self> {
        file.write_all(header).with_context(|| format!("cannot write {}", name.display()))?;
        let spool = link.with_extension(SPOOL_EXTENSION);
        File::create(&spool)?;
        // A process's own standard output need not be ours.
        let target = if output::is_standard(name) { spool.clone() } else { path::absolute(name)? };
        symlink(target, link)?;
        Ok(Self { name: name.into(), file, spool })
    }

    pub fn add_spooled(&self) -> Result<()> {
        let copied = io::copy(&mut File::open(&self.spool)?, &mut &self.file);
        match copied {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            copied => copied.map(drop).context(format!("cannot write {}", self.name.display())),
        }
    }
}
