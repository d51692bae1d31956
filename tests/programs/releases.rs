//! One build of the provider, under several releases of libibverbs.

use std::fs;

use qedr_tests::{Emulated, Provider, unless_stock_crashes, workspace_root};

use crate::pair::searching;
use crate::utilities::rc_pingpong;

/// Each prefix has its own programs, which load its libibverbs and its stock provider.
#[test]
#[ignore = "needs the prefixes that `cargo xtask test --rdma-core 56,65` installs"]
fn other_releases() {
    let prefixes = fs::read_dir(workspace_root().join("target/rdma-core")).unwrap();
    let prefixes: Vec<_> = prefixes.map(|entry| entry.unwrap().path()).collect();
    assert!(!prefixes.is_empty(), "target/rdma-core is empty");
    for prefix in prefixes {
        let prefix = prefix.canonicalize().unwrap();
        for provider in Provider::BOTH {
            let emulated = searching(Emulated::new(provider), &prefix.join("bin"));
            let emulated = emulated.env("LD_DEBUG", "libs");
            let loaded = format!("calling init: {}", prefix.display());
            let mut options = vec![(64, ""), (4096, "-e")];
            options.extend((provider == Provider::Ours).then_some((64, "-N")));
            for (size, options) in options {
                unless_stock_crashes(|| {
                    let client = rc_pingpong(&emulated, size, options).client;
                    let is_libibverbs =
                        |line: &str| line.contains(&loaded) && line.ends_with("/libibverbs.so.1");
                    assert!(client.stderr.lines().any(is_libibverbs), "{client}");
                });
            }
        }
        println!("passed under {}", prefix.display());
    }
}
