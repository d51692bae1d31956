//! What a program may do to its threads and libraries without dying of it.

use qedr_tests::release_directory;

use crate::leaks::measurable;
use crate::support::*;

const LIBRARIES: &[&str] = &["-pthread", "-libverbs", "-ldl"];

#[test]
fn a_thread_that_is_cancelled_in_a_control_verb_ends_and_leaks_nothing() {
    let program = compile("cancel.c", LIBRARIES);
    for kernel in [&["--kernel", "write-only"][..], &[]] {
        _ = measurable(ours()).flags(kernel).run([&program.path]).passed();
    }
}

#[test]
fn a_process_may_exit_from_inside_a_control_verb_and_clean_up() {
    let program = compile("exit_in_verb.c", LIBRARIES);
    for provider in Provider::BOTH {
        _ = on(provider).run([&program.path]).passed();
    }
}

#[test]
fn a_device_opens_after_the_provider_was_loaded_and_unloaded() {
    let (program, provider) =
        (compile("unload.c", LIBRARIES), release_directory().join("libqedr_rs.so"));
    _ = ours().run([program.path.as_ref(), provider.as_path()]).passed();
}

#[test]
fn a_thread_can_be_cancelled_while_it_waits_to_destroy_a_qp_or_a_cq() {
    let program = compile("cancel_wait.c", LIBRARIES);
    for provider in Provider::BOTH {
        _ = on(provider).run([&program.path]).passed();
    }
}

#[test]
fn a_busy_poller_can_be_cancelled_at_any_instruction_and_its_queues_destroyed() {
    let program = compile("cancel_poll.c", LIBRARIES);
    for provider in [Provider::Stock, Provider::Ours] {
        _ = uncounted(on(provider)).run([&program.path]).passed();
    }
}
