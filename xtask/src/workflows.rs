//! Checking the GitHub Actions workflows.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::packages;

pub fn lint(sh: &Shell) -> Result<()> {
    // actionlint gives it each `run` step, if it is there.
    packages::install(sh, &["shellcheck"])?;
    let prefix = packages::install_conda(sh, "actionlint", &["actionlint"])?;
    let workflows = sh.read_dir(".github/workflows")?;
    Ok(cmd!(sh, "{prefix}/bin/actionlint {workflows...}").run()?)
}
