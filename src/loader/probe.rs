//! Measures libibverbs' private layouts, which have changed without a new ABI number.
//!
//! We have libibverbs make a context on no device, and watch where it puts things.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use rdma_core_sys::provider::{Device, Functions, QP_IS_EXTENDED, Qp};
use rdma_core_sys::verbs::{ibv_context, ibv_port_attr, ibv_qp_ex};

use super::ops::{OPS, Sign, ops};
use crate::kernel::OPS_SLOTS;
use crate::os::error::{Error, Result, require};

/// Well above the 696 bytes of release 65's `verbs_context`.
const CONTEXT_WORDS: usize = 512;
const UNKNOWN: Error = Error::unsupported("libibverbs has an unknown layout");

/// The measured fields of [`Library`](crate::kernel::Library).
pub struct Layout {
    pub context_offset: usize,
    pub qp_mask_offset: usize,
    pub ops: [usize; OPS_SLOTS],
}

/// # Safety
/// `library` must be the functions of a real libibverbs.
pub unsafe fn measure(library: &Functions) -> Result<Layout> {
    // The extra reference keeps libibverbs from trying to free the device.
    let mut device = Device { references: 1, ..Device::default() };
    let device = (&raw mut device).cast();
    // SAFETY: with descriptor -1 the context reaches no kernel. It is zeroed, larger than any
    // `verbs_context`, and ours to free.
    unsafe {
        let start = (library._verbs_init_and_alloc_context)(device, -1, CONTEXT_WORDS * 8, 0, 0);
        require(!start.is_null(), Error::OUT_OF_MEMORY)?;
        let layout = (|| {
            // An `ibv_context` starts with its device.
            let holds_device =
                |word: &usize| start.cast::<usize>().add(*word).read() == device.addr();
            let context_offset = 8 * (0..CONTEXT_WORDS / 2).find(holds_device).ok_or(UNKNOWN)?;
            let context = start.byte_add(context_offset).cast::<ibv_context>();
            let size = context.cast::<usize>().sub(1).read();
            require(size == context_offset + size_of::<ibv_context>(), UNKNOWN)?;
            let ops = place_ops(library, start, context)?;
            Ok(Layout { context_offset, qp_mask_offset: find_qp_mask(library)?, ops })
        })();
        (library.verbs_uninit_context)(start);
        libc::free(start);
        layout
    }
}

/// Stands in for any op. It shows that it was called by setting a field that nothing else uses here.
unsafe extern "C" fn marker(context: *mut ibv_context) -> c_int {
    // SAFETY: the two ops that get called both take the context first.
    unsafe { (*context).num_comp_vectors = 1 };
    0
}

extern "C" fn filler() -> c_int {
    0
}

/// Puts the marker in each slot in turn, and sees which op it became.
unsafe fn place_ops(
    library: &Functions,
    start: *mut c_void,
    context: *mut ibv_context,
) -> Result<[usize; OPS_SLOTS]> {
    let marker = marker as *const ();
    let (ops, mut slots) = (ops(), [None; OPS]);
    for slot in 0..OPS_SLOTS {
        let table: [_; OPS_SLOTS] =
            std::array::from_fn(|at| if at == slot { marker } else { filler as _ });
        // SAFETY: every op is now harmless, so not even closing the context changes it.
        unsafe {
            (library.verbs_set_ops)(start, table.as_ptr());
            let mut last_found = None;
            for (found, (_, sign)) in slots.iter_mut().zip(&ops) {
                (*context).num_comp_vectors = 0;
                let called = |_status| (*context).num_comp_vectors != 0;
                let shown = match *sign {
                    Sign::CopiedTo(at) => {
                        context.byte_offset(at).cast::<*const ()>().read() == marker
                    }
                    Sign::CalledByCloseDevice => called((library.ibv_close_device)(context)),
                    Sign::CalledByQueryPort => {
                        called((library.ibv_query_port)(context, 1, &mut ibv_port_attr::default()))
                    }
                    Sign::NextSlot => last_found.is_some_and(|last| last + 1 == slot),
                };
                if shown {
                    *found = Some(slot);
                }
                last_found = *found;
            }
        }
    }
    let mut table = [0; OPS_SLOTS];
    for (slot, (op, _)) in slots.into_iter().zip(ops) {
        *slot.and_then(|slot| table.get_mut(slot)).ok_or(UNKNOWN)? = op.expose_provenance();
    }
    Ok(table)
}

/// Sets the flag at each offset in turn, until libibverbs takes the QP for an extended one.
unsafe fn find_qp_mask(library: &Functions) -> Result<usize> {
    // The mask is followed by a pointer, which must fit too.
    let mut offsets = (offset_of!(ibv_qp_ex, wr_abort) + 8..size_of::<Qp>() - 16).step_by(4);
    let is_mask = |offset: &usize| {
        let mut qp = [0_u64; CONTEXT_WORDS];
        // SAFETY: the offset is inside the scratch QP, of which libibverbs reads only the mask.
        unsafe {
            qp.as_mut_ptr().byte_add(*offset).cast::<u32>().write(QP_IS_EXTENDED);
            !(library.ibv_qp_to_qp_ex)(qp.as_mut_ptr().cast()).is_null()
        }
    };
    offsets.find(is_mask).ok_or(UNKNOWN)
}
