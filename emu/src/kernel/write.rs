//! Commands in the form that `write` takes. The ioctl interface can carry these too.

use nix::Result;
use nix::errno::Errno;
use rdma_core_sys::kernel::*;
use zerocopy::FromBytes;

use super::caller::{Buffer, Caller, DriverData, require};
use crate::driver::events::EventFile;
use crate::process::plain;

const EX_QUERY_DEVICE: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE;
const EX_CREATE_CQ: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ;
const EX_CREATE_QP: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP;

pub enum Arguments<'a> {
    /// The driver's request follows the core's, and likewise in a response of this many bytes.
    Joined(&'a [u8], usize),
    Apart {
        request: &'a [u8],
        response: Buffer,
        data: DriverData,
    },
}

pub fn run(caller: &mut Caller, bytes: &[u8]) -> Result<()> {
    let (header, rest) = split::<ib_uverbs_cmd_hdr>(bytes).or(Err(Errno::EINVAL))?;
    let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));
    if header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED == 0 {
        require(4 * in_words == bytes.len(), Errno::EINVAL)?;
        return invoke(caller, header.command, Arguments::Joined(rest, 4 * out_words));
    }
    let (more, rest) = split::<ib_uverbs_ex_cmd_hdr>(rest).or(Err(Errno::EINVAL))?;
    require(8 * (in_words + usize::from(more.provider_in_words)) == rest.len(), Errno::EINVAL)?;
    let (request, for_driver) = rest.split_at(8 * in_words);
    let length = 8 * (out_words + usize::from(more.provider_out_words));
    let (response, data) =
        divide(Buffer { address: more.response, length }, 8 * out_words, for_driver);
    invoke(caller, header.command, Arguments::Apart { request, response, data })
}

fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>()).ok_or(Errno::ENOSPC)?;
    Ok((plain::parse(head), rest))
}

/// The core's part of a response, and the driver's part of the command.
fn divide(whole: Buffer, core_bytes: usize, for_driver: &[u8]) -> (Buffer, DriverData) {
    let length = core_bytes.min(whole.length);
    let response = Buffer {
        address: whole.address.wrapping_add(length as u64),
        length: whole.length - length,
    };
    (Buffer { length, ..whole }, DriverData { request: for_driver.into(), response })
}

impl Arguments<'_> {
    /// The types of `work` say how long the core's request and response are.
    fn run<Request: FromBytes, Response>(
        self,
        work: impl FnOnce(Request, &DriverData) -> Result<Response>,
    ) -> Result<()> {
        let (request, response, data) = match self {
            Self::Apart { request, response, data } => (split(request)?.0, response, data),
            Self::Joined(bytes, length) => {
                let (request, for_driver) = split(bytes)?;
                // A request that has a response starts with its address.
                let whole = Buffer { address: plain::parse(bytes), length };
                let (response, data) = divide(whole, size_of::<Response>(), for_driver);
                (request, response, data)
            }
        };
        require(response.length >= size_of::<Response>(), Errno::ENOSPC)?;
        response.put(&work(request, &data)?)
    }
}

pub fn invoke(caller: &mut Caller, command: u32, arguments: Arguments) -> Result<()> {
    if command == IB_USER_VERBS_CMD_GET_CONTEXT {
        return arguments.run(|_: ib_uverbs_get_context, data| {
            let num_comp_vectors = caller.get_context(data)?;
            let async_fd = caller.open_async_events()? as u32;
            Ok(ib_uverbs_get_context_resp { async_fd, num_comp_vectors, ..Default::default() })
        });
    }
    caller.page()?;
    match command {
        IB_USER_VERBS_CMD_QUERY_DEVICE => {
            arguments.run(|_: ib_uverbs_query_device, _| Ok(caller.query_device()))
        }
        EX_QUERY_DEVICE => arguments.run(|_: ib_uverbs_ex_query_device, _| {
            let base = caller.query_device();
            Ok(ib_uverbs_ex_query_device_resp {
                device_cap_flags_ex: base.device_cap_flags.into(),
                response_length: size_of::<ib_uverbs_ex_query_device_resp>() as u32,
                base,
                ..Default::default()
            })
        }),
        IB_USER_VERBS_CMD_QUERY_PORT => {
            arguments.run(|query: ib_uverbs_query_port, _| caller.query_port(query.port_num.into()))
        }
        IB_USER_VERBS_CMD_ALLOC_PD => {
            arguments.run(|_: ib_uverbs_alloc_pd, data| caller.alloc_pd(data))
        }
        IB_USER_VERBS_CMD_REG_MR => arguments.run(|request, _| caller.reg_mr(request)),
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => {
            arguments.run(|_: ib_uverbs_create_comp_channel, _| {
                Ok(ib_uverbs_create_comp_channel_resp { fd: EventFile::open()?.1 as u32 })
            })
        }
        IB_USER_VERBS_CMD_CREATE_CQ => {
            arguments.run(|request, data| caller.create_cq(extend_cq(request), data))
        }
        EX_CREATE_CQ => arguments.run(|request, data| {
            let response_length = size_of::<ib_uverbs_ex_create_cq_resp>() as u32;
            Ok(ib_uverbs_ex_create_cq_resp {
                base: caller.create_cq(request, data)?,
                comp_mask: 0,
                response_length,
            })
        }),
        IB_USER_VERBS_CMD_CREATE_QP => {
            arguments.run(|request, data| caller.create_qp(extend_qp(request), data))
        }
        EX_CREATE_QP => arguments.run(|request, data| {
            let response_length = size_of::<ib_uverbs_ex_create_qp_resp>() as u32;
            Ok(ib_uverbs_ex_create_qp_resp {
                base: caller.create_qp(request, data)?,
                comp_mask: 0,
                response_length,
            })
        }),
        IB_USER_VERBS_CMD_OPEN_QP => arguments.run(|request, _| caller.open_qp(request)),
        IB_USER_VERBS_CMD_MODIFY_QP => arguments.run(|request, _| caller.modify_qp(request)),
        IB_USER_VERBS_CMD_QUERY_QP => {
            arguments.run(|query: ib_uverbs_query_qp, _| caller.query_qp(query.qp_handle))
        }
        IB_USER_VERBS_CMD_CREATE_SRQ => {
            arguments.run(|request, data| caller.create_srq(extend_srq(request), data))
        }
        IB_USER_VERBS_CMD_CREATE_XSRQ => {
            arguments.run(|request, data| caller.create_srq(request, data))
        }
        IB_USER_VERBS_CMD_MODIFY_SRQ => arguments.run(|request, _| caller.modify_srq(request)),
        IB_USER_VERBS_CMD_QUERY_SRQ => {
            arguments.run(|query: ib_uverbs_query_srq, _| caller.query_srq(query.srq_handle))
        }
        IB_USER_VERBS_CMD_OPEN_XRCD => arguments.run(|request, _| caller.open_xrcd(request)),
        _ => destroy(caller, command, arguments),
    }
}

fn destroy(caller: &mut Caller, command: u32, arguments: Arguments) -> Result<()> {
    match command {
        IB_USER_VERBS_CMD_DEALLOC_PD => arguments.run(|request: ib_uverbs_dealloc_pd, _| {
            caller.destroy(Caller::pd, request.pd_handle).map(drop)
        }),
        IB_USER_VERBS_CMD_DEREG_MR => arguments.run(|request: ib_uverbs_dereg_mr, _| {
            caller.destroy(Caller::mr, request.mr_handle).map(drop)
        }),
        IB_USER_VERBS_CMD_CLOSE_XRCD => arguments.run(|request: ib_uverbs_close_xrcd, _| {
            caller.destroy(Caller::xrcd, request.xrcd_handle).map(drop)
        }),
        IB_USER_VERBS_CMD_DESTROY_CQ => {
            arguments.run(|request: ib_uverbs_destroy_cq, _| caller.destroy_cq(request.cq_handle))
        }
        IB_USER_VERBS_CMD_DESTROY_QP => arguments.run(|request: ib_uverbs_destroy_qp, _| {
            Ok(caller.destroy(Caller::qp, request.qp_handle)?.others)
        }),
        IB_USER_VERBS_CMD_DESTROY_SRQ => arguments.run(|request: ib_uverbs_destroy_srq, _| {
            Ok(caller.destroy(Caller::srq, request.srq_handle)?.others)
        }),
        _ => Err(Errno::EOPNOTSUPP),
    }
}

fn extend_cq(request: ib_uverbs_create_cq) -> ib_uverbs_ex_create_cq {
    let ib_uverbs_create_cq { user_handle, cqe, comp_vector, comp_channel, .. } = request;
    ib_uverbs_ex_create_cq { user_handle, cqe, comp_vector, comp_channel, ..Default::default() }
}

fn extend_qp(request: ib_uverbs_create_qp) -> ib_uverbs_ex_create_qp {
    ib_uverbs_ex_create_qp {
        user_handle: request.user_handle,
        pd_handle: request.pd_handle,
        send_cq_handle: request.send_cq_handle,
        recv_cq_handle: request.recv_cq_handle,
        srq_handle: request.srq_handle,
        max_send_wr: request.max_send_wr,
        max_recv_wr: request.max_recv_wr,
        max_send_sge: request.max_send_sge,
        max_recv_sge: request.max_recv_sge,
        max_inline_data: request.max_inline_data,
        sq_sig_all: request.sq_sig_all,
        qp_type: request.qp_type,
        is_srq: request.is_srq,
        ..Default::default()
    }
}

fn extend_srq(request: ib_uverbs_create_srq) -> ib_uverbs_create_xsrq {
    let ib_uverbs_create_srq { user_handle, pd_handle, max_wr, max_sge, srq_limit, .. } = request;
    ib_uverbs_create_xsrq {
        user_handle,
        pd_handle,
        max_wr,
        max_sge,
        srq_limit,
        ..Default::default()
    }
}
