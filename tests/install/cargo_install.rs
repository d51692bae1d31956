use std::fs;
use std::process::Command;

use qedr_tests::workspace_root;

use crate::enable::{default_provider, give_scratch_system};
use crate::packages::{assert_works, cargo};
use crate::user::{User, run};

#[test]
#[ignore = "builds the last commit from nothing, which takes minutes"]
fn cargo_install_gives_a_command_that_stands_alone() {
    let mut user = User::with_nothing_installed();
    let (clone, root) = (user.path("my clone"), user.path("my cargo"));
    run(Command::new("git").arg("clone").arg(workspace_root()).arg(&clone)).succeeded();
    let url = format!("file://{}", clone.display()).replace(' ', "%20");
    let mut install = cargo();
    // As outside the checkout, whose configuration set this variable for us.
    install.current_dir(user.path("")).env_remove("QEDR_RS_EMBED");
    run(install.args(["install", "--locked", "--git", &url, "qedr-rs", "--root"]).arg(&root))
        .succeeded();
    fs::remove_dir_all(clone).unwrap();

    user.bin = root.join("bin");
    assert_works(&user, &user.path("tmp"));
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    user.qedr_rs("enable").succeeded();
    assert_eq!(default_provider(&user), user.path("lib/qedr-rs-enabled/libqedr_rs.so"));
}
