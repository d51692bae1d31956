//! Unmodified programs, and small C clients of the libraries above libibverbs.

mod capture;
mod failures;
mod habits;
mod libfabric;
mod manual;
mod mpi;
mod pair;
mod perftest;
mod pyverbs;
mod quirks;
mod rdmacm;
mod releases;
mod settings;
mod storage;
mod ucx;
mod utilities;
