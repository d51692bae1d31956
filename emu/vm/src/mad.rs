//! The connection manager's datagrams, which `qedr` sends and receives as raw frames.

use qedr_nic::frame::Frame;

use crate::bus::Slot;
use crate::card::Notice;

const UD_SEND_ONLY: u8 = 0x64;
const GSI_QP: [u8; 3] = [0, 0, 1];
/// The BTH and the DETH.
const HEADER_BYTES: usize = 20;
const GRH_BYTES: usize = 40;

/// The MAD in a transport packet, if that is what it holds.
pub fn in_packet(transport: &[u8]) -> Option<&[u8]> {
    let (headers, mad) = transport.split_first_chunk::<HEADER_BYTES>()?;
    (headers[0] == UD_SEND_ONLY && headers[5..8] == GSI_QP).then_some(mad)
}

/// The driver gets the room of a GRH, which ends with the network header, and then the MAD.
pub fn deliver(slot: &mut Slot, frame: &Frame, mad: &[u8]) {
    let header = frame.network_header();
    let Some(padding) = GRH_BYTES.checked_sub(header.len()) else { return };
    let bytes = [&[0; GRH_BYTES][..padding], header, mad].concat();
    let buffers = &mut slot.card().mad_buffers;
    if let Some(&(address, _)) = buffers.front().filter(|(_, room)| bytes.len() as u64 <= *room) {
        buffers.pop_front();
        // The driver counts on a notice for each buffer, whatever is in it.
        let _ = slot.bus.dma.write(address, &bytes);
        let from_mac = frame.source_mac().iter().fold(0, |all, byte| all << 8 | u64::from(*byte));
        slot.notify(Notice::MadReceived { length: mad.len() as u64, from_mac });
    }
}
