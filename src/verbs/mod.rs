//! The C entry points, one file for each kind of object. They turn pointers into references, and
//! errors into errno.
//!
//! What C promises of an argument is stated once, on the type that receives it: see [`object`] and
//! [`work_request`]. So most entry points are safe functions.

pub mod address_handle;
pub mod async_event;
pub mod batch;
pub mod context;
pub mod cq;
pub mod device;
pub mod domain;
pub mod drafts;
pub mod extended_poll;
pub mod inline_data;
pub mod object;
pub mod outcome;
pub mod poll;
pub mod post_recv;
pub mod post_send;
pub mod qp;
pub mod qp_create;
pub mod qp_state;
pub mod queues;
pub mod region;
mod send_list;
mod settings;
pub mod srq;
pub mod work_request;
