//! Shared receive queues.

use std::io;
use std::sync::Arc;

use crate::handle::{Handle, check, offered};
use crate::library::verbs;
use crate::sys::*;
use crate::{Context, Cq, Pd, PostError, RecvList, RecvWr, Xrcd};

#[derive(Clone)]
pub struct Srq {
    handle: Arc<Handle<ibv_srq>>,
    context: Context,
    granted: ibv_srq_attr,
}

impl Pd {
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> io::Result<Srq> {
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the SRQ depends on this PD alone.
        let handle = unsafe {
            let raw = (verbs().ibv_create_srq)(self.raw(), &mut init);
            Handle::adopt(raw, verbs().ibv_destroy_srq, self.clone())
        }?;
        Ok(Srq { handle, context: self.context().clone(), granted: init.attr })
    }
}

impl Xrcd {
    pub fn create_srq(&self, pd: &Pd, cq: &Cq, max_wr: u32, max_sge: u32) -> io::Result<Srq> {
        let mut init = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr, max_sge, srq_limit: 0 },
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd: pd.raw(),
            xrcd: self.raw(),
            cq: cq.raw(),
            ..Default::default()
        };
        let context = self.context().clone();
        // SAFETY: the SRQ depends on the three objects that it is given.
        let handle = unsafe {
            let raw = offered((*context.extended()).create_srq_ex)?(context.raw(), &mut init);
            Handle::adopt(raw, verbs().ibv_destroy_srq, (self.clone(), pd.clone(), cq.clone()))
        }?;
        Ok(Srq { handle, context, granted: init.attr })
    }
}

impl Srq {
    #[inline]
    pub fn raw(&self) -> *mut ibv_srq {
        self.handle.raw()
    }

    /// The sizes written back at creation.
    pub fn granted(&self) -> ibv_srq_attr {
        self.granted
    }

    /// The number by which XRC senders name this SRQ.
    pub fn number(&self) -> io::Result<u32> {
        let mut number = 0;
        // SAFETY: the SRQ and its context are alive.
        check(unsafe {
            offered((*self.context.extended()).get_srq_num)?(self.raw(), &mut number)
        })?;
        Ok(number)
    }

    pub fn query(&self) -> io::Result<ibv_srq_attr> {
        let mut attributes = ibv_srq_attr::default();
        // SAFETY: the SRQ is alive.
        check(unsafe { (verbs().ibv_query_srq)(self.raw(), &mut attributes) })?;
        Ok(attributes)
    }

    pub fn modify(&self, mut attributes: ibv_srq_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the SRQ is alive.
        check(unsafe { (verbs().ibv_modify_srq)(self.raw(), &mut attributes, mask as i32) })
    }

    pub fn post(&self, requests: &[RecvWr]) -> Result<(), PostError> {
        self.post_list(&mut RecvList::new(requests))
    }

    #[inline]
    pub fn post_list(&self, list: &mut RecvList) -> Result<(), PostError> {
        let post = self.context.ops().post_srq_recv.expect("libibverbs fills every operation");
        // SAFETY: the SRQ is alive and the list is well formed.
        list.post(|first, bad| unsafe { post(self.raw(), first, bad) })
    }
}
