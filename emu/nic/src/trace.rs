//! Shows what passes between a provider and the NIC, with the firmware's field names.

use std::fmt::Write;

use qedr_emu_api::RecordKind;
use qedr_hsi::*;
use zerocopy::FromBytes;

use crate::packet::{Kind, Notice, Opcode};
use crate::wqe::reverse_words;

/// The fields of a record's bytes, with a bar between structs.
pub fn describe(kind: RecordKind, bytes: &[u8]) -> String {
    let mut line = Line { text: String::new(), rest: bytes };
    match kind {
        RecordKind::SqWqe => line.send_wqe(),
        RecordKind::RqWqe => line.all::<RdmaRqSge>(),
        RecordKind::SrqWqe => line.one::<RdmaSrqWqeHeader>().and_then(|_| line.all::<RdmaSrqSge>()),
        RecordKind::Edpm => line.edpm(),
        RecordKind::Ldpm => line.ldpm(),
        RecordKind::SqDoorbell | RecordKind::RqDoorbell | RecordKind::RqDoorbell2 => {
            line.all::<RdmaPwmVal16Data>()
        }
        RecordKind::CqDoorbell => line.all::<RdmaPwmVal32Data>(),
        RecordKind::Cqe => line.cqe(),
    };
    line.text
}

/// Its methods give `None` once the bytes run out.
struct Line<'a> {
    text: String,
    rest: &'a [u8],
}

impl Line<'_> {
    fn add(&mut self, part: impl std::fmt::Display) -> Option<()> {
        let separator = if self.text.is_empty() { "" } else { " | " };
        write!(self.text, "{separator}{part}").ok()
    }

    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    fn one<T: Described + FromBytes>(&mut self) -> Option<T> {
        let value: T = self.take()?;
        self.add(value.shown())?;
        Some(value)
    }

    fn all<T: Described + FromBytes>(&mut self) -> Option<()> {
        loop {
            self.one::<T>()?;
        }
    }

    fn data(&mut self, bytes: &[u8]) -> Option<()> {
        self.add(format_args!("data={}", hex::encode(bytes)))
    }

    fn send_wqe(&mut self) -> Option<()> {
        let head: RdmaSqCommonWqe = self.one()?;
        match head.req_type {
            RdmaSqReqType::SEND
            | RdmaSqReqType::SEND_WITH_IMM
            | RdmaSqReqType::SEND_WITH_INVALIDATE => {
                self.take::<RdmaSqRdmaWqe2nd>()?;
            }
            RdmaSqReqType::ATOMIC_CMP_AND_SWAP | RdmaSqReqType::ATOMIC_ADD => {
                self.one::<RdmaSqRdmaWqe2nd>()?;
                self.one::<RdmaSqAtomicWqe3rd>()?;
            }
            _ => {
                self.one::<RdmaSqRdmaWqe2nd>()?;
            }
        }
        match head.flags.inline_flg() {
            true => self.data(reverse_words(self.rest).get(..head.length.get() as usize)?),
            false => self.all::<RdmaSqSge>(),
        }
    }

    fn ldpm(&mut self) -> Option<()> {
        self.one::<DbRoceDpmData>()?;
        self.add(describe(RecordKind::SqWqe, &reverse_words(self.rest)))
    }

    fn edpm(&mut self) -> Option<()> {
        let params = self.one::<DbRoceDpmData>()?.params;
        let opcode = Opcode::from_code(params.opcode().0)?;
        self.rest = self.rest.get(..params.wqe_size() as usize)?;
        if opcode.kind == Kind::Write {
            self.one::<EdpmRdmaHeader>()?;
        }
        if opcode.notice != Notice::None {
            self.one::<EdpmImmHeader>()?;
        }
        self.data(self.rest)
    }

    fn cqe(&mut self) -> Option<()> {
        match RdmaCqeCommon::read_from_bytes(self.rest).ok()?.flags.cqe_type() {
            RdmaCqeType::REQUESTER => self.all::<RdmaCqeRequester>(),
            _ => self.all::<RdmaCqeResponder>(),
        }
    }
}
