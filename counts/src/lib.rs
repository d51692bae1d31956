//! The layout of the files in `QEDR_RS_STATS_DIR`, which the provider writes and the command reads.
