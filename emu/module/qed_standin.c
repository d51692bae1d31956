// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Stands in for qed.ko and qede.ko under an unmodified qedr.ko. What qed would tell the firmware
 * goes to the NIC model on the host instead: see emu/vm/src/firmware.
 */
#include <linux/etherdevice.h>
#include <linux/interrupt.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/qed/qed_rdma_if.h>
#include <linux/qed/qede_rdma.h>
#include <net/addrconf.h>
#include <rdma/ib_verbs.h>

enum command {
	DESCRIBE, START, NEXT_EVENT, ADD_USER, REMOVE_USER, MAP, ADD_RECORD, ADD_DOMAIN, ADD_CQ,
	REMOVE_CQ, ADD_QP, SET_PATH, MODIFY_QP, HAS_FAILED, REMOVE_QP, ADD_KEY, SET_KEY, CLEAR_KEY,
	REMOVE_KEY, ADD_SRQ, SET_SRQ_LIMIT, REMOVE_SRQ, RECEIVE_MAD, ADD_FRAGMENT, SEND_MAD,
};

enum event { NO_EVENT, AFFILIATED, MAD_RECEIVED, MAD_SENT };

#define NICS		2
#define XRCDS		1024
#define WORDS		16
#define MAILBOX_BAR	0
#define DOORBELL_BAR	2
#define JOIN(hi, lo)	((u64)(hi) << 32 | (lo))

/* The host replaces the words with its answer, the first being a result or minus an errno. */
struct mailbox {
	u32 process, thread;
	u64 words[WORDS];
};

struct qed_dev {
	struct pci_dev *pdev;
	struct net_device *netdev;
	struct qedr_dev *qedr;
	void __iomem *bell, *doorbells;
	spinlock_t lock; /* Guards the mailbox. */
	struct mailbox *mailbox;
	dma_addr_t mailbox_dma, status_block;
	u32 interrupt_ack;
	bool iwarp, dpm;
	u32 windows, dpi_bytes;
	struct msix_entry cnq_interrupt;
	struct ida pds, xrcds;
	struct qed_rdma_device limits;
	struct qed_rdma_port port;
	struct qed_rdma_events events;
	struct qed_ll2_cbs mad_callbacks;
	void *mad;
	int mad_fragments;
};

struct qed_rdma_qp {
	s64 id;
	struct qed_rdma_query_qp_out_params now;
	void *page_lists; /* On iWARP they are qed's. */
	dma_addr_t page_lists_dma;
};

static struct qed_dev *nics[NICS];
static struct pci_dev *interrupter;
static int (*qedr_mmap)(struct ib_ucontext *context, struct vm_area_struct *vma);

/* The store returns only when the host has answered, so this works in any context. */
static s64 exchange(struct qed_dev *dev, u64 *words)
{
	unsigned long flags;

	spin_lock_irqsave(&dev->lock, flags);
	dev->mailbox->process = current->tgid;
	dev->mailbox->thread = current->pid;
	memcpy(dev->mailbox->words, words, sizeof(dev->mailbox->words));
	writeq(dev->mailbox_dma, dev->bell);
	memcpy(words, dev->mailbox->words, sizeof(dev->mailbox->words));
	spin_unlock_irqrestore(&dev->lock, flags);
	return words[0];
}

#define ask(dev, ...) exchange(dev, (u64[WORDS]){ __VA_ARGS__ })

static int give(s64 result, u16 *out)
{
	*out = result;
	return min(result, 0LL);
}

/* A thread, because qedr frees DMA memory when a MAD has been sent. */
static irqreturn_t deliver_events(int irq, void *context)
{
	struct qed_dev *dev = context;

	for (;;) {
		u64 event[WORDS] = { NEXT_EVENT };
		s64 kind = exchange(dev, event);
		struct regpair handle = { cpu_to_le32(event[2]), cpu_to_le32(event[2] >> 32) };
		struct qed_ll2_comp_rx_data mad = {
			.length.data_length = event[1],
			.opaque_data_0 = event[2] >> 16, /* The sender's MAC. */
			.opaque_data_1 = (u16)event[2],
		};
		struct qed_ll2_cbs *calls = &dev->mad_callbacks;

		if (kind == AFFILIATED)
			dev->events.affiliated_event(dev->events.context, event[1], &handle);
		else if (kind == MAD_RECEIVED)
			calls->rx_comp_cb(calls->cookie, &mad);
		else if (kind == MAD_SENT)
			calls->tx_comp_cb(calls->cookie, 0, (void *)event[1], 0, true, true);
		else
			return IRQ_HANDLED;
	}
}

/* A chain here is one block of pages, with their list after it unless the caller has its own. */
static size_t chain_bytes(u32 pages)
{
	return (size_t)pages * (SZ_4K + sizeof(u64));
}

static int chain_alloc(struct qed_dev *dev, struct qed_chain *chain,
		       struct qed_chain_init_params *in)
{
	u32 per_page = SZ_4K / in->elem_size, count = DIV_ROUND_UP(in->num_elems, per_page), i;
	struct addr_tbl_entry *pages = kcalloc(count, sizeof(*pages), GFP_KERNEL);
	dma_addr_t dma;
	void *block = NULL;

	if (pages && count)
		block = dma_alloc_coherent(&dev->pdev->dev, chain_bytes(count), &dma,
					   GFP_KERNEL | __GFP_NOWARN);
	if (!block) {
		kfree(pages);
		return -ENOMEM;
	}
	*chain = (struct qed_chain){
		.mode = in->mode, .cnt_type = in->cnt_type, .intended_use = in->intended_use,
		.p_virt_addr = block, .p_phys_addr = dma, .pbl.pp_addr_tbl = pages,
		.pbl_sp.table_virt = in->ext_pbl_virt ?: block + count * SZ_4K,
		.pbl_sp.table_phys = in->ext_pbl_virt ? in->ext_pbl_phys : dma + count * SZ_4K,
		.page_cnt = count, .page_size = SZ_4K, .elem_size = in->elem_size,
		.size = per_page * count, .capacity = per_page * count,
		.elem_per_page = per_page, .usable_per_page = per_page,
		.elem_per_page_mask = per_page - 1,
	};
	for (i = 0; i < count; i++) {
		pages[i].virt_addr = block + i * SZ_4K;
		pages[i].dma_map = dma + i * SZ_4K;
		chain->pbl_sp.table_virt[i] = cpu_to_le64(pages[i].dma_map);
	}
	qed_chain_reset(chain);
	return 0;
}

/* qedr also frees chains that it never allocated. */
static void chain_free(struct qed_dev *dev, struct qed_chain *chain)
{
	if (chain->p_virt_addr)
		dma_free_coherent(&dev->pdev->dev, chain_bytes(chain->page_cnt),
				  chain->p_virt_addr, chain->p_phys_addr);
	kfree(chain->pbl.pp_addr_tbl);
	memset(chain, 0, sizeof(*chain));
}

/* The interrupts need no acknowledging, so qedr's acknowledgements go to plain memory. */
static u32 status_block_init(struct qed_dev *dev, struct qed_sb_info *info, void *block,
			     dma_addr_t dma, u16 id, enum qed_sb_type type)
{
	*info = (struct qed_sb_info){ .sb_virt = block, .sb_phys = dma, .cdev = dev,
				      .igu_addr = (void __iomem __force *)&dev->interrupt_ack };
	dev->status_block = dma;
	return 0;
}

static int add_record(struct qed_dev *dev, void __iomem *doorbell, void *record,
		      enum qed_db_rec_width width, enum qed_db_rec_space space)
{
	if (space != DB_REC_USER)
		return 0;
	return ask(dev, ADD_RECORD, (doorbell - dev->doorbells) % dev->dpi_bytes,
		   virt_to_phys(record));
}

static int fill_dev_info(struct qed_dev *dev, struct qed_dev_rdma_info *info)
{
	*info = (struct qed_dev_rdma_info){
		.common.num_hwfns = 1, .user_dpm_enabled = dev->dpm,
		.rdma_type = dev->iwarp ? QED_RDMA_TYPE_IWARP : QED_RDMA_TYPE_ROCE,
	};
	return 0;
}

static int get_interrupts(struct qed_dev *dev, struct qed_int_info *info)
{
	*info = (struct qed_int_info){ .msix = &dev->cnq_interrupt, .msix_cnt = 1 };
	return 0;
}

/* The numbers of objects depend on the card, and are the emulator's. The rest are qed's. */
static int start(struct qed_dev *dev, struct qed_rdma_start_in_params *in)
{
	u32 qps = dev->iwarp ? 7936 : 8192;

	dev->events = *in->events;
	dev->limits = (struct qed_rdma_device){
		.vendor_id = dev->pdev->vendor, .vendor_part_id = dev->pdev->device,
		/* No chip has this revision, so a pass of the self-test here never counts for a card. */
		.hw_ver = 0xeeee,
		.fw_ver = FW_MAJOR_VERSION << 24 | FW_MINOR_VERSION << 16 |
			  FW_REVISION_VERSION << 8 | FW_ENGINEERING_VERSION,
		.max_qp = qps, .max_ah = qps, .max_cq = dev->iwarp ? qps : 2 * qps, .max_srq = 8192,
		.max_mr = RDMA_MAX_TIDS - 1, .max_pd = RDMA_MAX_PDS, .max_cnq = 1,
		.max_wqe = 0x7fff, .max_srq_wr = 0x7fff, .max_cqe = 0x7ffffffe,
		.max_sge = 4, .max_srq_sge = 4, .max_inline = dev->iwarp ? 128 : 256,
		.max_qp_req_rd_atomic_resc = dev->iwarp ? 32 : 51,
		.max_qp_resp_rd_atomic_resc = dev->iwarp ? 32 : 64,
		.max_mr_size = 1ULL << 40, .page_size_caps = 0xfffff000,
		.max_pkey = !dev->iwarp, .dev_ack_delay = 15,
	};
	addrconf_addr_eui48((u8 *)&dev->limits.node_guid, in->mac_addr);
	dev->limits.sys_image_guid = dev->limits.node_guid;
	dev->port = (struct qed_rdma_port){ .port_state = QED_RDMA_PORT_UP, .link_speed = 25000,
					    .max_msg_size = 1ULL << 31 };
	return ask(dev, START, dev->status_block, in->cnq_pbl_list[0].pbl_ptr,
		   in->cnq_pbl_list[0].num_pbl_pages);
}

static int add_user(void *context, struct qed_rdma_add_user_out_params *out)
{
	struct qed_dev *dev = context;
	int error = give(ask(dev, ADD_USER), &out->dpi);

	out->dpi_addr = dev->doorbells + out->dpi * dev->dpi_bytes;
	out->dpi_phys_addr = pci_resource_start(dev->pdev, DOORBELL_BAR) + out->dpi * dev->dpi_bytes;
	out->dpi_size = dev->dpi_bytes;
	out->wid_count = dev->windows;
	return error;
}

/* The host is asked only so that it can inject a failure. */
static int add_domain(struct qed_dev *dev, struct ida *ids, u32 count, u16 *id)
{
	int error = ask(dev, ADD_DOMAIN) ?: give(ida_alloc_max(ids, count - 1, GFP_KERNEL), id);

	return error == -ENOSPC ? -EINVAL : error;
}

static int add_cq(void *dev, struct qed_rdma_create_cq_in_params *in, u16 *icid)
{
	return give(ask(dev, ADD_CQ, JOIN(in->cq_handle_hi, in->cq_handle_lo), in->dpi, in->cq_size,
			in->pbl_ptr, in->pbl_num_pages), icid);
}

static int remove_cq(void *dev, struct qed_rdma_destroy_cq_in_params *in,
		     struct qed_rdma_destroy_cq_out_params *out)
{
	return give(ask(dev, REMOVE_CQ, in->icid), &out->num_cq_notif);
}

static int remove_qp(void *context, struct qed_rdma_qp *qp)
{
	struct qed_dev *dev = context;

	if (qp->id >= 0)
		ask(dev, REMOVE_QP, qp->id);
	if (qp->page_lists)
		dma_free_coherent(&dev->pdev->dev, SZ_16K, qp->page_lists, qp->page_lists_dma);
	kfree(qp);
	return 0;
}

/* One page lists the RQ's pages, and three the SQ's. */
static bool lend_page_lists(struct qed_dev *dev, struct qed_rdma_qp *qp,
			    struct qed_rdma_create_qp_in_params *in,
			    struct qed_rdma_create_qp_out_params *out)
{
	if (in->rq_num_pages > SZ_4K / sizeof(u64) || in->sq_num_pages > 3 * SZ_4K / sizeof(u64))
		return false;
	qp->page_lists = dma_alloc_coherent(&dev->pdev->dev, SZ_16K, &qp->page_lists_dma, GFP_KERNEL);
	out->rq_pbl_virt = qp->page_lists;
	out->rq_pbl_phys = qp->page_lists_dma;
	out->sq_pbl_virt = qp->page_lists + SZ_4K;
	out->sq_pbl_phys = qp->page_lists_dma + SZ_4K;
	return qp->page_lists;
}

static struct qed_rdma_qp *add_qp(void *context, struct qed_rdma_create_qp_in_params *in,
				  struct qed_rdma_create_qp_out_params *out)
{
	struct qed_rdma_qp *qp = kzalloc(sizeof(*qp), GFP_KERNEL);
	struct qed_dev *dev = context;

	if (!qp)
		return NULL;
	qp->id = -1;
	/* The kernel's own QPs need fast registration, which the model lacks. */
	if (!in->fmr_and_reserved_lkey && (!dev->iwarp || lend_page_lists(dev, qp, in, out))) {
		u64 words[WORDS] = {
			ADD_QP, JOIN(in->qp_handle_async_hi, in->qp_handle_async_lo),
			JOIN(in->qp_handle_hi, in->qp_handle_lo), in->qp_type, in->pd, in->dpi,
			GET_FIELD(in->flags, QED_ROCE_EDPM_MODE), in->xrcd_id,
			in->use_srq ? in->srq_id : U64_MAX,
			in->sq_cq_id, dev->iwarp ? out->sq_pbl_phys : in->sq_pbl_ptr, in->sq_num_pages,
			in->rq_cq_id, dev->iwarp ? out->rq_pbl_phys : in->rq_pbl_ptr, in->rq_num_pages,
		};

		qp->id = exchange(dev, words);
		out->qp_id = words[1];
		out->icid = words[1];
	}
	if (qp->id >= 0)
		return qp;
	remove_qp(dev, qp);
	return NULL;
}

static int modify_qp(void *dev, struct qed_rdma_qp *qp, struct qed_rdma_modify_qp_in_params *in)
{
	struct qed_rdma_query_qp_out_params next = qp->now;
	int error;

#define GIVEN(flag) GET_FIELD(in->modify_flags, QED_##flag)
#define TAKE(flag, to, from) (next.to = GIVEN(flag) ? in->from : next.to)
	TAKE(RDMA_MODIFY_QP_VALID_NEW_STATE, state, new_state);
	/* On iWARP, qed ignores a move from RTS to any earlier state. */
	if (((struct qed_dev *)dev)->iwarp && qp->now.state == QED_ROCE_QP_STATE_RTS)
		next.state = max(next.state, qp->now.state);
	TAKE(RDMA_MODIFY_QP_VALID_RDMA_OPS_EN, incoming_rdma_read_en, incoming_rdma_read_en);
	TAKE(RDMA_MODIFY_QP_VALID_RDMA_OPS_EN, incoming_rdma_write_en, incoming_rdma_write_en);
	TAKE(RDMA_MODIFY_QP_VALID_RDMA_OPS_EN, incoming_atomic_en, incoming_atomic_en);
	TAKE(RDMA_MODIFY_QP_VALID_MAX_RD_ATOMIC_REQ, max_rd_atomic, max_rd_atomic_req);
	TAKE(RDMA_MODIFY_QP_VALID_MAX_RD_ATOMIC_RESP, max_dest_rd_atomic, max_rd_atomic_resp);
	TAKE(ROCE_MODIFY_QP_VALID_DEST_QP, dest_qp, dest_qp);
	TAKE(ROCE_MODIFY_QP_VALID_RQ_PSN, rq_psn, rq_psn);
	TAKE(ROCE_MODIFY_QP_VALID_SQ_PSN, sq_psn, sq_psn);
	TAKE(ROCE_MODIFY_QP_VALID_ACK_TIMEOUT, timeout, ack_timeout);
	TAKE(ROCE_MODIFY_QP_VALID_RETRY_CNT, retry_cnt, retry_cnt);
	TAKE(ROCE_MODIFY_QP_VALID_RNR_RETRY_CNT, rnr_retry, rnr_retry_cnt);
	TAKE(ROCE_MODIFY_QP_VALID_MIN_RNR_NAK_TIMER, min_rnr_nak_timer, min_rnr_nak_timer);
	next.sqd_async = in->sqd_async;
	if (GIVEN(ROCE_MODIFY_QP_VALID_ADDRESS_VECTOR)) {
		next.dgid = in->dgid;
		next.mtu = in->mtu;
		next.flow_label = in->flow_label;
		next.hop_limit_ttl = in->hop_limit_ttl;
		next.traffic_class_tos = in->traffic_class_tos;
		ask(dev, SET_PATH, qp->id, in->roce_mode, ether_addr_to_u64(in->remote_mac_addr),
		    in->sgid.qwords[0], in->sgid.qwords[1], in->dgid.qwords[0], in->dgid.qwords[1],
		    in->traffic_class_tos, in->flow_label, in->hop_limit_ttl);
	}
	error = ask(dev, MODIFY_QP, qp->id, next.state, next.sqd_async, next.dest_qp, next.mtu,
		    next.incoming_rdma_write_en * IB_ACCESS_REMOTE_WRITE |
		    next.incoming_rdma_read_en * IB_ACCESS_REMOTE_READ |
		    next.incoming_atomic_en * IB_ACCESS_REMOTE_ATOMIC,
		    next.rq_psn, next.sq_psn, next.timeout, next.retry_cnt, next.rnr_retry,
		    next.min_rnr_nak_timer, next.max_rd_atomic);
	if (!error)
		qp->now = next;
	return error;
}

static int query_qp(void *dev, struct qed_rdma_qp *qp, struct qed_rdma_query_qp_out_params *out)
{
	s64 has_failed = ask(dev, HAS_FAILED, qp->id);

	if (has_failed < 0)
		return has_failed;
	if (has_failed)
		qp->now.state = QED_ROCE_QP_STATE_ERR;
	*out = qp->now;
	return 0;
}

static int add_key(void *dev, u32 *index)
{
	s64 result = ask(dev, ADD_KEY);

	*index = result;
	return min(result, 0LL);
}

static int set_key(void *dev, struct qed_rdma_register_tid_in_params *in)
{
	return ask(dev, SET_KEY, in->itid, in->pd, in->vaddr, in->length,
		   in->local_write * IB_ACCESS_LOCAL_WRITE | in->remote_write * IB_ACCESS_REMOTE_WRITE |
		   in->remote_read * IB_ACCESS_REMOTE_READ | in->remote_atomic * IB_ACCESS_REMOTE_ATOMIC,
		   in->pbl_ptr, in->pbl_two_level ? BIT(in->pbl_page_size_log) / sizeof(u64) : 0);
}

static int add_srq(void *dev, struct qed_rdma_create_srq_in_params *in,
		   struct qed_rdma_create_srq_out_params *out)
{
	return give(ask(dev, ADD_SRQ, in->pd_id, in->pbl_base_addr, in->num_pages,
			in->prod_pair_addr, in->is_xrc, in->xrcd_id, in->cq_cid), &out->srq_id);
}

/* The connection manager's MADs do not use a QP, but qed's "light L2" path for raw frames. */
static int open_mads(void *context, struct qed_ll2_acquire_data *data)
{
	struct qed_dev *dev = context;

	dev->mad_callbacks = *data->cbs;
	*data->p_connection_handle = 0;
	return 0;
}

/* qedr holds a lock from a frame's first fragment to its last. */
static int add_fragment(void *context, u8 handle, dma_addr_t address, u16 length)
{
	struct qed_dev *dev = context;

	ask(dev, ADD_FRAGMENT, address, length);
	return --dev->mad_fragments ? 0 : ask(dev, SEND_MAD, (uintptr_t)dev->mad);
}

static int begin_mad(void *context, u8 handle, struct qed_ll2_tx_pkt_info *frame, bool notify)
{
	struct qed_dev *dev = context;

	dev->mad = frame->cookie;
	dev->mad_fragments = frame->num_of_bds;
	return add_fragment(dev, handle, frame->first_frag, frame->first_frag_len);
}

/* The calls that pass straight through, or have nothing to do. */
#define DEV ((struct qed_dev *)dev)
static void *get_context(struct qed_dev *dev) { return dev; }
static struct qed_rdma_device *query_device(void *dev) { return &DEV->limits; }
static struct qed_rdma_port *query_port(void *dev) { return &DEV->port; }
static void remove_user(void *dev, u16 dpi) { ask(dev, REMOVE_USER, dpi); }
static int add_pd(void *dev, u16 *id) { return add_domain(dev, &DEV->pds, RDMA_MAX_PDS, id); }
static void remove_pd(void *dev, u16 id) { ida_free(&DEV->pds, id); }
static int add_xrcd(void *dev, u16 *id) { return add_domain(dev, &DEV->xrcds, XRCDS, id); }
static void remove_xrcd(void *dev, u16 id) { ida_free(&DEV->xrcds, id); }
static int clear_key(void *dev, u32 index) { return ask(dev, CLEAR_KEY, index); }
static void remove_key(void *dev, u32 index) { ask(dev, REMOVE_KEY, index); }
static int modify_srq(void *dev, struct qed_rdma_modify_srq_in_params *in)
{ return ask(dev, SET_SRQ_LIMIT, in->srq_id, in->wqe_limit); }
static int remove_srq(void *dev, struct qed_rdma_destroy_srq_in_params *in)
{ return ask(dev, REMOVE_SRQ, in->srq_id); }
static int receive_mad(void *dev, u8 handle, dma_addr_t address, u16 length, void *cookie, u8 notify)
{ return ask(dev, RECEIVE_MAD, address, length); }
static int one_vector(struct qed_dev *dev) { return 1; }
static int set_vectors(struct qed_dev *dev, u16 count) { return 1; }
static int first_status_block(struct qed_dev *dev) { return 0; }
static u8 first_engine(struct qed_dev *dev) { return 0; }
static u32 status_block_release(struct qed_dev *dev, struct qed_sb_info *info, u16 id,
				enum qed_sb_type type) { return 0; }
static int remove_record(struct qed_dev *dev, void __iomem *doorbell, void *record) { return 0; }
static void cnq_consumed(void *dev, u8 index, u16 count) {}
static int stop(void *dev) { return 0; }
static int switch_mads(void *dev, u8 handle) { return 0; }
static void close_mads(void *dev, u8 handle) {}
static int filter_mads(struct qed_dev *dev, u8 *old_mac, const u8 *new_mac) { return 0; }
/* The model has no iWARP connection manager. */
static int no_connect(void *dev, struct qed_iwarp_connect_in *in, struct qed_iwarp_connect_out *out)
{ return -EOPNOTSUPP; }
static int no_listen(void *dev, struct qed_iwarp_listen_in *in, struct qed_iwarp_listen_out *out)
{ return -EOPNOTSUPP; }

static const struct qed_common_ops common_ops = {
	.sb_init = status_block_init, .sb_release = status_block_release,
	.chain_alloc = chain_alloc, .chain_free = chain_free,
	.db_recovery_add = add_record, .db_recovery_del = remove_record,
	.get_affin_hwfn_idx = first_engine,
};

static const struct qed_rdma_ops rdma_ops = {
	.common = &common_ops, .fill_dev_info = fill_dev_info, .rdma_get_rdma_ctx = get_context,
	.rdma_init = start, .rdma_stop = stop,
	.rdma_query_device = query_device, .rdma_query_port = query_port,
	.rdma_get_min_cnq_msix = one_vector, .rdma_set_rdma_int = set_vectors,
	.rdma_get_rdma_int = get_interrupts, .rdma_get_start_sb = first_status_block,
	.rdma_cnq_prod_update = cnq_consumed,
	.rdma_add_user = add_user, .rdma_remove_user = remove_user,
	.rdma_alloc_pd = add_pd, .rdma_dealloc_pd = remove_pd,
	.rdma_alloc_xrcd = add_xrcd, .rdma_dealloc_xrcd = remove_xrcd,
	.rdma_create_cq = add_cq, .rdma_destroy_cq = remove_cq,
	.rdma_create_qp = add_qp, .rdma_destroy_qp = remove_qp,
	.rdma_modify_qp = modify_qp, .rdma_query_qp = query_qp,
	.rdma_alloc_tid = add_key, .rdma_free_tid = remove_key,
	.rdma_register_tid = set_key, .rdma_deregister_tid = clear_key,
	.rdma_create_srq = add_srq, .rdma_modify_srq = modify_srq, .rdma_destroy_srq = remove_srq,
	.ll2_acquire_connection = open_mads, .ll2_release_connection = close_mads,
	.ll2_establish_connection = switch_mads, .ll2_terminate_connection = switch_mads,
	.ll2_set_mac_filter = filter_mads, .ll2_post_rx_buffer = receive_mad,
	.ll2_prepare_tx_packet = begin_mad, .ll2_set_fragment_of_tx_packet = add_fragment,
	.iwarp_connect = no_connect, .iwarp_create_listen = no_listen,
};

const struct qed_rdma_ops *qed_get_rdma_ops(void)
{
	return &rdma_ops;
}
EXPORT_SYMBOL(qed_get_rdma_ops);

/* Lets the host inject the failure of an mmap. */
static int mmap_or_fail(struct ib_ucontext *context, struct vm_area_struct *vma)
{
	return ask(nics[0], MAP) ?: qedr_mmap(context, vma);
}

int qede_rdma_register_driver(struct qedr_driver *qedr)
{
	int i;

	for (i = 0; i < NICS && nics[i]; i++) {
		struct ib_device *device;

		nics[i]->qedr = qedr->add(nics[i], nics[i]->pdev, nics[i]->netdev);
		device = ib_device_get_by_netdev(nics[i]->netdev, RDMA_DRIVER_QEDR);
		if (device) {
			qedr_mmap = device->ops.mmap;
			device->ops.mmap = mmap_or_fail;
			ib_device_put(device);
		}
	}
	return 0;
}
EXPORT_SYMBOL(qede_rdma_register_driver);

void qede_rdma_unregister_driver(struct qedr_driver *qedr)
{
	int i;

	for (i = 0; i < NICS && nics[i]; i++)
		if (nics[i]->qedr)
			qedr->remove(nics[i]->qedr);
}
EXPORT_SYMBOL(qede_rdma_unregister_driver);

static int probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct qed_dev *dev = devm_kzalloc(&pdev->dev, sizeof(*dev), GFP_KERNEL);
	u64 facts[WORDS] = { DESCRIBE }, index;
	u8 mac[ETH_ALEN];
	int error;

	if (!dev || pcim_enable_device(pdev) ||
	    dma_set_mask_and_coherent(&pdev->dev, DMA_BIT_MASK(64)))
		return -ENODEV;
	dev->pdev = pdev;
	dev->bell = pcim_iomap(pdev, MAILBOX_BAR, 0);
	/* As in qed. Were this mapping uncached, a program's would be too. */
	dev->doorbells = devm_ioremap_wc(&pdev->dev, pci_resource_start(pdev, DOORBELL_BAR),
					 pci_resource_len(pdev, DOORBELL_BAR));
	dev->mailbox = dmam_alloc_coherent(&pdev->dev, PAGE_SIZE, &dev->mailbox_dma, GFP_KERNEL);
	if (!dev->bell || !dev->doorbells || !dev->mailbox)
		return -ENOMEM;
	spin_lock_init(&dev->lock);
	ida_init(&dev->pds);
	ida_init(&dev->xrcds);

	index = exchange(dev, facts);
	u64_to_ether_addr(facts[1], mac);
	dev->iwarp = facts[2];
	dev->dpm = facts[3];
	dev->windows = facts[4];
	dev->dpi_bytes = facts[5];
	/* qede's interface is a virtio one on the same port of the host's switch. */
	rcu_read_lock();
	dev->netdev = dev_getbyhwaddr_rcu(&init_net, ARPHRD_ETHER, mac);
	dev_hold(dev->netdev);
	rcu_read_unlock();
	if (!dev->netdev || index >= NICS)
		return -ENODEV;
	dev->cnq_interrupt.vector = pci_irq_vector(interrupter, 2 * index);
	error = devm_request_threaded_irq(&pdev->dev, pci_irq_vector(interrupter, 2 * index + 1),
					  NULL, deliver_events, IRQF_ONESHOT, KBUILD_MODNAME, dev);
	if (!error)
		nics[index] = dev;
	return error;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_QLOGIC, 0x8070) }, {} };

static struct pci_driver driver = {
	.name = KBUILD_MODNAME, .id_table = ids, .probe = probe, .driver.suppress_bind_attrs = true,
};

/* QEMU's proxy device can interrupt only through KVM, so an ivshmem device lends its vectors. */
static int __init load(void)
{
	interrupter = pci_get_device(PCI_VENDOR_ID_REDHAT_QUMRANET, 0x1110, NULL);
	if (!interrupter || pci_enable_device(interrupter))
		return -ENODEV;
	pci_set_master(interrupter);
	if (pci_alloc_irq_vectors(interrupter, 2 * NICS, 2 * NICS, PCI_IRQ_MSIX) < 0)
		return -ENODEV;
	return pci_register_driver(&driver);
}
module_init(load);

MODULE_DESCRIPTION("Stands in for qed and qede in the guest of qedr-rs");
MODULE_LICENSE("Dual MIT/GPL");
