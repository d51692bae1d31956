//! Which users can read a path, and which can change what it leads to.

use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::{env, io};

use nix::unistd::{Group, User, geteuid};

const STICKY: u32 = 0o1000;

/// Only root's programs can go on as another user, as a daemon does.
pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Whether no other user can change `path` or put something in its place. Root is trusted. Parts
/// of the path that do not exist yet are passed over.
pub fn is_guarded(path: &Path) -> bool {
    // Whoever can change a user's home has the account anyway. Under sudo, HOME may not be root's.
    let home = env::home_dir().filter(|_| !is_root()).and_then(|home| home.canonicalize().ok());
    // In a user namespace, root's files seem to be nobody's.
    let trusted = [0, geteuid().as_raw(), fs::metadata("/").map_or(0, |top| top.uid())];
    all_parts(path, |part, found| {
        let has_other_writers =
            found.mode() & 0o002 != 0 || found.mode() & 0o020 != 0 && !is_own_group(found.gid());
        let guards_entries = found.is_dir() && found.mode() & STICKY != 0;
        home.as_ref().is_some_and(|home| home.starts_with(part))
            || trusted.contains(&found.uid()) && (guards_entries || !has_other_writers)
    })
}

/// Whether a library at `path` is safe to load, and stays readable if the program drops root.
pub fn suits_any_user(path: &Path) -> bool {
    is_guarded(path)
        && all_parts(path, |_, found| {
            found.mode() & if found.is_dir() { 0o001 } else { 0o004 } != 0
        })
}

/// Tries each file and directory on the way to `path`, with links resolved.
fn all_parts(path: &Path, holds: impl Fn(&Path, &Metadata) -> bool) -> bool {
    let resolved: Vec<_> = path.ancestors().filter_map(|part| part.canonicalize().ok()).collect();
    resolved.iter().flat_map(|part| part.ancestors()).all(|part| {
        part.metadata()
            .is_ok_and(|found| !found.is_dir() && !found.is_file() || holds(part, &found))
    })
}

/// Many systems give each user a group of the same name, and a umask that lets it write.
fn is_own_group(id: u32) -> bool {
    let (user, group) = (User::from_uid(geteuid()), Group::from_gid(id.into()));
    matches!((user, group), (Ok(Some(user)), Ok(Some(group))) if user.name == group.name)
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Lets everyone read all that is at and below `path`, and only its owner write, whatever the umask.
pub fn publish(path: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| publish(&entry?.path()))?;
        set_mode(path, 0o755)?;
    } else if kind.is_file() {
        set_mode(path, 0o644)?;
    }
    Ok(())
}
