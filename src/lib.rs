//! A libibverbs provider for QLogic/Marvell FastLinQ NICs.
