//! Kernels that the emulator has no option for: see `c/shim.c`.

use std::path::Path;

use crate::user::{User, install};

/// The emulator's option under which the shim sees every command.
pub const WRITE_ONLY: &str = "--kernel write-only";

pub fn user_with(change: &str) -> User {
    let mut user = User::new();
    install(&Path::new(env!("CARGO_MANIFEST_DIR")).join("install/c/shim.c"), &user.path(""));
    user.shell("cc -Wall -Wextra -Werror -shared -fPIC shim.c -o shim.so -ldl").succeeded();
    user.environment.extend([("LD_PRELOAD", user.path("shim.so")), ("SHIM", change.into())]);
    user
}
