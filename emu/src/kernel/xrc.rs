//! XRC domains, and opening the receiving QPs in them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config::KernelLimit;
use rdma_core_sys::kernel::*;

use super::caller::{Caller, require};
use crate::driver::{Domain, Kind};

impl Caller<'_> {
    pub(super) fn open_xrcd(
        &mut self,
        request: ib_uverbs_open_xrcd,
    ) -> Result<ib_uverbs_open_xrcd_resp> {
        require(!self.device().iwarp && !self.device().has(KernelLimit::NoXrc), Errno::EOPNOTSUPP)?;
        let file = match request.fd as i32 {
            -1 => None,
            descriptor => {
                Some(fs::metadata(format!("/proc/self/fd/{descriptor}")).or(Err(Errno::EBADF))?)
            }
        };
        let file = file.map(|file| (file.dev(), file.ino()));
        let has = |flag: i32| request.oflags as i32 & flag != 0;
        let domains = &mut self.driver().xrcds;
        let id = match domains.iter().find(|(_, domain)| file.is_some() && domain.file == file) {
            Some(_) if has(libc::O_EXCL) => return Err(Errno::EINVAL),
            Some((id, _)) => id,
            None if file.is_some() && !has(libc::O_CREAT) => return Err(Errno::EAGAIN),
            None => domains.insert(Domain { file, handles: 0, targets: Default::default() }),
        };
        domains[id].handles += 1;
        let xrcd_handle = self.add(Kind::Xrcd(id as u32), vec![]);
        Ok(ib_uverbs_open_xrcd_resp { xrcd_handle, ..Default::default() })
    }

    pub(super) fn release_xrcd(&mut self, id: u32) {
        let domains = &mut self.driver().xrcds;
        domains[id as usize].handles -= 1;
        if domains[id as usize].handles == 0 {
            domains.remove(id as usize);
        }
    }

    pub(super) fn open_qp(
        &mut self,
        request: ib_uverbs_open_qp,
    ) -> Result<ib_uverbs_create_qp_resp> {
        let ib_uverbs_open_qp { pd_handle: xrcd_handle, qpn, qp_type, user_handle, .. } = request;
        let (domain, icid) = (self.xrcd(xrcd_handle)?, qpn as u16);
        require(
            u32::from(qp_type) == IB_UVERBS_QPT_XRC_TGT && self.nic().qp_number(icid) == qpn,
            Errno::EINVAL,
        )?;
        let id = *self.driver().xrcds[domain as usize].targets.get(&icid).ok_or(Errno::EINVAL)?;
        self.driver().qps[id].handles += 1;
        let qp_handle = self.add_with_events(Kind::Qp(id), vec![xrcd_handle], user_handle, None);
        Ok(ib_uverbs_create_qp_resp { qp_handle, qpn, ..Default::default() })
    }
}
