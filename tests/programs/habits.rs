//! The emulator does not change how a correct program behaves, and hides none of a program's bugs
//! from the tools that would find them.

use std::process::Command;
use std::sync::LazyLock;

use qedr_tests::compile::compile_as;
use qedr_tests::{Emulated, Outcome};

use crate::pair::assert_says;

static PLAIN: LazyLock<String> = LazyLock::new(|| build("plain", &[]));

fn build(name: &str, options: &[&str]) -> String {
    let options = [&["-g", "-libverbs"], options].concat();
    compile_as(&format!("habits-{name}"), Command::new("cc"), "habits.c", &options)
}

/// With the runtime as GCC links it, and as Clang does.
fn sanitized(kind: &str, static_runtime: &str) -> [String; 2] {
    let option = format!("-fsanitize={kind}");
    let in_program = [&option, static_runtime, "-rdynamic"];
    [build(kind, &[&option]), build(&format!("static-{kind}"), &in_program)]
}

fn run(command: &[&str]) -> Outcome {
    Emulated::ours().nics(2).run(command)
}

#[track_caller]
fn assert_finishes(command: &[&str]) -> Outcome {
    let outcome = run(command).passed();
    assert_says(&outcome, "finished\n");
    outcome
}

/// A tool that finds nothing prints nothing.
#[track_caller]
fn assert_clean(command: &[&str]) {
    let outcome = assert_finishes(command);
    assert!(outcome.stderr.is_empty(), "{outcome}");
}

/// The tool reports `bug`, in the program's function `place`, and fails the run.
#[track_caller]
fn assert_finds(command: &[&str], bug: &str, place: &str) {
    let outcome = run(command).ended_cleanly();
    assert!(!outcome.status.success(), "{outcome}");
    assert_says(&outcome, bug);
    assert_says(&outcome, &format!(" {place} "));
}

macro_rules! habits {
    ($($habit:ident),*) => {$(
        #[test]
        fn $habit() {
            assert_clean(&[&PLAIN, stringify!($habit)]);
        }
    )*};
}

habits!(small_thread, coroutine, handler_during_malloc, blocked_signals, own_fault_handlers);
habits!(fork_and_exec, verbs_in_child, descriptors, crowd, picks_its_gid, reads_sysfs);

#[test]
fn address_sanitizer() {
    for program in sanitized("address", "-static-libasan") {
        for habit in ["plain", "threads", "fork_and_exec", "reads_sysfs"] {
            assert_clean(&["env", "ASAN_OPTIONS=detect_leaks=1", &program, habit]);
        }
        assert_finds(&[&program, "use_after_free"], "heap-use-after-free", "use_after_free");
        assert_finds(&[&program, "leak"], "70 byte(s) leaked", "leak");
        assert_finds(&[&program, "null_pointer"], "SEGV on unknown address", "null_pointer");
    }
}

#[test]
fn thread_sanitizer() {
    for program in sanitized("thread", "-static-libtsan") {
        // GCC 12's runtime cannot start where addresses are very random.
        let with = |habit| ["setarch", "--addr-no-randomize", &program, habit];
        for habit in ["plain", "threads", "fork_and_exec", "verbs_in_child"] {
            assert_clean(&with(habit));
        }
        assert_finds(&with("data_race"), "data race", "count_and_post");
        assert_finds(&with("malloc_in_handler"), "signal-unsafe call", "allocate");
    }
}

#[test]
fn valgrind() {
    // libibverbs' own lists point into the middle of their entries.
    let leaks =
        ["--leak-check=full", "--errors-for-leak-kinds=definite", "--show-possibly-lost=no"];
    let with =
        |habit| [&["valgrind", "-q", "--error-exitcode=9"], &leaks[..], &[&PLAIN, habit]].concat();
    assert_clean(&with("plain"));
    assert_clean(&with("threads"));
    assert_finds(&with("use_after_free"), "Invalid write of size 1", "use_after_free");
    assert_finds(&with("leak"), "70 bytes in 10 blocks are definitely lost", "leak");
}

#[test]
fn valgrinds_profilers() {
    for tool in ["--tool=callgrind", "--tool=massif"] {
        assert_clean(&["valgrind", "-q", tool, &PLAIN, "plain"]);
    }
}

#[test]
fn gdb_passes_over_doorbells_and_stops_at_a_bad_pointer() {
    let gdb = |commands: &str, habit: &str| {
        let script = format!("gdb -nx -batch {commands} --args \"$0\" {habit}");
        run(&["sh", "-c", &script, &PLAIN]).passed()
    };
    let stepped = gdb("-ex 'tbreak transfer' -ex run -ex 'next 6' -ex continue", "plain");
    assert_says(&stepped, "transfer (from=");
    assert_says(&stepped, "exited normally");
    assert!(!stepped.stdout.contains("received signal"), "{stepped}");

    let crashed = gdb("-ex run -ex backtrace", "null_pointer");
    assert_says(&crashed, "received signal SIGSEGV");
    assert_says(&crashed, "#0  null_pointer ()");
}

#[test]
fn the_usual_commands_see_the_devices() {
    let script = "
        cat /sys/class/infiniband/qedr0/ports/1/gid_attrs/types/0
        echo /sys/class/infiniband/* /dev/infiniband/*
        ls -lR /sys/class/infiniband/ /dev/infiniband >/dev/null
        find /sys/class/infiniband/qedr1/ -name node_type
        grep -r 'RoCE v2' /sys/class/infiniband/qedr1/ports/1/gid_attrs/types/0
        test -c /dev/infiniband/rdma_cm
        cd /sys/class/infiniband/qedr0; cat fw_ver
        cd /sys/class; cat infiniband_verbs/uverbs1/ibdev
        /usr/bin/python3 -c 'import os; print(sorted(os.listdir(\"/sys/class/infiniband\")))'";
    let expected = "RoCE v2
/sys/class/infiniband/qedr0 /sys/class/infiniband/qedr1 \
/dev/infiniband/rdma_cm /dev/infiniband/uverbs0 /dev/infiniband/uverbs1
/sys/class/infiniband/qedr1/node_type
RoCE v2
8.59.1.0
qedr1
['qedr0', 'qedr1']
";
    for shell in ["sh", "bash"] {
        let outcome = run(&[shell, "-ec", script]);
        assert_eq!((&*outcome.stdout, &*outcome.stderr), (expected, ""), "{outcome}");
    }
}

#[test]
fn strict_fails_a_run_with_a_violation_and_no_other() {
    let strict = Emulated::ours().nics(2).flags(["--strict"]);
    assert_says(&strict.run([PLAIN.as_str(), "plain"]).passed(), "finished");

    let lenient = run(&[&PLAIN, "overrun_the_cq"]);
    assert_eq!(lenient.status.code(), Some(0), "{lenient}");
    for (script, code) in [("\"$0\" overrun_the_cq; true", 1), ("\"$0\" overrun_the_cq; exit 7", 7)]
    {
        let outcome = strict.run(["sh", "-c", script, &PLAIN]);
        assert_eq!(outcome.status.code(), Some(code), "{outcome}");
        assert_says(&outcome, "--strict: the NIC saw violations: 1 cq_overrun");
    }
}
