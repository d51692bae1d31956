//! A small safe wrapper over libibverbs, for the tests, the self-test and the benchmark.
//!
//! The library is loaded at run time, so building needs no headers. Each object keeps alive what
//! it was made from, a clone is another reference to the same object, and the last drop destroys
//! it. `raw()` gives the C pointer. Errors carry the provider's code unchanged, sign included.
//!
//! ```no_run
//! use qedr_client::{Context, Link, Op, QpConfig, RecvWr, SendWr, connect_pair};
//! use std::time::Duration;
//!
//! let context = Context::open_index(0)?;
//! let (pd, cq) = (context.alloc_pd()?, context.create_cq(16)?);
//! let config = QpConfig::rc(&cq);
//! let (sender, receiver) = (pd.create_qp(&config)?, pd.create_qp(&config)?);
//! connect_pair(&sender, &receiver, &Link::default())?;
//!
//! let memory = pd.register(4096)?;
//! memory.write(0, b"hello");
//! receiver.post_recv(&[RecvWr::new(1, [memory.sge(64, 64)])])?;
//! sender.post_send(&[SendWr::new(2, Op::Send, [memory.sge(0, 5)]).inline()])?;
//! cq.wait(2, Duration::from_secs(5))?;
//! assert_eq!(memory.read(64, 5), b"hello");
//! # Ok::<(), std::io::Error>(())
//! ```
// The whole crate is an FFI boundary.
#![allow(unsafe_code)]

mod batch;
mod connect;
mod context;
mod cq;
mod domain;
mod handle;
mod library;
mod qp;
mod region;
mod request;
mod srq;

pub use batch::Batch;
pub use connect::{Endpoint, Link, connect_pair};
pub use context::{AsyncEvent, Context, device_names};
pub use cq::{Channel, Completion, Cq};
pub use domain::{Pd, ThreadDomain, Xrcd};
pub use library::{Library, library};
pub use qp::{ALL_SEND_OPS, Qp, QpConfig};
pub use rdma_core_sys::verbs as sys;
pub use region::{FULL_ACCESS, Region, Remote, Sge};
pub use request::{Op, PostError, RecvList, RecvWr, SendList, SendWr};
pub use srq::Srq;
