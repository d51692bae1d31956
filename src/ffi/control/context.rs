//! Opening a device, and the queries on it.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;

use qedr_hsi::{MAX_INLINE_IWARP, MAX_INLINE_ROCE, MAX_SGES};
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use super::{UNKNOWN_MASK, only_known, outcome};
use crate::dma::shuffle::Vector;
use crate::dma::{Pages, page_size};
use crate::error::{Error, Result};
use crate::ffi::loader::{Library, library};
use crate::ffi::{created, status};
use crate::log::{self, Level};
use crate::mmio::{Doorbell, DoorbellPage, Record, Register, TRANSFER_BYTES, Word};
use crate::queue::MAX_DEPTH;
use crate::queue::send::DpmOffer;
use crate::settings::Settings;

/// The firmware counts a ring's pages in 16 bits, and one slot stays free.
const MAX_CQ_DEPTH: u32 = 65535 * 128 - 1;

pub struct Context {
    device: RawFd,
    pub page: Arc<DoorbellPage>,
    pub iwarp: bool,
    pub stock_doorbells: bool,
    pub vector: Option<Vector>,
    pub dpm: DpmOffer,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_srq_wr: u32,
    pub max_cqe: u32,
    pub max_inline: u16,
}

/// Where the pointer to our [`Context`] is kept: just past libibverbs' part.
fn link(context: *mut ibv_context) -> *mut *mut Context {
    context.wrapping_add(1).cast()
}

impl Context {
    pub unsafe fn of<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: by the verb's contract `alloc_context` made it.
        unsafe { &**link(context) }
    }

    fn new(
        device: RawFd,
        iwarp: bool,
        kernel: &qedr_alloc_ucontext_resp,
        settings: Settings,
    ) -> Result<Self> {
        let offers = |flag| u32::from(kernel.dpm_flags) & flag != 0;
        let (ldpm_limit, transfer_bytes, edpm_limit) = match offers(QEDR_DPM_SIZES_SET) {
            true => (kernel.ldpm_limit_size, kernel.edpm_trans_size, kernel.edpm_limit_size),
            false => (QEDR_LDPM_MAX_SIZE as u16, QEDR_EDPM_TRANS_SIZE as u8, 0),
        };
        let edpm_limit = if edpm_limit == 0 { MAX_INLINE_ROCE as u16 } else { edpm_limit };
        // Our bursts have their fences at fixed places.
        let dpm = settings.dpm && usize::from(transfer_bytes).is_multiple_of(TRANSFER_BYTES);
        let edpm = !iwarp && offers(QEDR_DPM_TYPE_ROCE_ENHANCED);
        let ldpm =
            offers(if iwarp { QEDR_DPM_TYPE_IWARP_LEGACY } else { QEDR_DPM_TYPE_ROCE_LEGACY });
        let many_windows = kernel.wids_enabled != 0 && !settings.stock_doorbells;
        let windows = if many_windows { kernel.wid_count.into() } else { 1 };
        let pages = Pages::from_kernel(device, kernel.db_pa, kernel.db_size as usize)?;
        let depth = |kernel_limit: u32| kernel_limit.min(MAX_DEPTH.into());
        Ok(Self {
            device,
            page: DoorbellPage::new(pages, windows),
            iwarp,
            stock_doorbells: settings.stock_doorbells,
            vector: Vector::detect(),
            dpm: DpmOffer {
                edpm_limit: (dpm && edpm).then_some(edpm_limit),
                ldpm_limit: (dpm && ldpm).then_some(ldpm_limit),
                always_ack: offers(QEDR_DPM_TYPE_ROCE_EDPM_MODE),
            },
            max_send_wr: depth(kernel.max_send_wr),
            max_recv_wr: depth(kernel.max_recv_wr),
            max_srq_wr: depth(kernel.max_srq_wr),
            max_cqe: kernel.max_cqes.min(MAX_CQ_DEPTH),
            max_inline: if iwarp { MAX_INLINE_IWARP } else { MAX_INLINE_ROCE } as u16,
        })
    }

    /// The doorbell at `offset`, with the recovery record that the kernel offers under `key`.
    pub fn doorbell<W: Word>(&self, offset: u32, key: u64) -> Result<Doorbell<W>> {
        let record = match key {
            0 => Record::none(),
            key => Record::Mapped(Pages::from_kernel(self.device, key, page_size())?),
        };
        Ok(Doorbell::new(Register::new(&self.page, offset)?, record))
    }

    pub fn require_xrc(&self) -> Result<()> {
        Error::unsupported("iWARP has no XRC").unless(!self.iwarp)
    }
}

/// Returns the start of a `verbs_context`. It owns `fd` from here on, even if it fails.
pub unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut c_void {
    // SAFETY: libibverbs passes one of our devices. The allocation has room for the link.
    created("ibv_open_device", || unsafe {
        let library = library()?;
        let offset = library.layout.context_offset;
        let size = offset + size_of::<ibv_context>() + size_of::<*mut Context>();
        let start = (library._verbs_init_and_alloc_context)(device, fd, size, 0, RDMA_DRIVER_QEDR);
        Error::no_memory("out of memory").unless(!start.is_null())?;
        let ours = open(library, start, device, fd).inspect_err(|_| release(library, start))?;
        link(start.byte_add(offset).cast()).write(Box::into_raw(Box::new(ours)));
        (library.verbs_set_ops)(start, library.layout.ops_table().as_ptr());
        Ok(start)
    })
}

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
    // SAFETY: each buffer comes with its size, and the device is libibverbs' own.
    let iwarp = unsafe {
        let (command, response) = ((&raw mut command).cast(), (&raw mut response).cast());
        outcome(library.get_context(start, command, command_size, response, response_size))?;
        (*device).node_type == IBV_NODE_RNIC
    };
    let context = Context::new(fd, iwarp, &response.driver, settings)?;
    let offered = |limit: Option<u16>| if limit.is_some() { "on" } else { "off" };
    let (edpm, ldpm) = (offered(context.dpm.edpm_limit), offered(context.dpm.ldpm_limit));
    let (transport, abi) = (if iwarp { "iWARP" } else { "RoCE" }, library.abi);
    log::write(
        Level::Info,
        format_args!(
            "opened a device: {transport}, EDPM {edpm}, LDPM {ldpm}, libibverbs ABI {abi}"
        ),
    );
    Ok(context)
}

unsafe fn release(library: &Library, start: *mut c_void) {
    // SAFETY: libibverbs initialised it in memory from calloc, and it is not used again.
    unsafe {
        (library.verbs_uninit_context)(start);
        libc::free(start);
    }
}

pub unsafe extern "C" fn free_context(context: *mut ibv_context) {
    // SAFETY: the verb's contract.
    status("ibv_close_device", || unsafe {
        let library = library()?;
        drop(Box::from_raw(*link(context)));
        release(library, context.byte_sub(library.layout.context_offset).cast());
        Ok(())
    });
}

pub unsafe extern "C" fn query_device(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attributes: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the verb's contract. Even the shortest `attributes` holds `orig_attr`.
    status("ibv_query_device", || unsafe {
        only_known(input.as_ref().map_or(0, |input| input.comp_mask), 0, UNKNOWN_MASK)?;
        let mut response = ib_uverbs_ex_query_device_resp::default();
        let mut length = size_of_val(&response);
        command!(ibv_cmd_query_device_any(
            context,
            input,
            attributes,
            size,
            &mut response,
            &mut length
        ))?;

        let attributes = &mut *attributes.cast::<ibv_device_attr>();
        let [major, minor, revision, build] = (response.base.fw_ver as u32).to_be_bytes();
        let firmware = format!("{major}.{minor}.{revision}.{build}");
        for (place, byte) in attributes.fw_ver.iter_mut().zip(firmware.bytes()) {
            *place = byte as _;
        }
        // The kernel says 0 for the first, and one more than works for the second.
        attributes.max_srq_sge = MAX_SGES as c_int;
        attributes.max_cqe = Context::of(context).max_cqe as c_int;
        Ok(())
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    let mut command = Command::<ib_uverbs_query_port>::default();
    // SAFETY: the verb's contract.
    status("ibv_query_port", || unsafe {
        command!(ibv_cmd_query_port(context, port, attributes; command))
    })
}
