//! Runs programs and test bodies under `qedr-rs run --emulate`, from the release build.
//!
//! ```no_run
//! use qedr_tests::Emulated;
//!
//! let outcome = Emulated::stock().run(["ibv_devinfo", "-v"]).passed();
//! assert!(outcome.stdout.contains("qedr0"));
//!
//! Emulated::ours().nics(2).flags(["--kernel", "no-dpm"]).test(|| {
//!     assert_eq!(qedr_client::device_names().unwrap(), ["qedr0", "qedr1"]);
//! });
//! ```

mod artefacts;
mod body;
pub mod ceph;
pub mod compile;
mod emulated;
mod habit;
pub mod loops;
mod outcome;
mod provider;
mod ring;
mod scripted;
mod stepping;
mod stock;
mod waiting;

pub use artefacts::{release_directory, storage_path, workspace_root};
pub use body::Body;
pub use emulated::{Emulated, QUIRKS, Running, unique_address};
pub use habit::Habit;
pub use outcome::Outcome;
pub use provider::Provider;
pub use ring::{CqRing, Cqe, doorbell_page, qp_info, recovery_record};
pub use scripted::{NO_MEMORY, ScriptedNic, Tally, nowhere};
pub use stepping::{instructions_of, provider_code, step_through, step_while};
pub use stock::unless_stock_crashes;
pub use waiting::{PATIENCE, wait_until};
