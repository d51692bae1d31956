//! The emulator's view of a program that is not a well-behaved provider.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use qedr_emu_api::Violation;
use rdma_core_sys::kernel::*;

use crate::support::*;

#[track_caller]
fn assert_reports(violation: Violation, misdeed: impl FnOnce(&Context)) {
    let body = Body::new(|()| misdeed(&Context::open_index(0).unwrap()));
    let outcome = ours().call(&body, ());
    assert!(outcome.status.success(), "{outcome}");
    assert_eq!(outcome.stats.counters.violations, BTreeMap::from([(violation, 1)]));
    assert!(outcome.stderr.contains(&violation.to_string()), "{outcome}");
}

#[test]
fn a_load_from_the_doorbell_page_is_reported() {
    assert_reports(Violation::DoorbellNotAStore, |context| {
        // SAFETY: the emulator steps over the access.
        unsafe { (doorbell_page(context).start as *const u32).read_volatile() };
    });
}

#[test]
fn an_ioctl_for_another_driver_is_reported() {
    const RDMA_VERBS_IOCTL: u64 = 0xc018_1b01;
    assert_reports(Violation::WrongDriverId, |context| {
        let length = size_of::<ib_uverbs_ioctl_hdr>() as u16;
        let header = ib_uverbs_ioctl_hdr { length, driver_id: 1, ..Default::default() };
        // SAFETY: the context is alive, and the header says that nothing follows it.
        assert_eq!(unsafe { libc::ioctl((*context.raw()).cmd_fd, RDMA_VERBS_IOCTL, &header) }, -1);
    });
}

#[test]
fn a_ring_that_is_too_short_is_reported() {
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    #[repr(C)]
    struct Command(ib_uverbs_cmd_hdr, ib_uverbs_create_cq, qedr_create_cq_ureq);

    assert_reports(Violation::BadRing, |context| {
        let (mut ring, mut response) = (Box::new(Page([0; 4096])), [0_u64; 8]);
        let header = ib_uverbs_cmd_hdr {
            command: IB_USER_VERBS_CMD_CREATE_CQ,
            in_words: (size_of::<Command>() / 4) as u16,
            out_words: (size_of_val(&response) / 4) as u16,
        };
        let response = response.as_mut_ptr() as u64;
        let cq =
            ib_uverbs_create_cq { response, cqe: 1000, comp_channel: -1, ..Default::default() };
        let ring = qedr_create_cq_ureq { addr: ring.0.as_mut_ptr() as u64, len: 4096 };
        let command = Command(header, cq, ring);
        // SAFETY: the context is alive, and so is all that the command points to.
        let written = unsafe {
            libc::write((*context.raw()).cmd_fd, (&raw const command).cast(), size_of::<Command>())
        };
        assert_eq!(written, -1);
    });
}
