//! The kernel's CQs behind one `ibv_cq`. We call each a *ring*. A CQ that has grown has several.
//!
//! The kernel names a CQ in its events by a number that the provider chooses, and libibverbs takes
//! that for the address of an `ibv_cq`. Every ring gets the same one. So the program gets every
//! ring's events for its one CQ, and acknowledges them there.

use qedr_hsi::CQE_BYTES;
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::*;

use crate::counts::tally::Tally;
use crate::growth::{KernelCq, Reservation};
use crate::hw::cq_ring::CqRing;
use crate::hw::pages::page_size;
use crate::kernel::raw;
use crate::os::error::{Error, Result, require};
use crate::os::memlock::MemlockShare;
use crate::queue::cq::{CompletionQueue, CqSetup, spare_slots};
use crate::verbs::context::OpenContext;
use crate::verbs::object::Object;
use crate::verbs::queues::{Cq, RingSettings};

/// Creates a ring that holds `depth`, and gives it to `adopt`. If either fails, the kernel has no
/// such ring. The ring's events name `header`, and `spare_memory` is charged for its spare slots.
///
/// # Safety
/// `header` outlives the ring, and so does the channel in `settings` unless it is NULL.
pub unsafe fn create_ring<R>(
    context: OpenContext,
    (header, spare_memory): (*mut ibv_cq, &MemlockShare),
    depth: u32,
    settings: RingSettings,
    tally: Option<Tally>,
    adopt: impl FnOnce(KernelCq) -> Result<R>,
) -> Result<R> {
    let RingSettings { channel, vector, pollers } = settings;
    let request = |cqe| ib_uverbs_create_cq {
        cqe,
        user_handle: header.expose_provenance() as u64,
        comp_vector: vector as u32,
        // SAFETY: the channel is live, and the field never changes.
        comp_channel: if channel.is_null() { -1 } else { unsafe { (*channel).fd } },
        ..Default::default()
    };
    let create = |memory: MemlockShare| {
        // The program gets as much as the stock provider's ring would hold.
        let depth = (CqRing::slots_for(depth + 1) - 1).min(context.max_cqe);
        let cqe = (depth + (memory.bytes() / CQE_BYTES) as u32).min(context.max_cqe);
        let ring = CqRing::new(cqe + 1)?;
        let pages = ring.pages();
        let driver = qedr_create_cq_ureq { addr: pages.address(), len: pages.bytes() as u64 };
        let created = raw::create_cq(context.device, request(cqe), driver)?;
        Ok((ring.slots() - 1 - depth, ring, memory, created.core.cq_handle, created.driver))
    };
    let has_shortcuts = context.has_shortcuts;
    let wanted = CqRing::slots_for(spare_slots(depth)) as usize * CQE_BYTES;
    // Spare slots are locked memory, and must not cost a program the CQ that stock would give it.
    let without_spare_slots = || create(MemlockShare::default());
    let (spare, ring, memory, handle, response) = match has_shortcuts {
        true => create(MemlockShare::take(wanted, page_size()))
            .or_else(|_: Error| without_spare_slots()),
        false => without_spare_slots(),
    }?;
    let (icid, has_channel) = (response.icid, !channel.is_null());
    let adopted = context.doorbell(response.db_offset, response.db_rec_addr).and_then(|doorbell| {
        let setup =
            CqSetup { ring, spare, icid, doorbell, has_channel, has_shortcuts, pollers, tally };
        adopt(KernelCq::new(CompletionQueue::new(setup)?, handle))
    });
    adopted
        .inspect(|_| spare_memory.absorb(memory))
        .or_else(|error| raw::destroy_cq(context.device, handle).and(Err(error)))
}

/// What a command takes for the CQ of a queue that has `reservation`.
pub fn ring_header(context: OpenContext, reservation: &Reservation) -> ibv_cq {
    ibv_cq { context: context.raw(), handle: reservation.handle, ..Default::default() }
}

/// Leaves only the first ring, for libibverbs to destroy.
pub fn destroy_added_rings(cq: Object<Cq>) -> Result<()> {
    let (context, header) = (OpenContext::of(cq), cq.public());
    // The kernel refuses a ring that is in use, but a CQ must not lose some rings and keep others.
    let is_in_use = cq.rings.has_grown() && cq.rings.has_queues();
    require(!is_in_use, Error { errno: libc::EBUSY, reason: "the CQ is in use" })?;
    cq.rings.give_up_added(|ring| {
        let reported = raw::destroy_cq(context.device, ring.handle)?;
        // libibverbs will wait until the acknowledgements equal the first ring's events. So this
        // ring's events come off them, which may take the counts below zero for a while.
        // SAFETY: the header is live, and its mutex guards the counts.
        unsafe {
            libc::pthread_mutex_lock(&raw mut (*header).mutex);
            (*header).comp_events_completed =
                (*header).comp_events_completed.wrapping_sub(reported.comp_events_reported);
            (*header).async_events_completed =
                (*header).async_events_completed.wrapping_sub(reported.async_events_reported);
            libc::pthread_mutex_unlock(&raw mut (*header).mutex);
        }
        Ok(())
    })
}
