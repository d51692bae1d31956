//! Completion queues and channels.

use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::handle::{Handle, check, check_errno, is_readable_within, offered};
use crate::library::verbs;
use crate::sys::*;
use crate::{Context, Pd};

#[derive(Clone)]
pub struct Channel(Arc<Handle<ibv_comp_channel>>);

#[derive(Clone)]
pub struct Cq {
    handle: Arc<Handle<ibv_cq>>,
    context: Context,
    is_extended: bool,
}

/// An `ibv_wc` that can be compared and printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Completion {
    pub id: u64,
    pub status: ibv_wc_status,
    pub opcode: ibv_wc_opcode,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// The immediate or the invalidated key, in host order.
    pub imm_or_key: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

fn in_host_order(imm_or_key: u32, flags: u32) -> u32 {
    if flags & IBV_WC_WITH_IMM == 0 { imm_or_key } else { u32::from_be(imm_or_key) }
}

impl From<&ibv_wc> for Completion {
    fn from(wc: &ibv_wc) -> Self {
        Self {
            id: wc.wr_id,
            status: wc.status,
            opcode: wc.opcode,
            vendor_err: wc.vendor_err,
            byte_len: wc.byte_len,
            // SAFETY: both members of the union are 32-bit integers.
            imm_or_key: in_host_order(unsafe { wc.__bindgen_anon_1.imm_data }, wc.wc_flags),
            qp_num: wc.qp_num,
            src_qp: wc.src_qp,
            flags: wc.wc_flags,
            pkey_index: wc.pkey_index,
            slid: wc.slid,
            sl: wc.sl,
            dlid_path_bits: wc.dlid_path_bits,
        }
    }
}

impl Completion {
    /// libibverbs' words for the status.
    pub fn status_text(&self) -> String {
        // SAFETY: the function gives a static string for any value.
        unsafe { CStr::from_ptr((verbs().ibv_wc_status_str)(self.status)) }.to_string_lossy().into()
    }

    /// # Safety
    /// `cq` must have been made with the standard flags and be positioned on a completion.
    unsafe fn read(cq: *mut ibv_cq_ex) -> Self {
        macro_rules! read {
            ($reader:ident) => {
                (*cq).$reader.expect(concat!("the CQ has no ", stringify!($reader)))(cq)
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            let flags = read!(read_wc_flags);
            Self {
                id: (*cq).wr_id,
                status: (*cq).status,
                opcode: read!(read_opcode),
                vendor_err: read!(read_vendor_err),
                byte_len: read!(read_byte_len),
                imm_or_key: in_host_order(read!(read_imm_data), flags),
                qp_num: read!(read_qp_num),
                src_qp: read!(read_src_qp),
                flags,
                pkey_index: 0,
                slid: read!(read_slid) as u16,
                sl: read!(read_sl),
                dlid_path_bits: read!(read_dlid_path_bits),
            }
        }
    }
}

impl Context {
    pub fn create_channel(&self) -> io::Result<Channel> {
        // SAFETY: the channel depends on this context alone.
        unsafe {
            let raw = (verbs().ibv_create_comp_channel)(self.raw());
            Handle::adopt(raw, verbs().ibv_destroy_comp_channel, self.clone()).map(Channel)
        }
    }

    pub fn create_cq(&self, depth: u32) -> io::Result<Cq> {
        self.create_cq_on(depth, None)
    }

    pub fn create_cq_on(&self, depth: u32, channel: Option<&Channel>) -> io::Result<Cq> {
        let events = channel.map_or(null_mut(), Channel::raw);
        // SAFETY: the CQ depends on this context and the channel.
        let handle = unsafe {
            let raw = (verbs().ibv_create_cq)(self.raw(), depth as c_int, null_mut(), events, 0);
            Handle::adopt(raw, verbs().ibv_destroy_cq, (channel.cloned(), self.clone()))
        }?;
        Ok(Cq { handle, context: self.clone(), is_extended: false })
    }

    /// Makes an extended CQ that reports the standard fields.
    pub fn create_cq_ex(&self, depth: u32, channel: Option<&Channel>) -> io::Result<Cq> {
        // SAFETY: nothing is changed.
        unsafe { self.create_cq_ex_with(depth, channel, None, |_| {}) }
    }

    /// As [`Context::create_cq_ex`], in a parent domain or with other attributes.
    ///
    /// # Safety
    /// `adjust` must leave the pointers alone. One thread at a time may use a single-threaded CQ.
    pub unsafe fn create_cq_ex_with(
        &self,
        depth: u32,
        channel: Option<&Channel>,
        parent: Option<&Pd>,
        adjust: impl FnOnce(&mut ibv_cq_init_attr_ex),
    ) -> io::Result<Cq> {
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: depth,
            channel: channel.map_or(null_mut(), Channel::raw),
            wc_flags: IBV_WC_STANDARD_FLAGS.into(),
            comp_mask: parent.map_or(0, |_| IBV_CQ_INIT_ATTR_MASK_PD),
            parent_domain: parent.map_or(null_mut(), Pd::raw),
            ..Default::default()
        };
        adjust(&mut attributes);
        let parents = (channel.cloned(), parent.cloned(), self.clone());
        // SAFETY: an extended CQ starts with an `ibv_cq`, and depends on `parents`.
        let handle = unsafe {
            let raw = offered((*self.extended()).create_cq_ex)?(self.raw(), &mut attributes);
            Handle::adopt(raw.cast(), verbs().ibv_destroy_cq, parents)
        }?;
        Ok(Cq { handle, context: self.clone(), is_extended: true })
    }
}

impl Channel {
    pub fn raw(&self) -> *mut ibv_comp_channel {
        self.0.raw()
    }

    /// Takes and acknowledges an event. Gives its CQ, or `None` if there is none in time.
    pub fn event(&self, timeout: Duration) -> io::Result<Option<*mut ibv_cq>> {
        let (mut cq, mut cq_context) = (null_mut(), null_mut());
        // SAFETY: the channel is open, and a CQ is not destroyed before its events are acknowledged.
        unsafe {
            if !is_readable_within((*self.raw()).fd, timeout)? {
                return Ok(None);
            }
            check_errno((verbs().ibv_get_cq_event)(self.raw(), &mut cq, &mut cq_context))?;
            (verbs().ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(cq))
    }
}

impl Cq {
    #[inline]
    pub fn raw(&self) -> *mut ibv_cq {
        self.handle.raw()
    }

    pub fn raw_ex(&self) -> Option<*mut ibv_cq_ex> {
        self.is_extended.then(|| self.raw().cast())
    }

    /// The depth that the provider granted.
    pub fn depth(&self) -> u32 {
        // SAFETY: the CQ is alive.
        unsafe { (*self.raw()).cqe as u32 }
    }

    pub fn resize(&self, depth: u32) -> io::Result<()> {
        // SAFETY: the CQ is alive.
        check(unsafe { (verbs().ibv_resize_cq)(self.raw(), depth as c_int) })
    }

    pub fn arm(&self, solicited_only: bool) -> io::Result<()> {
        let notify = offered(self.context.ops().req_notify_cq)?;
        // SAFETY: the CQ is alive.
        check(unsafe { notify(self.raw(), solicited_only.into()) })
    }

    /// One `ibv_poll_cq`, with no allocation.
    #[inline]
    pub fn poll_into(&self, out: &mut [ibv_wc]) -> io::Result<usize> {
        let poll = offered(self.context.ops().poll_cq)?;
        let room = out.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the CQ is alive and `out` has the room.
        let count = unsafe { poll(self.raw(), room, out.as_mut_ptr()) };
        count.try_into().map_err(|_| io::Error::from_raw_os_error(count))
    }

    /// One `ibv_poll_cq`. Fields that the provider does not write are zero.
    pub fn poll(&self, at_most: usize) -> io::Result<Vec<Completion>> {
        let mut out = vec![ibv_wc::default(); at_most];
        let count = self.poll_into(&mut out)?;
        Ok(out[..count].iter().map(Completion::from).collect())
    }

    /// One `ibv_start_poll` to `ibv_end_poll`, on an extended CQ, with no allocation.
    pub fn poll_each(
        &self,
        at_most: usize,
        mut visit: impl FnMut(Completion),
    ) -> io::Result<usize> {
        let cq = offered(self.raw_ex())?;
        let mut count = 0;
        // SAFETY: the CQ is alive; fields are read only after a successful start or step, and
        // only a successful start is ended.
        let last = unsafe {
            let (start, next) = (offered((*cq).start_poll)?, offered((*cq).next_poll)?);
            let end = offered((*cq).end_poll)?;
            let mut code = 0;
            while code == 0 && count < at_most {
                code = if count == 0 { start(cq, &mut Default::default()) } else { next(cq) };
                if code == 0 {
                    visit(Completion::read(cq));
                    count += 1;
                }
            }
            if count > 0 {
                end(cq);
            }
            code
        };
        check(if last == libc::ENOENT { 0 } else { last }).map(|()| count)
    }

    /// As [`Cq::poll_each`], collected.
    pub fn poll_ex(&self, at_most: usize) -> io::Result<Vec<Completion>> {
        let mut all = Vec::new();
        self.poll_each(at_most, |completion| all.push(completion))?;
        Ok(all)
    }

    /// Polls until there are `count` completions, whatever their statuses. It sleeps between polls,
    /// so it is no way to measure latency.
    pub fn wait(&self, count: usize, timeout: Duration) -> io::Result<Vec<Completion>> {
        let deadline = Instant::now() + timeout;
        let mut all = self.poll(count)?;
        while all.len() < count {
            if Instant::now() > deadline {
                let message = format!("{} of {count} completions came in {timeout:?}", all.len());
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            }
            // An emulated NIC needs the processor too.
            std::thread::sleep(Duration::from_micros(1));
            all.extend(self.poll(count - all.len())?);
        }
        Ok(all)
    }
}
