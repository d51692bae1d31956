//! Commands in the form that `RDMA_VERBS_IOCTL` takes: a method of an object, with attributes.

use std::mem::offset_of;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Violation;
use rdma_core_sys::kernel::*;
use zerocopy::FromBytes;

use super::caller::{Buffer, Caller, DriverData, require};
use super::device::PORT;
use super::objects::NO_HANDLE;
use super::write::{self, Arguments};
use crate::process::memory::{self, PAGE_BYTES};
use crate::process::plain::{self, Attribute};

pub const REQUEST: u32 =
    nix::request_code_readwrite!(RDMA_IOCTL_MAGIC, 1, size_of::<ib_uverbs_ioctl_hdr>()) as u32;

struct Attributes {
    address: u64,
    list: Vec<Attribute>,
}

type Method = fn(&mut Caller, &Attributes) -> Result<()>;

pub fn run(caller: &mut Caller, address: u64) -> Result<()> {
    const HEADER_BYTES: usize = size_of::<ib_uverbs_ioctl_hdr>();
    let header: ib_uverbs_ioctl_hdr = plain::parse(&memory::bytes(address, HEADER_BYTES)?);
    let (length, list_bytes) =
        (usize::from(header.length), usize::from(header.num_attrs) * size_of::<Attribute>());
    require(length == HEADER_BYTES + list_bytes && length <= PAGE_BYTES as usize, Errno::EINVAL)?;
    if header.driver_id != RDMA_DRIVER_QEDR {
        caller.violation(Violation::WrongDriverId, format_args!("it is {}", header.driver_id));
        return Err(Errno::EINVAL);
    }
    let (method, last_id) =
        find(header.object_id.into(), header.method_id.into()).ok_or(Errno::EPROTONOSUPPORT)?;
    let address = address + HEADER_BYTES as u64;
    let list: Vec<Attribute> = memory::bytes(address, list_bytes)?
        .chunks(size_of::<Attribute>())
        .map(plain::parse)
        .collect();
    let is_understood = |attribute: &Attribute| {
        let id = u32::from(attribute.id);
        id <= last_id
            || [UVERBS_ATTR_UHW_IN, UVERBS_ATTR_UHW_OUT].contains(&id)
            || u32::from(attribute.flags) & UVERBS_ATTR_F_MANDATORY == 0
    };
    require(list.iter().all(is_understood), Errno::EPROTONOSUPPORT)?;
    method(caller, &Attributes { address, list })
}

/// A method, and the highest id of an attribute that Linux 6.1 knows for it.
fn find(object: u32, method: u32) -> Option<(Method, u32)> {
    Some(match (object, method) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => (invoke_write, UVERBS_ATTR_WRITE_CMD),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT) => {
            (get_context, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT)
        }
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT) => {
            (query_port, UVERBS_ATTR_QUERY_PORT_RESP)
        }
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => {
            (query_gid, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY)
        }
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => {
            (query_gid_table, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)
        }
        (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
            (open_async_events, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)
        }
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE) => (create_cq, UVERBS_ATTR_CREATE_CQ_EVENT_FD),
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE) => {
            (create_qp, UVERBS_ATTR_CREATE_QP_RESP_QP_NUM)
        }
        (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE) => {
            (create_srq, UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM)
        }
        _ => (find_destroy(object, method)?, DESTROY_RESPONSE),
    })
}

/// Every method that destroys an object numbers its attributes alike.
const DESTROY_HANDLE: u32 = UVERBS_ATTR_DESTROY_CQ_HANDLE;
const DESTROY_RESPONSE: u32 = UVERBS_ATTR_DESTROY_CQ_RESP;

fn find_destroy(object: u32, method: u32) -> Option<Method> {
    Some(match (object, method) {
        (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY) => {
            |caller, given| caller.destroy(Caller::pd, given.number(DESTROY_HANDLE)?).map(drop)
        }
        (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY) => {
            |caller, given| caller.destroy(Caller::mr, given.number(DESTROY_HANDLE)?).map(drop)
        }
        (UVERBS_OBJECT_XRCD, UVERBS_METHOD_XRCD_DESTROY) => {
            |caller, given| caller.destroy(Caller::xrcd, given.number(DESTROY_HANDLE)?).map(drop)
        }
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY) => |caller, given| {
            given.buffer(DESTROY_RESPONSE).put(&caller.destroy_cq(given.number(DESTROY_HANDLE)?)?)
        },
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY) => |caller, given| {
            let reported = caller.destroy(Caller::qp, given.number(DESTROY_HANDLE)?)?;
            given.buffer(DESTROY_RESPONSE).put(&reported.others)
        },
        (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY) => |caller, given| {
            let reported = caller.destroy(Caller::srq, given.number(DESTROY_HANDLE)?)?;
            given.buffer(DESTROY_RESPONSE).put(&reported.others)
        },
        _ => return None,
    })
}

impl Attributes {
    fn position(&self, id: u32) -> Result<usize> {
        self.list.iter().position(|attribute| u32::from(attribute.id) == id).ok_or(Errno::EINVAL)
    }

    fn get(&self, id: u32) -> Result<Attribute> {
        self.position(id).map(|index| self.list[index])
    }

    fn wide(&self, id: u32) -> Result<u64> {
        self.get(id).map(|attribute| attribute.data)
    }

    /// A handle, a descriptor or a 32-bit value.
    fn number(&self, id: u32) -> Result<u32> {
        self.wide(id).map(|data| data as u32)
    }

    /// Empty if the attribute is missing.
    fn bytes(&self, id: u32) -> Result<Vec<u8>> {
        let Attribute { length, data, .. } = self.get(id).unwrap_or_default();
        match data.to_ne_bytes().get(..length.into()) {
            Some(inline) => Ok(inline.into()),
            None => memory::bytes(data, length.into()),
        }
    }

    fn structure<T: FromBytes>(&self, id: u32) -> Result<T> {
        self.bytes(id).map(|bytes| plain::parse(&bytes))
    }

    /// Has no room if the attribute is missing.
    fn buffer(&self, id: u32) -> Buffer {
        let Attribute { length, data, .. } = self.get(id).unwrap_or_default();
        Buffer { address: data, length: length.into() }
    }

    /// A new handle or descriptor goes in the attribute itself.
    fn give(&self, id: u32, handle: u32) -> Result<()> {
        let offset = self.position(id)? * size_of::<Attribute>() + offset_of!(Attribute, data);
        memory::store(self.address + offset as u64, u64::from(handle).to_ne_bytes())
    }

    fn driver_data(&self) -> Result<DriverData> {
        Ok(DriverData {
            request: self.bytes(UVERBS_ATTR_UHW_IN)?,
            response: self.buffer(UVERBS_ATTR_UHW_OUT),
        })
    }
}

fn invoke_write(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let (request, response) =
        (&given.bytes(UVERBS_ATTR_CORE_IN)?, given.buffer(UVERBS_ATTR_CORE_OUT));
    // libibverbs sends an empty command to see whether this method exists.
    require(!request.is_empty(), Errno::ENOSPC)?;
    let arguments = Arguments::Apart { request, response, data: given.driver_data()? };
    write::invoke(caller, given.number(UVERBS_ATTR_WRITE_CMD)?, arguments)
}

fn get_context(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let vectors = caller.get_context(&given.driver_data()?)?;
    given.buffer(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS).put(&vectors)?;
    let support = u64::from(IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
    given.buffer(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT).put(&support)
}

fn open_async_events(caller: &mut Caller, given: &Attributes) -> Result<()> {
    given.give(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, caller.open_async_events()? as u32)
}

fn query_port(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let legacy_resp = caller.query_port(given.wide(UVERBS_ATTR_QUERY_PORT_PORT_NUM)?)?;
    let response = ib_uverbs_query_port_resp_ex { legacy_resp, ..Default::default() };
    given.buffer(UVERBS_ATTR_QUERY_PORT_RESP).put(&response)
}

fn query_gid(caller: &mut Caller, given: &Attributes) -> Result<()> {
    require(given.number(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS).unwrap_or(0) == 0, Errno::EINVAL)?;
    let port = given.wide(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?;
    let entry = caller.query_gid(port, given.wide(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?)?;
    given.buffer(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY).put(&entry)
}

fn query_gid_table(caller: &mut Caller, given: &Attributes) -> Result<()> {
    require(given.number(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS).unwrap_or(0) == 0, Errno::EINVAL)?;
    let entries = given.buffer(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    let length = given.wide(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
    let count = caller.gid_table().len() as u64;
    require(entries.length.checked_div(length) >= Some(count as usize), Errno::EINVAL)?;
    for index in 0..count {
        let address = entries.address.wrapping_add(index * length as u64);
        Buffer { address, length }.put(&caller.query_gid(PORT.into(), index)?)?;
    }
    given.buffer(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES).put(&count)
}

fn create_cq(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let request = ib_uverbs_ex_create_cq {
        user_handle: given.wide(UVERBS_ATTR_CREATE_CQ_USER_HANDLE)?,
        cqe: given.number(UVERBS_ATTR_CREATE_CQ_CQE)?,
        comp_vector: given.number(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR)?,
        comp_channel: given.number(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).map_or(-1, u32::cast_signed),
        flags: given.number(UVERBS_ATTR_CREATE_CQ_FLAGS).unwrap_or(0),
        ..Default::default()
    };
    let response = caller.create_cq(request, &given.driver_data()?)?;
    given.buffer(UVERBS_ATTR_CREATE_CQ_RESP_CQE).put(&response.cqe)?;
    given.give(UVERBS_ATTR_CREATE_CQ_HANDLE, response.cq_handle)
}

fn create_qp(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let cap: ib_uverbs_qp_cap = given.structure(UVERBS_ATTR_CREATE_QP_CAP)?;
    let flags = given.number(UVERBS_ATTR_CREATE_QP_FLAGS).unwrap_or(0);
    let srq = given.number(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE);
    let request = ib_uverbs_ex_create_qp {
        user_handle: given.wide(UVERBS_ATTR_CREATE_QP_USER_HANDLE)?,
        pd_handle: given
            .number(UVERBS_ATTR_CREATE_QP_PD_HANDLE)
            .or(given.number(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE))?,
        send_cq_handle: given.number(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE).unwrap_or(NO_HANDLE),
        recv_cq_handle: given.number(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE).unwrap_or(NO_HANDLE),
        srq_handle: srq.unwrap_or(NO_HANDLE),
        is_srq: srq.is_ok().into(),
        max_send_wr: cap.max_send_wr,
        max_recv_wr: cap.max_recv_wr,
        max_send_sge: cap.max_send_sge,
        max_recv_sge: cap.max_recv_sge,
        max_inline_data: cap.max_inline_data,
        qp_type: given.wide(UVERBS_ATTR_CREATE_QP_TYPE)?.try_into().or(Err(Errno::EINVAL))?,
        sq_sig_all: (flags & IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0).into(),
        create_flags: flags & !IB_UVERBS_QP_CREATE_SQ_SIG_ALL,
        ..Default::default()
    };
    let response = caller.create_qp(request, &given.driver_data()?)?;
    let ib_uverbs_create_qp_resp { max_recv_wr, max_recv_sge, .. } = response;
    given.buffer(UVERBS_ATTR_CREATE_QP_RESP_CAP).put(&ib_uverbs_qp_cap {
        max_recv_wr,
        max_recv_sge,
        ..cap
    })?;
    given.buffer(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM).put(&response.qpn)?;
    given.give(UVERBS_ATTR_CREATE_QP_HANDLE, response.qp_handle)
}

fn create_srq(caller: &mut Caller, given: &Attributes) -> Result<()> {
    let request = ib_uverbs_create_xsrq {
        user_handle: given.wide(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE)?,
        srq_type: given.number(UVERBS_ATTR_CREATE_SRQ_TYPE)?,
        pd_handle: given.number(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)?,
        max_wr: given.number(UVERBS_ATTR_CREATE_SRQ_MAX_WR)?,
        max_sge: given.number(UVERBS_ATTR_CREATE_SRQ_MAX_SGE)?,
        srq_limit: given.number(UVERBS_ATTR_CREATE_SRQ_LIMIT)?,
        xrcd_handle: given.number(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE).unwrap_or(NO_HANDLE),
        cq_handle: given.number(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE).unwrap_or(NO_HANDLE),
        ..Default::default()
    };
    let response = caller.create_srq(request, &given.driver_data()?)?;
    given.buffer(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR).put(&response.max_wr)?;
    given.buffer(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE).put(&response.max_sge)?;
    given.buffer(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM).put(&response.srqn)?;
    given.give(UVERBS_ATTR_CREATE_SRQ_HANDLE, response.srq_handle)
}
