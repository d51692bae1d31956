/* Writes blocks to the iSER disk at a URL with libiscsi, one at a time, and reads each back. */
#include <iscsi/iscsi.h>
#include <iscsi/scsi-lowlevel.h>
#include <string.h>

#include "check.h"

enum { SECTOR = 512, BLOCK = 4096, BLOCKS = 200 };

/* The test checks the target's file against the same pattern. */
static void fill(unsigned char *data, int block)
{
	for (int at = 0; at < BLOCK; at++)
		data[at] = (block * BLOCK + at) % 251;
}

static struct scsi_task *succeeded(struct scsi_task *task)
{
	CHECK(task);
	EQUAL(task->status, SCSI_STATUS_GOOD);
	return task;
}

int main(int count, char **words)
{
	static unsigned char data[BLOCK], back[BLOCK];

	EQUAL(count, 3);
	struct iscsi_context *iscsi = iscsi_create_context(words[1]);
	CHECK(iscsi);
	struct iscsi_url *url = iscsi_parse_full_url(iscsi, words[2]);
	CHECK(url);
	OK(iscsi_set_session_type(iscsi, ISCSI_SESSION_NORMAL));
	OK(iscsi_full_connect_sync(iscsi, url->portal, url->lun));

	for (int block = 0; block < BLOCKS; block++) {
		fill(data, block);
		scsi_free_scsi_task(succeeded(iscsi_write10_sync(iscsi, url->lun,
			block * (BLOCK / SECTOR), data, BLOCK, SECTOR, 0, 0, 0, 0, 0)));
	}
	for (int block = 0; block < BLOCKS; block++) {
		struct scsi_iovec into = { back, BLOCK };

		scsi_free_scsi_task(succeeded(iscsi_read10_iov_sync(iscsi, url->lun,
			block * (BLOCK / SECTOR), BLOCK, SECTOR, 0, 0, 0, 0, 0, &into, 1)));
		fill(data, block);
		OK(memcmp(back, data, BLOCK));
	}
	OK(iscsi_logout_sync(iscsi));
	return 0;
}
