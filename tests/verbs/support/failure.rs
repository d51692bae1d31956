//! Ways to make a live NIC fail a request.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    LocalKey,
    RemoteKey,
    RemoteBounds,
    MisalignedAtomic,
    ShortReceive,
    ReceiveKey,
    NoReceive,
    SilentPeer,
}

impl Failure {
    pub const ALL: [Self; 8] = {
        use Failure::*;
        [
            LocalKey,
            RemoteKey,
            RemoteBounds,
            MisalignedAtomic,
            ShortReceive,
            ReceiveKey,
            NoReceive,
            SilentPeer,
        ]
    };

    /// How the request ends, and how the receive does if there is one.
    pub fn statuses(self) -> (ibv_wc_status, Option<ibv_wc_status>) {
        match self {
            Self::LocalKey => (IBV_WC_LOC_PROT_ERR, None),
            Self::RemoteKey | Self::RemoteBounds => (IBV_WC_REM_ACCESS_ERR, None),
            Self::MisalignedAtomic => (IBV_WC_REM_INV_REQ_ERR, None),
            Self::ShortReceive => (IBV_WC_REM_INV_REQ_ERR, Some(IBV_WC_LOC_LEN_ERR)),
            Self::ReceiveKey => (IBV_WC_REM_OP_ERR, Some(IBV_WC_LOC_PROT_ERR)),
            Self::NoReceive => (IBV_WC_RNR_RETRY_EXC_ERR, None),
            Self::SilentPeer => (IBV_WC_RETRY_EXC_ERR, None),
        }
    }

    /// A pair that gives up soon, if that is the failure.
    pub fn pair(self, hosts: &[Host; 2]) -> Pair {
        let link = match self {
            Self::NoReceive => Link { rnr_retries: 1, ..Link::default() },
            Self::SilentPeer => Link { timeout: 10, retries: 1, ..Link::default() },
            _ => Link::default(),
        };
        Pair::between(hosts, Setup { link, ..Setup::default() })
    }

    /// Prepares `b`, and gives the unsignalled request that will fail.
    #[allow(unsafe_code)]
    pub fn request(self, pair: &Pair, id: u64) -> SendWr<'_> {
        let Pair { a, b, .. } = pair;
        let unknown_key = 0x3ff_ff00;
        // SAFETY: the memory is a live region's, and the NIC refuses the key.
        let keyless =
            |sge: Sge| unsafe { Sge::from_raw(ibv_sge { lkey: unknown_key, ..sge.raw() }) };
        let mut request = a.send(id).unsignalled();
        match self {
            Self::LocalKey => request.sges[0] = keyless(a.memory.sge(0, 8)),
            Self::RemoteKey => {
                request.op = Op::Write(Remote { rkey: unknown_key, ..b.memory.remote(0) })
            }
            Self::RemoteBounds => request.op = Op::Read(b.memory.remote(End::MEMORY - 7)),
            Self::MisalignedAtomic => {
                request.op = Op::FetchAdd { target: b.memory.remote(4), add: 1 }
            }
            Self::ShortReceive => b.post_recv(&[RecvWr::new(id, [b.memory.sge(0, 7)])]).unwrap(),
            Self::ReceiveKey => {
                b.post_recv(&[RecvWr::new(id, [keyless(b.memory.sge(0, 8))])]).unwrap()
            }
            Self::NoReceive => {}
            Self::SilentPeer => b.qp.move_to(IBV_QPS_ERR).unwrap(),
        }
        request
    }
}
