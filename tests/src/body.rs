//! Running part of a test under the emulator, by starting the same test again in a child process.
//!
//! The child runs the test from its top until it reaches the body that it was started for, so what
//! comes before a body must be repeatable.

use std::cell::Cell;
use std::ffi::OsStr;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::{env, fs, process, thread};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::emulated::Emulated;
use crate::outcome::Outcome;

/// Holds an [`Order`] as JSON, in the child.
const ORDER_VARIABLE: &str = "QEDR_TESTS_BODY";

#[derive(Serialize, Deserialize)]
struct Order {
    /// Which of the test's bodies to run, in the order they are declared.
    ordinal: usize,
    argument: serde_json::Value,
    result_file: PathBuf,
}

fn order() -> Option<Order> {
    Some(serde_json::from_str(&env::var(ORDER_VARIABLE).ok()?).expect("the parent's order"))
}

/// Code that [`Emulated::call`] can run any number of times. Declare it before the first call.
pub struct Body<A, T> {
    ordinal: usize,
    signature: PhantomData<fn(A) -> T>,
}

impl<A: DeserializeOwned, T: Serialize> Body<A, T> {
    /// In a child that was started for this body, runs it and exits.
    pub fn new(body: impl FnOnce(A) -> T) -> Self {
        thread_local!(static DECLARED: Cell<usize> = const { Cell::new(0) });
        let ordinal = DECLARED.replace(DECLARED.get() + 1);
        if let Some(order) = order().filter(|order| order.ordinal == ordinal) {
            let result = body(serde_json::from_value(order.argument).expect("the argument"));
            let json = serde_json::to_vec(&result).expect("the result as JSON");
            fs::write(order.result_file, json).expect("the result file");
            process::exit(0);
        }
        Self { ordinal, signature: PhantomData }
    }
}

impl Emulated {
    /// Runs `body` under the emulator and asserts that it [passed](Outcome::passed).
    #[track_caller]
    pub fn test(&self, body: impl FnOnce()) {
        let body = Body::new(|()| body());
        if order().is_none() {
            self.call(&body, ()).value();
        }
    }

    /// Runs `body` under the emulator.
    pub fn call<A: Serialize, T: DeserializeOwned>(
        &self,
        body: &Body<A, T>,
        argument: A,
    ) -> Outcome<T> {
        assert!(order().is_none(), "a body was declared after the test's first call");
        let result_file = NamedTempFile::new().expect("a temporary file");
        let order = Order {
            ordinal: body.ordinal,
            argument: serde_json::to_value(argument).expect("the argument as JSON"),
            result_file: result_file.path().to_owned(),
        };
        let order = serde_json::to_string(&order).expect("the order as JSON");

        let program = env::current_exe().expect("the test has a path");
        let thread = thread::current();
        let test = thread.name().expect("the test runner names each thread after its test");
        let arguments = ["--exact", test, "--include-ignored", "--nocapture"].map(OsStr::new);
        let command = [program.as_os_str()].into_iter().chain(arguments);
        let outcome = self.clone().env(ORDER_VARIABLE, order).run(command);

        let json = fs::read(result_file).expect("the result file");
        let returned = serde_json::from_slice(&json).ok();
        assert!(returned.is_some() || !outcome.status.success(), "the body never ran\n{outcome}");
        outcome.returning(returned)
    }
}
