//! Turns a DPM burst into a request, and holds it against the WQE in the ring.

use std::net::Ipv4Addr;

use qedr_emu_api::Violation;
use qedr_hsi::Described;

use crate::doorbell::Burst;
use crate::host::Host;
use crate::packet::{Kind, Opcode, Packet, Target};
use crate::qp::Connection;
use crate::queue::{Queue, Wqe};
use crate::wqe::{Request, reverse_words};

/// The most data that a request sent by LDPM may move.
pub const LDPM_LIMIT: u32 = 8192;

/// What the kernel told the context about DPM.
#[derive(Clone, Copy)]
pub struct Terms {
    pub address: Ipv4Addr,
    pub offers_ldpm: bool,
    pub offers_edpm: bool,
    pub edpm_mode: bool,
}

/// The request as the burst's own bytes give it, or `None` if the NIC would abort the burst.
///
/// `new` is the number of WQEs that its header announced.
pub fn check(
    host: &mut dyn Host,
    terms: Terms,
    connection: &Connection,
    sq: &mut Queue<Request>,
    new: usize,
    burst: &Burst,
) -> Option<Request> {
    let mut report =
        |violation| host.violation(violation, format_args!("{}", burst.header.shown()));
    let is_alone = new == 1 && sq.unfinished() == 1;
    let Some((in_ring, image)) = sq.newest().filter(|_| is_alone) else {
        report(Violation::DpmOnBusyQueue);
        return None;
    };
    let decoded = match burst.is_edpm() {
        true => edpm(terms, connection, burst, in_ring),
        false => ldpm(terms, burst, image.as_flattened()),
    };
    let (request, agrees) = decoded.map_err(&mut report).ok()?;
    if !agrees {
        report(Violation::DpmMismatch);
    }
    Some(request)
}

fn ldpm(terms: Terms, burst: &Burst, in_ring: &[u8]) -> Result<(Request, bool), Violation> {
    let image = reverse_words(&burst.body);
    let request = Request::decode(image.as_chunks().0).ok_or(Violation::DpmMismatch)?;
    if !terms.offers_ldpm || request.target.length > LDPM_LIMIT {
        return Err(Violation::DpmNotOffered);
    }
    Ok((request, image == in_ring))
}

fn edpm(
    terms: Terms,
    connection: &Connection,
    burst: &Burst,
    in_ring: &Request,
) -> Result<(Request, bool), Violation> {
    let params = burst.header.params;
    if !terms.offers_edpm {
        return Err(Violation::DpmNotOffered);
    } else if connection.is_xrc() {
        return Err(Violation::EdpmOnXrc);
    } else if connection.attributes.peer == terms.address {
        return Err(Violation::EdpmInLoopback);
    } else if params.ack_request() != (terms.edpm_mode || params.completion_flg()) {
        return Err(Violation::EdpmWrongAckRequest);
    }
    let packet = packet(burst).ok_or(Violation::DpmBadHeader)?;
    let length = packet.payload.len() as u32;
    if packet.opcode.kind == Kind::Write && packet.target.length != length {
        return Err(Violation::DpmMismatch);
    }
    let request = Request {
        kind: packet.opcode.kind,
        notice: packet.opcode.notice,
        immediate: packet.immediate,
        target: Target { length, ..packet.target },
        signalled: params.completion_flg(),
        solicited: params.s_flg(),
        inline: packet.payload.into(),
        // A burst has no place for these, and on an idle RC queue they mean nothing.
        srq_number: in_ring.srq_number,
        waits_for_fetches: in_ring.waits_for_fetches,
        waits_for_all: in_ring.waits_for_all,
        ..Request::default()
    };
    let agrees = request == *in_ring;
    Ok((Request { asks_no_ack: !params.ack_request(), ..request }, agrees))
}

/// The packet in an EDPM burst, less its BTH.
fn packet(burst: &Burst) -> Option<Packet<'_>> {
    let params = burst.header.params;
    let body = burst.body.get(..params.wqe_size() as usize)?;
    Packet::parse_body(Opcode::from_code(params.opcode().0)?, false, body)
}
