//! The commands of `rdma_user_cm.h`.
//!
//! There is no `AF_IB`, so librdmacm keeps to the commands that take IP addresses. There is no
//! multicast, since the NIC gives programs no datagram queue pairs.

use std::mem::offset_of;

use nix::Result;
use nix::errno::Errno;
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::{IBV_EVENT_COMM_EST, IBV_QPT_RC, IBV_QPT_UD};

use super::address::parse_address;
use super::event::{ChannelKey, Event, Handle};
use super::id::{Host, Id, State};
use super::manager::Manager;
use crate::process::memory;
use crate::process::plain::parse;

struct Command<'a> {
    manager: &'a mut Manager,
    channel: ChannelKey,
    host: Host,
    /// The size of the program's buffer for the reply.
    room: usize,
}

/// `EAGAIN` means that there is no event yet.
pub fn run(manager: &mut Manager, channel: ChannelKey, host: Host, bytes: &[u8]) -> Result<()> {
    let (header, rest) =
        bytes.split_at_checked(size_of::<rdma_ucm_cmd_hdr>()).ok_or(Errno::EINVAL)?;
    let header: rdma_ucm_cmd_hdr = parse(header);
    let body = rest.get(..header.in_.into()).ok_or(Errno::EINVAL)?;
    let mut command = Command { manager, channel, host, room: header.out.into() };
    match header.cmd {
        RDMA_USER_CM_CMD_CREATE_ID => command.create_id(parse(body)),
        RDMA_USER_CM_CMD_DESTROY_ID => command.destroy_id(parse(body)),
        RDMA_USER_CM_CMD_MIGRATE_ID => command.migrate_id(parse(body)),
        RDMA_USER_CM_CMD_GET_EVENT => command.get_event(parse(body)),
        RDMA_USER_CM_CMD_SET_OPTION => command.set_option(parse(body)),
        RDMA_USER_CM_CMD_QUERY_ROUTE => {
            let query: rdma_ucm_query = parse(body);
            let route = command.id(query.id)?.route();
            command.reply(
                query.response,
                &route,
                offset_of!(rdma_ucm_query_route_resp, ibdev_index),
            )
        }
        RDMA_USER_CM_CMD_INIT_QP_ATTR => {
            let query: rdma_ucm_init_qp_attr = parse(body);
            let attr = command.id(query.id)?.qp_attr(query.qp_state)?;
            command.reply(query.response, &attr, size_of_val(&attr))
        }
        RDMA_USER_CM_CMD_BIND_IP => {
            let bind: rdma_ucm_bind_ip = parse(body);
            command.id(bind.id)?.bind(parse_address(&bind.addr)?.ok_or(Errno::EINVAL)?)
        }
        RDMA_USER_CM_CMD_RESOLVE_IP => {
            let resolve: rdma_ucm_resolve_ip = parse(body);
            let source = parse_address(&resolve.src_addr)?;
            let destination = parse_address(&resolve.dst_addr)?.ok_or(Errno::EINVAL)?;
            command.update(resolve.id, |id| id.resolve_address(source, destination).map(Some))
        }
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
            let resolve: rdma_ucm_resolve_route = parse(body);
            command.update(resolve.id, |id| id.resolve_route().map(Some))
        }
        RDMA_USER_CM_CMD_LISTEN => {
            command.update_quietly(parse::<rdma_ucm_listen>(body).id, Id::listen)
        }
        RDMA_USER_CM_CMD_CONNECT => {
            let connect: rdma_ucm_connect = parse(body);
            command.update(connect.id, |id| id.connect(&connect.conn_param, connect.ece))
        }
        RDMA_USER_CM_CMD_ACCEPT => command.accept(parse(body)),
        RDMA_USER_CM_CMD_REJECT => {
            let rdma_ucm_reject { id, reason, private_data, private_data_len, .. } = parse(body);
            command.update_quietly(id, |id| id.reject(reason, &private_data, private_data_len))
        }
        RDMA_USER_CM_CMD_DISCONNECT => {
            command.update_quietly(parse::<rdma_ucm_disconnect>(body).id, Id::disconnect)
        }
        RDMA_USER_CM_CMD_NOTIFY => match parse(body) {
            rdma_ucm_notify { id, event: IBV_EVENT_COMM_EST } => {
                command.update(id, |id| id.assume_established().map(Some))
            }
            _ => Err(Errno::EINVAL),
        },
        RDMA_USER_CM_CMD_BIND | RDMA_USER_CM_CMD_RESOLVE_ADDR | RDMA_USER_CM_CMD_QUERY => {
            Err(Errno::EAFNOSUPPORT)
        }
        RDMA_USER_CM_CMD_JOIN_IP_MCAST
        | RDMA_USER_CM_CMD_JOIN_MCAST
        | RDMA_USER_CM_CMD_LEAVE_MCAST => Err(Errno::EOPNOTSUPP),
        RDMA_USER_CM_CMD_GET_OPTION => Err(Errno::ENOSYS),
        _ => Err(Errno::EINVAL),
    }
}

impl Command<'_> {
    fn id(&mut self, handle: Handle) -> Result<&mut Id> {
        self.manager.owned_id(self.channel, handle)
    }

    fn update(
        &mut self,
        handle: Handle,
        change: impl FnOnce(&mut Id) -> Result<Option<Event>>,
    ) -> Result<()> {
        self.id(handle)?;
        self.manager.update(handle, change)
    }

    fn update_quietly(
        &mut self,
        handle: Handle,
        change: impl FnOnce(&mut Id) -> Result<()>,
    ) -> Result<()> {
        self.update(handle, |id| change(id).map(|()| None))
    }

    /// Fields past `required` came later, and an older program has no room for them.
    fn reply<T>(&self, address: u64, reply: &T, required: usize) -> Result<()> {
        if self.room < required {
            return Err(Errno::ENOSPC);
        }
        memory::write_value(address, reply, self.room)
    }

    fn reply_with_number(&self, address: u64, number: u32) -> Result<()> {
        self.reply(address, &number, size_of::<u32>())
    }

    fn create_id(&mut self, create: rdma_ucm_create_id) -> Result<()> {
        let qp_type = match create.ps.into() {
            RDMA_PS_TCP => IBV_QPT_RC,
            RDMA_PS_UDP | RDMA_PS_IPOIB => IBV_QPT_UD,
            RDMA_PS_IB => create.qp_type.into(),
            _ => return Err(Errno::EINVAL),
        };
        let mut id = Id::new(self.host, create.ps.into(), qp_type);
        (id.uid, id.channel) = (create.uid, Some(self.channel));
        let handle = self.manager.insert(id);
        self.reply_with_number(create.response, handle)
            .inspect_err(|_| self.manager.destroy(handle))
    }

    fn destroy_id(&mut self, destroy: rdma_ucm_destroy_id) -> Result<()> {
        let reported = self.id(destroy.id)?.events_reported;
        self.reply_with_number(destroy.response, reported)?;
        self.manager.destroy(destroy.id);
        Ok(())
    }

    fn migrate_id(&mut self, migrate: rdma_ucm_migrate_id) -> Result<()> {
        let id = self.manager.id(migrate.id)?;
        let reported = id.channel.map(|_| id.events_reported).ok_or(Errno::EINVAL)?;
        self.reply_with_number(migrate.response, reported)?;
        self.manager.migrate(migrate.id, self.channel)
    }

    fn accept(&mut self, accept: rdma_ucm_accept) -> Result<()> {
        self.update_quietly(accept.id, |id| {
            id.accept(&accept.conn_param, accept.ece)?;
            if accept.conn_param.valid != 0 {
                id.uid = accept.uid;
            }
            Ok(())
        })
    }

    fn get_event(&mut self, get: rdma_ucm_get_event) -> Result<()> {
        let key = self.channel;
        let (handle, event) = self.manager.queue(key)?.first().ok_or(Errno::EAGAIN)?;
        let (handle, new_id, mut response) = (*handle, event.new_id, event.encode(*handle));
        response.uid = self.manager.id(handle)?.uid;
        self.reply(get.response, &response, offset_of!(rdma_ucm_event_resp, reserved))?;
        self.manager.queue(key)?.remove_first();
        self.manager.id(handle)?.events_reported += 1;
        if let Some(new_id) = new_id {
            self.manager.id(new_id)?.channel = Some(key);
        }
        Ok(())
    }

    fn set_option(&mut self, option: rdma_ucm_set_option) -> Result<()> {
        let id = self.id(option.id)?;
        let value = |size: usize| {
            if option.optlen as usize != size {
                return Err(Errno::EINVAL);
            }
            let mut bytes = [0; 4];
            memory::read(option.optval, &mut bytes[..size]).map(|()| bytes)
        };
        match (option.level, option.optname) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.options.tos = value(1)?[0],
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) if id.qp_type != IBV_QPT_UD => {
                id.options.ack_timeout = Some(value(1)?[0]);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                let reuse = value(4)? != [0; 4];
                if id.state == State::Listening || (!reuse && id.state != State::Idle) {
                    return Err(Errno::EINVAL);
                }
                id.options.reuse_address = reuse;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY)
                if matches!(id.state, State::Idle | State::Bound) =>
            {
                id.options.one_family = value(4)? != [0; 4];
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT | RDMA_OPTION_ID_AFONLY)
            | (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return Err(Errno::EINVAL),
            _ => return Err(Errno::ENOSYS),
        }
        Ok(())
    }
}
