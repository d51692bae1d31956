//! Our entry in libibverbs' configuration.
//!
//! The first provider to load wins a device. libibverbs takes the files in the directory's own
//! order, which nothing controls, but within a file it loads the last line first. So our line goes
//! after each `driver qedr`, which stays as the fallback.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};

const MARKER: &[u8] = b"# `qedr-rs disable` removes this line and the next.\n";
/// For a system without the stock provider.
const OWN_FILE: &str = "qedr-rs.driver";
/// Beside libibverbs, for a provider that did not come in a package.
pub const COPY_DIRECTORY: &str = "qedr-rs-enabled";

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

    /// The directory of the provider that [`DriverFiles::add`] named, or else that the user did.
    pub fn enabled_directory(&self) -> Option<PathBuf> {
        let added = self.files.iter().find_map(|(_, text)| {
            let mut pairs = lines(text).zip(lines(text).skip(1));
            pairs.find_map(|(line, next)| our_stem(next).filter(|_| is_marker(line)))
        });
        Some(added.or_else(|| Some(self.naming_ours().next()?.1))?.parent()?.into())
    }

    /// Each file that names some build of this provider, with that build's stem.
    pub fn naming_ours(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let files = self.files.iter();
        files.filter_map(|(path, text)| Some((path.as_path(), lines(text).find_map(our_stem)?)))
    }

    /// The files to which our entry belongs. If there is none, it needs a new one.
    fn needing_entry(&self) -> Vec<&(PathBuf, Vec<u8>)> {
        let is_rival = |line| driver_name(line) == Some(b"qedr") || our_stem(line).is_some();
        let files = self.files.iter();
        let mut chosen: Vec<_> = files.clone().filter(|(_, it)| lines(it).any(is_rival)).collect();
        if chosen.is_empty() {
            chosen.extend(files.filter(|(path, _)| path.ends_with(OWN_FILE)));
        }
        chosen
    }

    /// Fails if this user is not allowed to [`DriverFiles::add`].
    pub fn ensure_writable(&self) -> Result<()> {
        let mut paths = Vec::from_iter(self.needing_entry().into_iter().map(|(path, _)| path));
        paths.extend(paths.is_empty().then_some(&self.directory));
        paths.into_iter().try_for_each(|path| {
            access(path, AccessFlags::W_OK).map_err(io::Error::from).map_err(cannot_change(path))
        })
    }

    /// Puts the provider with this stem ahead of any other for these NICs. Returns the files it
    /// changed.
    pub fn add(&self, stem: &Path) -> Result<Vec<PathBuf>> {
        let chosen = self.needing_entry();
        if chosen.is_empty() {
            let path = self.directory.join(OWN_FILE);
            create(&path, &with_entry(b"", stem)).map_err(cannot_change(&path))?;
            return Ok(vec![path]);
        }
        for (path, text) in &chosen {
            rewrite(path, text, &with_entry(text, stem)).map_err(cannot_change(path))?;
        }
        Ok(chosen.into_iter().map(|(path, _)| path.clone()).collect())
    }

    /// Undoes [`DriverFiles::add`]. Returns the files it changed.
    pub fn remove(&self) -> Result<Vec<PathBuf>> {
        let mut changed = Vec::new();
        for (path, text) in &self.files {
            let original = without_entry(text);
            if original == *text {
                continue;
            }
            let is_our_file = original.is_empty() && path.ends_with(OWN_FILE);
            if is_our_file { fs::remove_file(path) } else { rewrite(path, text, &original) }
                .map_err(cannot_change(path))?;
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

/// Makes the whole file, or none.
fn create(path: &Path, text: &[u8]) -> io::Result<()> {
    let file = File::create_new(path)?;
    let written = file.set_permissions(Permissions::from_mode(0o644));
    written.and_then(|()| rewrite(path, b"", text)).inspect_err(|_| _ = fs::remove_file(path))
}

/// Changes the file from `old` to `new`, or leaves it as it was.
///
/// It is done in place, so that the file keeps its owner, label and links, and so that `disable`
/// needs no room on a full disk.
fn rewrite(path: &Path, old: &[u8], new: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let same = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let write = |text: &[u8]| {
        file.write_all_at(&text[same..], same as u64)?;
        file.set_len(text.len() as u64)?;
        // Some file systems report only now that they are full.
        file.sync_data()
    };
    write(new).inspect_err(|_| _ = write(old))
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn driver_name(line: &[u8]) -> Option<&[u8]> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    (words.next()? == b"driver").then(|| words.next())?
}

/// The stem in a line that names some build of this provider.
fn our_stem(line: &[u8]) -> Option<&Path> {
    let name = driver_name(line).filter(|name| name.ends_with(b"/libqedr_rs"))?;
    Some(Path::new(OsStr::from_bytes(name)))
}

/// Also the start of one, with which an earlier release on a full disk could end a file.
fn is_marker(line: &[u8]) -> bool {
    line.trim_ascii() == MARKER.trim_ascii()
        || line.starts_with(b"# `q") && MARKER.starts_with(line)
}

/// Whether `enable` wrote this `driver` line, or as much of it as the disk had room for.
fn is_added(line: &[u8], follows_marker: bool) -> bool {
    let is_cut_short = !line.ends_with(b"\n") && line.iter().zip(b"driver /").all(|(a, b)| a == b);
    match our_stem(line) {
        // A line that names the copy must go with the copy, even if it has lost its marker.
        Some(stem) => {
            follows_marker || stem.parent().is_some_and(|it| it.ends_with(COPY_DIRECTORY))
        }
        None => follows_marker && is_cut_short,
    }
}

/// The entry always starts with a newline, so that a last line without one can be restored.
fn with_entry(text: &[u8], stem: &Path) -> Vec<u8> {
    [text, b"\n", MARKER, b"driver ", stem.as_os_str().as_bytes(), b"\n"].concat()
}

fn without_entry(text: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    let (mut lacks_newline, mut follows_marker) = (false, false);
    for line in lines(text) {
        if is_marker(line) {
            lacks_newline |= kept.pop().is_some() && kept.last().is_some_and(|&last| last != b'\n');
        } else if !is_added(line, follows_marker) {
            kept.extend(std::mem::take(&mut lacks_newline).then_some(b'\n'));
            kept.extend(line);
        }
        follows_marker = is_marker(line);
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
    fn the_users_own_line_for_this_provider_is_kept() {
        let line = "driver /opt/mine/libqedr_rs";
        for text in [line, &format!("{line}\n"), &format!("{line}\ndriver qedr\n")] {
            assert_eq!(without_entry(&enabled(text)), text.as_bytes(), "{text:?}");
        }
        let edited = [enabled(""), line.into()].concat();
        assert_eq!(without_entry(&edited), line.as_bytes());
    }

    #[test]
    fn an_entry_that_was_cut_short_or_lost_its_marker_is_removed() {
        let (text, whole) = (b"driver qedr\n", enabled("driver qedr\n"));
        for length in text.len() + "\n# `q".len()..whole.len() {
            assert_eq!(without_entry(&whole[..length]), text, "{length}");
        }
        assert_eq!(without_entry(b"driver qedr\ndriver /lib/qedr-rs-enabled/libqedr_rs\n"), text);
    }

    #[test]
    fn lines_added_since_are_kept_apart() {
        for text in ["driver qedr\n", "driver qedr"] {
            let edited = [enabled(text), b"driver rxe\n".into()].concat();
            assert_eq!(without_entry(&edited), b"driver qedr\ndriver rxe\n");
        }
    }
}
