//! Opening a device, and the queries on it.
//!
//! An open device is a *context*, and every other object belongs to one. Opening gives the process
//! a *doorbell page* of its own: a piece of the NIC's memory, to which it stores to announce work
//! without a system call. The kernel's answer says where that page is, and what the NIC offers
//! (`qedr_alloc_ucontext`).

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::transmute;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicBool;

use qedr_counts::Name;
use qedr_hsi::{MAX_INLINE_IWARP, MAX_INLINE_ROCE, MAX_MESSAGE_BYTES, MAX_SGES};
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{
    self, Command, FIRST_ABI_WITH_FD_ARRAY, GetContext, GetContextWithFds, Response,
};
use rdma_core_sys::verbs::*;

use super::device;
use super::object::{Body, Object};
use super::outcome::{NULL_ARGUMENT, UNKNOWN_MASK, contain, only_known, refused, status};
use super::settings::{Doorbells, Settings};
use crate::counts::process as stats;
use crate::counts::tally::DeviceCounts;
use crate::hw::doorbell::{Doorbell, Register, TRANSFER_BYTES, Word};
use crate::hw::pages::{Pages, page_size};
use crate::hw::window::DoorbellPage;
use crate::kernel::{Library, command, library, raw, result_of};
use crate::os::cancellation;
use crate::os::error::{Error, Result, require};
use crate::os::heap::{Shared, try_box};
use crate::os::log::{self, Level};
use crate::queue::MAX_DEPTH;
use crate::queue::send::DpmLimits;
use crate::workarounds::gids::GidCache;

/// The firmware counts a ring's pages in 16 bits, and one slot stays free.
const MAX_CQ_DEPTH: u32 = 65535 * 128 - 1;

pub struct Context {
    pub(super) device: RawFd,
    name: Name,
    pub page: Shared<DoorbellPage>,
    pub iwarp: bool,
    pub has_shortcuts: bool,
    pub dpm: DpmLimits,
    pub edpm_always_acks: bool,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_srq_wr: u32,
    pub max_cqe: u32,
    pub max_inline: u16,
    /// Set for good once a region has an iova that is not its address. An SGE's address may then
    /// be one that only the NIC can translate, so the CPU must not read through it.
    pub has_translated_region: Shared<AtomicBool>,
    pub inlines_all: bool,
    pub gids: GidCache,
}

impl Context {
    fn new(
        device: RawFd,
        name: Name,
        iwarp: bool,
        kernel: &qedr_alloc_ucontext_resp,
        settings: Settings,
        has_shortcuts: bool,
    ) -> Result<Self> {
        let offers = |flag| u32::from(kernel.dpm_flags) & flag != 0;
        let (ldpm_limit, transfer_bytes, edpm_limit) = match offers(QEDR_DPM_SIZES_SET) {
            true => (kernel.ldpm_limit_size, kernel.edpm_trans_size, kernel.edpm_limit_size),
            false => (QEDR_LDPM_MAX_SIZE as u16, QEDR_EDPM_TRANS_SIZE as u8, 0),
        };
        let edpm_limit = if edpm_limit == 0 { MAX_INLINE_ROCE as u16 } else { edpm_limit };
        // A burst needs a fence every `transfer_bytes`, and ours come every `TRANSFER_BYTES`.
        let dpm = settings.dpm && usize::from(transfer_bytes).is_multiple_of(TRANSFER_BYTES);
        let edpm = !iwarp && offers(QEDR_DPM_TYPE_ROCE_ENHANCED);
        let ldpm =
            offers(if iwarp { QEDR_DPM_TYPE_IWARP_LEGACY } else { QEDR_DPM_TYPE_ROCE_LEGACY });
        let many_windows = kernel.wids_enabled != 0 && has_shortcuts;
        let windows = if many_windows { kernel.wid_count.into() } else { 1 };
        let pages = Pages::from_kernel(device, kernel.db_pa, kernel.db_size as usize)?;
        let depth = |kernel_limit: u32| kernel_limit.min(MAX_DEPTH.into());
        Ok(Self {
            device,
            name,
            page: DoorbellPage::new(pages, windows)?,
            iwarp,
            has_shortcuts,
            dpm: DpmLimits {
                edpm: (dpm && edpm).then_some(edpm_limit),
                ldpm: (dpm && ldpm).then_some(ldpm_limit),
            },
            edpm_always_acks: offers(QEDR_DPM_TYPE_ROCE_EDPM_MODE),
            max_send_wr: depth(kernel.max_send_wr),
            max_recv_wr: depth(kernel.max_recv_wr),
            max_srq_wr: depth(kernel.max_srq_wr),
            max_cqe: kernel.max_cqes.min(MAX_CQ_DEPTH),
            max_inline: if iwarp { MAX_INLINE_IWARP } else { MAX_INLINE_ROCE } as u16,
            has_translated_region: Shared::new(AtomicBool::new(false))?,
            inlines_all: settings.inlines_all,
            gids: GidCache::default(),
        })
    }

    /// The doorbell at `offset`, with the recovery record that the kernel offers under `key`.
    pub fn doorbell<W: Word>(&self, offset: u32, key: u64) -> Result<Doorbell<W>> {
        let record = (key != 0).then(|| Pages::from_kernel(self.device, key, page_size()));
        Doorbell::new(Register::new(&self.page, offset)?, record.transpose()?)
    }

    /// Where this device's queues are counted, if the user wants counts.
    pub fn counts(&self) -> Option<DeviceCounts> {
        stats::device(&self.name)
    }

    pub fn require_xrc(&self) -> Result<()> {
        require(!self.iwarp, Error::unsupported("iWARP has no XRC"))
    }
}

/// A context, as an entry point receives it: one that [`alloc_context`] made, and open for `'a`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct OpenContext<'a>(*mut ibv_context, PhantomData<&'a Context>);

/// Where the pointer to our [`Context`] is kept: just past libibverbs' part.
fn link(context: *mut ibv_context) -> *mut *mut Context {
    context.wrapping_add(1).cast()
}

impl<'a> OpenContext<'a> {
    /// A program closes a context only after it is done with the context's objects.
    pub fn of<B: Body>(object: Object<'a, B>) -> Self {
        Self(object.context(), PhantomData)
    }

    pub fn raw(self) -> *mut ibv_context {
        self.0
    }

    pub fn port(self, number: u8) -> Result<ibv_port_attr> {
        // Later releases have a longer struct.
        let mut attributes = [ibv_port_attr::default(); 2];
        let (room, mut command) =
            (attributes.as_mut_ptr(), Command::<ib_uverbs_query_port>::default());
        // SAFETY: the context is open, and the attributes have room.
        unsafe { command!(ibv_cmd_query_port(self.0, number, room; command)) }?;
        Ok(attributes[0])
    }
}

impl Deref for OpenContext<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        // SAFETY: `alloc_context` wrote the link, and only closing the context frees its target.
        unsafe { &**link(self.0) }
    }
}

/// Returns the start of a `verbs_context`. It owns `fd` from here on, even if it fails.
///
/// # Safety
/// `device` is one of ours, and `fd` is open on it.
pub unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut c_void {
    // `created` would allow a cancellation here, which would leak the descriptor.
    let opened = contain(|| {
        let library = library()?;
        let (functions, offset) = (&library.functions, library.context_offset);
        let size = offset + size_of::<ibv_context>() + size_of::<*mut Context>();
        // SAFETY: the allocation has the measured layout and room for the link, and the table has
        // each verb in its measured slot.
        unsafe {
            let start =
                (functions._verbs_init_and_alloc_context)(device, fd, size, 0, RDMA_DRIVER_QEDR);
            require(!start.is_null(), Error::OUT_OF_MEMORY)?;
            let opened = open(library, start, device, fd);
            let ours = opened.and_then(try_box).inspect_err(|_| release(library, start))?;
            link(start.byte_add(offset).cast()).write(Box::into_raw(ours));
            (functions.verbs_set_ops)(start, library.ops.as_ptr().cast());
            Ok(start)
        }
    });
    opened.inspect_err(|error| _ = refused("ibv_open_device", *error)).unwrap_or(ptr::null_mut())
}

/// # Safety
/// `start` is a `verbs_context` that libibverbs has initialised on `fd`, for our `device`.
unsafe fn open(
    library: &Library,
    start: *mut c_void,
    device: *mut ibv_device,
    fd: RawFd,
) -> Result<Context> {
    let settings = Settings::from_environment()?;
    let mut command = Command::<ib_uverbs_get_context, qedr_alloc_ucontext_req>::default();
    let mut response = Response::<ib_uverbs_get_context_resp, qedr_alloc_ucontext_resp>::default();
    command.driver.context_flags =
        QEDR_ALLOC_UCTX_EDPM_MODE | QEDR_ALLOC_UCTX_DB_REC | QEDR_SUPPORT_DPM_SIZES;
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: each buffer comes with its size, and the ABI number tells the signature.
    result_of(unsafe {
        let (command, response) = ((&raw mut command).cast(), (&raw mut response).cast());
        if library.abi < FIRST_ABI_WITH_FD_ARRAY {
            (library.get_context)(start, command, command_size, response, response_size)
        } else {
            let get_context = transmute::<GetContext, GetContextWithFds>(library.get_context);
            get_context(start, command, command_size, ptr::null_mut(), response, response_size)
        }
    })?;
    // SAFETY: the device is live, and these fields never change.
    let (name, iwarp) = unsafe { ((*device).name, (*device).node_type == IBV_NODE_RNIC) };
    let name = name.map(|letter| letter.to_ne_bytes()[0]);
    let opened = start.wrapping_byte_add(library.context_offset).cast();
    let has_shortcuts = match settings.doorbells {
        Doorbells::Fast => true,
        Doorbells::Stock => false,
        // The self-test needs RoCE, and so says nothing of the same card's iWARP.
        // SAFETY: the kernel has just opened the context.
        Doorbells::Default => !iwarp && unsafe { device::has_passed(opened) },
    };
    let context = Context::new(fd, name, iwarp, &response.driver, settings, has_shortcuts)?;
    // Only an `ioctl` fills in `core_support`, so a recent kernel need not be asked.
    // SAFETY: the device is one of ours, and the command has just written the field, if anything did.
    let core_support = unsafe { (*device.cast::<provider::Device>()).core_support };
    if core_support == 0 && raw::lacks_ioctls(fd) {
        cancellation::note_that_commands_are_writes();
    }
    // This starts the process's counts, so that it has some even if it never creates a queue.
    context.counts();
    let offered = |limit: Option<u16>| if limit.is_some() { "on" } else { "off" };
    let (edpm, ldpm) = (offered(context.dpm.edpm), offered(context.dpm.ldpm));
    let shortcuts = if has_shortcuts { "on" } else { "off" };
    let (transport, abi) = (if iwarp { "iWARP" } else { "RoCE" }, library.abi);
    log::write(
        Level::Info,
        format_args!(
            "opened a device: {transport}, EDPM {edpm}, LDPM {ldpm}, libibverbs ABI {abi}, \
             shortcuts {shortcuts}"
        ),
    );
    Ok(context)
}

/// # Safety
/// `start` came from `_verbs_init_and_alloc_context`, and is not used again.
unsafe fn release(library: &Library, start: *mut c_void) {
    // SAFETY: libibverbs initialised it, in memory from calloc.
    unsafe {
        (library.functions.verbs_uninit_context)(start);
        libc::free(start);
    }
}

/// # Safety
/// The context is not used again.
pub unsafe extern "C" fn free_context(context: OpenContext) {
    // `status` would allow a cancellation here, and a device that is half closed cannot be closed again.
    let _ = contain(|| {
        let library = library()?;
        // SAFETY: this undoes `alloc_context`, once.
        unsafe {
            drop(Box::from_raw(*link(context.0)));
            release(library, context.0.byte_sub(library.context_offset).cast());
        }
        Ok(())
    });
}

/// # Safety
/// `attributes` has `size` bytes, which is at least its `orig_attr`.
pub unsafe extern "C" fn query_device(
    context: OpenContext,
    input: Option<&ibv_query_device_ex_input>,
    attributes: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    status("ibv_query_device", || {
        only_known(input.map_or(0, |input| input.comp_mask), 0, UNKNOWN_MASK)?;
        let input = input.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the context is open, and the caller vouches for the attributes.
        let attributes = unsafe {
            device::describe(context.0, input, attributes, size)?;
            &mut (*attributes).orig_attr
        };
        // The kernel leaves `max_srq_sge` at 0 (`qedr_set_device_attr`). A CQ of its `max_cqe` would
        // have one page more than the firmware can count.
        attributes.max_srq_sge = MAX_SGES as c_int;
        attributes.max_cqe = context.max_cqe as c_int;
        Ok(())
    })
}

/// # Safety
/// `attributes` is NULL, or as long as this libibverbs' `ibv_port_attr`.
pub unsafe extern "C" fn query_port(
    context: OpenContext,
    port: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    status("ibv_query_port", || {
        require(!attributes.is_null(), NULL_ARGUMENT)?;
        let mut command = Command::<ib_uverbs_query_port>::default();
        // SAFETY: the context is open, and the attributes have room.
        unsafe {
            command!(ibv_cmd_query_port(context.0, port, attributes; command))?;
            // The kernel says one byte more than a request can hold.
            (*attributes).max_msg_sz = (*attributes).max_msg_sz.min(MAX_MESSAGE_BYTES);
        }
        Ok(())
    })
}
