//! Why a verb was refused.

use std::collections::TryReserveError;
use std::io;

pub type Result<T> = std::result::Result<T, Error>;

/// A positive errno for the caller, and a reason for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    pub errno: i32,
    pub reason: &'static str,
}

impl Error {
    pub const OUT_OF_MEMORY: Self = Self::no_memory("out of memory");

    pub const fn invalid(reason: &'static str) -> Self {
        Self { errno: libc::EINVAL, reason }
    }

    pub const fn unsupported(reason: &'static str) -> Self {
        Self { errno: libc::EOPNOTSUPP, reason }
    }

    pub const fn no_memory(reason: &'static str) -> Self {
        Self { errno: libc::ENOMEM, reason }
    }

    /// The failure of the last system call.
    pub fn last(reason: &'static str) -> Self {
        let errno = io::Error::last_os_error().raw_os_error().filter(|errno| *errno > 0);
        Self { errno: errno.unwrap_or(libc::EIO), reason }
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::OUT_OF_MEMORY
    }
}

pub fn require(condition: bool, otherwise: Error) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// The data path's [`Error`], small enough for a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoQueue,
    WrongState,
    Full,
    UnknownOpcode,
    OpcodeNotOffered,
    SgeCount,
    NullPointer,
    AtomicSgeCount,
    InlineTooLong,
    InlineNotAllowed,
    MessageTooLong,
    OutOfOrder,
    Stuck,
    UnknownMask,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::invalid(match refusal {
            Refusal::Full => return Self::no_memory("the queue is full"),
            Refusal::Stuck => {
                let reason = "a call that was interrupted or cancelled still has the queue";
                return Self { errno: libc::EDEADLK, reason };
            }
            Refusal::UnknownMask => return Self::unsupported("unsupported comp_mask bits"),
            Refusal::NoQueue => "the QP has no such queue",
            Refusal::WrongState => "the QP's state does not allow it",
            Refusal::UnknownOpcode => "unsupported opcode",
            Refusal::OpcodeNotOffered => "this device does not offer the opcode",
            Refusal::SgeCount => "a request takes 0 to 4 SGEs",
            Refusal::NullPointer => "a list or a buffer is NULL, or a count is negative",
            Refusal::AtomicSgeCount => "an atomic takes exactly one SGE",
            Refusal::InlineTooLong => "more inline data than max_inline_data",
            Refusal::InlineNotAllowed => "only sends and writes take inline data",
            Refusal::MessageTooLong => "the message is 2 GiB or more",
            Refusal::OutOfOrder => "ibv_wr_* calls out of order",
        })
    }
}
