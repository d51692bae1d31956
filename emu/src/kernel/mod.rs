//! What Linux's uverbs layer and `qedr.ko` do for a program.
//!
//! [`write`] and [`ioctl`] decode the two forms of a command. Both end in the same methods of
//! [`Caller`], which take and give the structures of the `write` form.

mod caller;
mod context;
mod cq;
mod device;
mod file;
mod ioctl;
mod iwarp;
mod memlock;
mod modify;
mod objects;
mod qp;
mod region;
mod srq;
mod write;
mod xrc;

pub use caller::Caller;
pub use file::open;
pub use objects::count_objects;
