//! The kernel's CQs behind one `ibv_cq`. There are several once it has grown.
//!
//! Each is created in the program's header, because the kernel names a CQ in its events by that
//! address. So the program gets every ring's events for its one CQ, and acknowledges them there.

use std::ffi::c_int;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use crate::counts::tally::Tally;
use crate::growth::{KernelCq, Seat};
use crate::hw::cq_ring::CqRing;
use crate::kernel::{command, raw};
use crate::os::error::{Error, Result, require};
use crate::queue::cq::{CompletionQueue, CqSetup, spare_slots};
use crate::verbs::context::OpenContext;
use crate::verbs::object::Object;
use crate::verbs::queues::{Cq, RingSettings};

/// Creates a ring that holds `depth`, and gives it to `adopt`. If either fails, the kernel has no
/// such ring. The header's `handle` and `cqe` are left as they were.
///
/// # Safety
/// `header` is blank, or is a live CQ's that no other thread is resizing. The channel in `settings`
/// is NULL, or outlives the ring.
pub unsafe fn create_ring<R>(
    context: OpenContext,
    header: *mut ibv_cq,
    depth: u32,
    settings: RingSettings,
    tally: Option<Tally>,
    adopt: impl FnOnce(KernelCq) -> Result<R>,
) -> Result<R> {
    let RingSettings { channel, vector, pollers } = settings;
    let create = |spare: u32| {
        // The program gets as much as the stock provider's ring would hold.
        let depth = (CqRing::slots_for(depth + 1) - 1).min(context.max_cqe);
        let ring = CqRing::new((depth + spare).min(context.max_cqe) + 1)?;
        let (spare, pages) = ((ring.slots() - 1).min(context.max_cqe) - depth, ring.pages());
        let driver = qedr_create_cq_ureq { addr: pages.address(), len: pages.bytes() as u64 };
        let mut command = Command::<ib_uverbs_create_cq, _> { driver, ..Default::default() };
        let mut response = Response::<ib_uverbs_create_cq_resp, qedr_create_cq_uresp>::default();
        let (raw, cqe) = (context.raw(), (depth + spare) as c_int);
        // SAFETY: the caller vouches for the header and the channel. The handle is read back by
        // the thread that had it written.
        let handle = unsafe {
            let (handle, shown) = ((*header).handle, (*header).cqe);
            command!(ibv_cmd_create_cq(raw, cqe, channel, vector, header; command, response))?;
            (*header).cqe = shown;
            (&raw mut (*header).handle).replace(handle)
        };
        Ok((ring.slots() - 1 - depth, ring, handle, response.driver))
    };
    let stock_doorbells = context.stock_doorbells;
    // Spare slots are locked memory, and must not cost a program the CQ that stock would give it.
    let (spare, ring, handle, kernel) = match stock_doorbells {
        true => create(0),
        false => create(spare_slots(depth)).or_else(|_: Error| create(0)),
    }?;
    let (icid, has_channel) = (kernel.icid, !channel.is_null());
    let adopted = context.doorbell(kernel.db_offset, kernel.db_rec_addr).and_then(|doorbell| {
        let setup =
            CqSetup { ring, spare, icid, doorbell, has_channel, stock_doorbells, pollers, tally };
        adopt(KernelCq::new(CompletionQueue::new(setup)?, handle))
    });
    adopted.or_else(|error| raw::destroy_cq(context.device, handle).and(Err(error)))
}

/// What a command takes for the CQ of a queue that has `seat`.
pub fn ring_header(context: OpenContext, seat: &Seat) -> ibv_cq {
    ibv_cq { context: context.raw(), handle: seat.handle, ..Default::default() }
}

/// Leaves only the first ring, for libibverbs to destroy.
pub fn destroy_added_rings(cq: Object<Cq>) -> Result<()> {
    let (context, header) = (OpenContext::of(cq), cq.public());
    // The kernel refuses a ring that is in use, but a CQ must not lose some rings and keep others.
    let is_in_use = cq.rings.has_grown() && cq.rings.has_queues();
    require(!is_in_use, Error { errno: libc::EBUSY, reason: "the CQ is in use" })?;
    cq.rings.give_up_added(|ring| {
        let reported = raw::destroy_cq(context.device, ring.handle)?;
        // libibverbs waits until these counts equal the first ring's alone. They wrap.
        // SAFETY: the header is live, and its mutex guards the counts.
        unsafe {
            libc::pthread_mutex_lock(&raw mut (*header).mutex);
            let ibv_cq { comp_events_completed, async_events_completed, .. } = &mut *header;
            *comp_events_completed =
                comp_events_completed.wrapping_sub(reported.comp_events_reported);
            *async_events_completed =
                async_events_completed.wrapping_sub(reported.async_events_reported);
            libc::pthread_mutex_unlock(&raw mut (*header).mutex);
        }
        Ok(())
    })
}
