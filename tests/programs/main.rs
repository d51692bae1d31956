//! Unmodified programs, and small C clients of the libraries above libibverbs.

mod capture;
mod compile;
mod failures;
mod habits;
mod libfabric;
mod pair;
mod perftest;
mod pyverbs;
mod rdmacm;
mod releases;
mod ucx;
mod utilities;
