//! Our entry in libibverbs' configuration.
//!
//! The first provider to load wins a device. libibverbs takes the files in the directory's own
//! order, which nothing controls, but within a file it loads the last line first. So our line goes
//! after each `driver qedr`, which stays as the fallback.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const MARKER: &[u8] = b"# `qedr-rs disable` removes this line and the next.\n";
/// For a system without the stock provider.
const OWN_FILE: &str = "qedr-rs.driver";

pub struct DriverFiles {
    directory: PathBuf,
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl DriverFiles {
    pub fn read(directory: &Path) -> Result<Self> {
        let read = || -> io::Result<_> {
            let entries = match fs::read_dir(directory) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries?,
            };
            let paths = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file());
            paths.map(|path| Ok((path.clone(), fs::read(path)?))).collect()
        };
        let files = read().with_context(|| format!("cannot read {}", directory.display()))?;
        Ok(Self { directory: directory.into(), files })
    }

    /// The directory of the provider that [`DriverFiles::add`] named.
    pub fn enabled_directory(&self) -> Option<PathBuf> {
        self.files.iter().find_map(|(_, text)| {
            let stem = lines(text).filter_map(driver_name).find(|name| is_ours(name))?;
            Some(Path::new(OsStr::from_bytes(stem)).parent()?.into())
        })
    }

    /// Puts the provider with this stem ahead of the stock one. Returns the files it changed.
    pub fn add(&self, stem: &Path) -> Result<Vec<PathBuf>> {
        let names_stock = |text| lines(text).any(|line| driver_name(line) == Some(b"qedr"));
        let mut files: Vec<_> =
            self.files.iter().filter(|(_, text)| names_stock(text)).cloned().collect();
        if files.is_empty() {
            files.push((self.directory.join(OWN_FILE), Vec::new()));
        }
        for (path, text) in &files {
            overwrite(path, &with_entry(text, stem))?;
        }
        Ok(files.into_iter().map(|(path, _)| path).collect())
    }

    /// Undoes [`DriverFiles::add`]. Returns the files it changed.
    pub fn remove(&self) -> Result<Vec<PathBuf>> {
        let mut changed = Vec::new();
        for (path, text) in &self.files {
            let original = without_entry(text);
            if original.is_empty() && path.ends_with(OWN_FILE) {
                fs::remove_file(path).map_err(cannot_change(path))?;
            } else if original != *text {
                overwrite(path, &original)?;
            } else {
                continue;
            }
            changed.push(path.clone());
        }
        Ok(changed)
    }
}

pub fn cannot_change(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        let advice = if is_denied { "; try again with sudo" } else { "" };
        anyhow::anyhow!("cannot change {}: {error}{advice}", path.display())
    }
}

/// In place, so that the file keeps its owner, label and position and is never empty.
fn overwrite(path: &Path, text: &[u8]) -> Result<()> {
    let write = || {
        let is_new = !path.exists();
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        if is_new {
            file.set_permissions(Permissions::from_mode(0o644))?;
        }
        file.write_all(text)?;
        file.set_len(text.len() as u64)
    };
    write().map_err(cannot_change(path))
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn driver_name(line: &[u8]) -> Option<&[u8]> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    (words.next()? == b"driver").then(|| words.next())?
}

fn is_ours(name: &[u8]) -> bool {
    name.ends_with(b"/libqedr_rs")
}

/// The entry always starts with a newline, so that a last line without one can be restored.
fn with_entry(text: &[u8], stem: &Path) -> Vec<u8> {
    [text, b"\n", MARKER, b"driver ", stem.as_os_str().as_bytes(), b"\n"].concat()
}

fn without_entry(text: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    let mut lacks_newline = false;
    for line in lines(text) {
        if line.trim_ascii() == MARKER.trim_ascii() {
            lacks_newline |= kept.pop().is_some() && kept.last().is_some_and(|&last| last != b'\n');
        } else if !driver_name(line).is_some_and(is_ours) {
            kept.extend(std::mem::take(&mut lacks_newline).then_some(b'\n'));
            kept.extend(line);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enabled(text: &str) -> Vec<u8> {
        with_entry(text.as_bytes(), Path::new("/lib/libqedr_rs"))
    }

    #[test]
    fn any_file_is_restored_exactly() {
        for text in ["", "\n", "driver qedr\n", "driver qedr", "\tdriver qedr\r\n\n\n", "# é\n "] {
            assert_eq!(without_entry(&enabled(text)), text.as_bytes(), "{text:?}");
        }
    }

    #[test]
    fn lines_added_since_are_kept_apart() {
        for text in ["driver qedr\n", "driver qedr"] {
            let edited = [enabled(text), b"driver rxe\n".into()].concat();
            assert_eq!(without_entry(&edited), b"driver qedr\ndriver rxe\n");
        }
    }
}
