/* A libibverbs whose devices are all in one process, and behave as real ones do where Soft-RoCE differs.
 * Every request completes within its post. `__init__.py` adds the devices and sets their `struct port`. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#undef ibv_query_port

enum { MOST = 64, DEPTH = 1024, PKEYS = 4, GRH = 40, FULL_MEMBER = 0x8000, LOGGED = 4096 };

struct port {
    /* What the device is like. A LID of 0 makes it RoCE. */
    int lid, mac, down, max_inline, cannot_reset, sr_iov, behind_router, fail_next_send, pkeys[PKEYS];
    /* What it has seen. The service levels are sets of bits. */
    int opened, with_grh, without_grh, send_levels, read_levels;
};
struct device { struct ibv_device ibv; struct port port; union ibv_gid gid; };
struct context { struct ibv_context ibv; int events; };
struct channel { struct ibv_comp_channel ibv; int events; };
struct cq { struct ibv_cq ibv; int armed; unsigned head, tail; struct ibv_wc entries[DEPTH]; };
struct path { struct ibv_ah_attr attr; int mac; };
struct ah { struct ibv_ah ibv; struct path path; };
struct qp {
    struct ibv_qp ibv;
    struct path path;
    unsigned pkey_index, peer, head, tail;
    struct { uint64_t id, address; } receives[DEPTH];
};

/* Every registration so far. */
struct { uint64_t address, length, access; } stand_in_regions[LOGGED];
int stand_in_region_count;
/* Whether the kernel copies pinned pages for a child, and whether `ibv_fork_init` comes too late. */
int stand_in_copies_on_fork = 1, stand_in_fork_init_fails;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct device devices[MOST];
static int device_count, hides_pages;
static void *contexts[MOST], *pairs[MOST], *regions[MOST];
static unsigned last_number = 16;

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define EACH(type, item, table) for (int at = 0; at < MOST; at++) for (type *item = table[at]; item; item = NULL)

static void replace(void **table, void *old, void *new) {
    for (int at = 0; at < MOST; at++)
        if (table[at] == old) {
            table[at] = new;
            return;
        }
    abort();
}

static int open_pipe(int *writing_end) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) abort();
    *writing_end = ends[1];
    return ends[0];
}

static struct device *device_of(struct ibv_context *context) { return (struct device *)context->device; }
static int has_gid(struct device *device, const union ibv_gid *gid) { return !memcmp(&device->gid, gid, 16); }

struct port *stand_in_add(const char *name, const char *node, const char *gid) {
    struct device *device = &devices[device_count++];
    strcpy(device->ibv.name, name);
    strcpy(device->ibv.dev_name, node);
    memcpy(&device->gid, gid, 16);
    device->port = (struct port){.max_inline = 256, .pkeys = {0xffff}};
    return &device->port;
}

void stand_in_announce(struct port *port, int type) {
    LOCKED;
    struct ibv_async_event event = {.element.port_num = 1, .event_type = type};
    EACH(struct context, context, contexts)
        if (&device_of(&context->ibv)->port == port && write(context->events, &event, sizeof event) < 0) abort();
}

/* The data path */

static void complete(struct ibv_cq *queue, struct ibv_wc entry) {
    struct cq *cq = (struct cq *)queue;
    if (cq->tail - cq->head == DEPTH) abort();
    cq->entries[cq->tail++ % DEPTH] = entry;
    if (cq->armed && write(((struct channel *)queue->channel)->events, &queue, sizeof queue) < 0) abort();
    cq->armed = 0;
}

static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *entries) {
    LOCKED;
    struct cq *cq = (struct cq *)queue;
    int count = 0;
    while (count < room && cq->head != cq->tail) entries[count++] = cq->entries[cq->head++ % DEPTH];
    return count;
}

static int arm_cq(struct ibv_cq *queue, int solicited_only) {
    LOCKED;
    ((struct cq *)queue)->armed = 1;
    return 0;
}

static void fail(struct qp *qp) {
    qp->ibv.state = IBV_QPS_ERR;
    while (qp->head != qp->tail)
        complete(qp->ibv.recv_cq,
                 (struct ibv_wc){.wr_id = qp->receives[qp->head++ % DEPTH].id, .status = IBV_WC_WR_FLUSH_ERR});
}

/* The queue pair that a packet reaches, if any. */
static struct qp *reached(struct qp *sender, const struct path *path, unsigned number) {
    struct port *from = &device_of(sender->ibv.context)->port;
    int global = path->attr.is_global;
    global ? from->with_grh++ : from->without_grh++;
    EACH(struct qp, qp, pairs) {
        if (qp->ibv.qp_num != number || qp->ibv.state != IBV_QPS_RTS) continue;
        struct device *device = device_of(qp->ibv.context);
        struct port *to = &device->port;
        int ours = from->pkeys[sender->pkey_index], theirs = to->pkeys[qp->pkey_index];
        int addressed = to->lid ? to->lid == path->attr.dlid : to->mac == path->mac;
        /* Virtual functions share their LID, and a router forwards by GID. */
        int needs_grh = to->sr_iov || to->behind_router != from->behind_router;
        if (from->down || to->down || !addressed) return NULL;
        if (global ? !has_gid(device, &path->attr.grh.dgid) : needs_grh) return NULL;
        return (ours ^ theirs) & ~FULL_MEMBER || !((ours | theirs) & FULL_MEMBER) ? NULL : qp;
    }
    return NULL;
}

static int send_datagram(struct qp *qp, struct ibv_send_wr *request) {
    struct device *from = device_of(qp->ibv.context);
    struct path *path = &((struct ah *)request->wr.ud.ah)->path;
    if (from->port.fail_next_send) {
        from->port.fail_next_send = 0;
        return IBV_WC_LOC_QP_OP_ERR;
    }
    struct qp *to = reached(qp, path, request->wr.ud.remote_qpn);
    unsigned length = request->num_sge ? request->sg_list->length : 0;
    if (length) from->port.send_levels |= 1 << path->attr.sl;
    if (!to || to->head == to->tail) return IBV_WC_SUCCESS;
    unsigned slot = to->head++ % DEPTH;
    char *buffer = (char *)to->receives[slot].address;
    if (path->attr.is_global) {
        memset(buffer, 0x60, GRH);
        memcpy(buffer + 8, &from->gid, 16);
    }
    if (length) memcpy(buffer + GRH, (void *)request->sg_list->addr, length);
    complete(to->ibv.recv_cq, (struct ibv_wc){
        .wr_id = to->receives[slot].id, .opcode = IBV_WC_RECV, .byte_len = GRH + length, .sl = path->attr.sl,
        .src_qp = qp->ibv.qp_num, .slid = from->port.lid, .wc_flags = path->attr.is_global ? IBV_WC_GRH : 0});
    return IBV_WC_SUCCESS;
}

static int read_remote(struct qp *qp, struct ibv_send_wr *request) {
    struct qp *peer = reached(qp, &qp->path, qp->peer);
    device_of(qp->ibv.context)->port.read_levels |= 1 << qp->path.attr.sl;
    /* As hfi1 does, a connected queue pair drops packets that differ from its own in having a header. */
    if (!peer || peer->path.attr.is_global != qp->path.attr.is_global) return IBV_WC_RETRY_EXC_ERR;
    uint64_t start = request->wr.rdma.remote_addr, length = request->sg_list->length;
    EACH(struct ibv_mr, mr, regions)
        if (mr->rkey == request->wr.rdma.rkey && mr->pd == peer->ibv.pd && start >= (uint64_t)mr->addr &&
            start + length <= (uint64_t)mr->addr + mr->length) {
            memcpy((void *)request->sg_list->addr, (void *)start, length);
            return IBV_WC_SUCCESS;
        }
    return IBV_WC_REM_ACCESS_ERR;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    LOCKED;
    struct qp *qp = (struct qp *)pair;
    for (; request; request = request->next) {
        int status = pair->state != IBV_QPS_RTS    ? IBV_WC_WR_FLUSH_ERR
                     : pair->qp_type == IBV_QPT_UD ? send_datagram(qp, request)
                                                   : read_remote(qp, request);
        if (status || request->send_flags & IBV_SEND_SIGNALED)
            complete(pair->send_cq, (struct ibv_wc){.wr_id = request->wr_id, .status = status});
        if (status) fail(qp);
    }
    return 0;
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    LOCKED;
    struct qp *qp = (struct qp *)pair;
    for (; request; request = request->next) {
        qp->receives[qp->tail % DEPTH].id = request->wr_id;
        qp->receives[qp->tail++ % DEPTH].address = request->sg_list->addr;
    }
    if (pair->state == IBV_QPS_ERR) fail(qp);
    return 0;
}

/* Devices */

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(device_count + 1, sizeof *list);
    for (int at = 0; at < device_count; at++) list[at] = &devices[at].ibv;
    if (count) *count = device_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    LOCKED;
    struct context *context = NEW(struct context);
    ((struct device *)device)->port.opened++;
    context->ibv.device = device;
    context->ibv.cmd_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    context->ibv.async_fd = open_pipe(&context->events);
    context->ibv.ops = (struct ibv_context_ops){
        .poll_cq = poll_cq, .req_notify_cq = arm_cq, .post_send = post_send, .post_recv = post_recv};
    replace(contexts, NULL, context);
    return &context->ibv;
}

int ibv_close_device(struct ibv_context *context) {
    LOCKED;
    replace(contexts, context, NULL);
    close(context->cmd_fd), close(context->async_fd), close(((struct context *)context)->events);
    return free(context), 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .max_mr_size = 1 << 30, .max_qp = MOST, .max_qp_wr = DEPTH, .max_cqe = DEPTH, .max_mr = MOST,
        .max_ah = 1024, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *attr) {
    struct port *port = &device_of(context)->port;
    *(struct ibv_port_attr *)attr = (struct ibv_port_attr){
        .state = port->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1, .max_msg_sz = 1 << 30, .pkey_tbl_len = PKEYS,
        .lid = port->lid, .link_layer = port->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = port->sr_iov ? IBV_QPF_GRH_REQUIRED : 0};
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t size) {
    struct device *device = device_of(context);
    *entry = (struct ibv_gid_entry){
        .gid = device->gid, .gid_type = device->port.lid ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2};
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    *pkey = htobe16(device_of(context)->port.pkeys[index]);
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    return read(context->async_fd, event, sizeof *event) == sizeof *event ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

/* Memory */

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return stand_in_copies_on_fork ? IBV_FORK_UNNEEDED : hides_pages ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void) {
    hides_pages = !stand_in_fork_init_fails;
    return hides_pages ? 0 : EINVAL;
}

static void advise(struct ibv_mr *mr, int advice) {
    size_t head = (size_t)mr->addr % getpagesize();
    if (hides_pages && madvise((char *)mr->addr - head, head + mr->length, advice)) abort();
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = NEW(struct ibv_pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access) {
    LOCKED;
    if (iova != (uint64_t)start || stand_in_region_count == LOGGED) abort();
    struct ibv_mr *mr = NEW(struct ibv_mr);
    *mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = start, .length = length};
    mr->lkey = mr->rkey = ++last_number;
    advise(mr, MADV_DONTFORK);
    replace(regions, NULL, mr);
    stand_in_regions[stand_in_region_count] = (typeof(*stand_in_regions)){iova, length, access};
    stand_in_region_count++;
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    advise(mr, MADV_DOFORK);
    replace(regions, mr, NULL);
    return free(mr), 0;
}

/* Queues */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = NEW(struct channel);
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = open_pipe(&channel->events)};
    return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd), close(((struct channel *)channel)->events);
    return free(channel), 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cookie,
                             struct ibv_comp_channel *channel, int vector) {
    struct cq *cq = NEW(struct cq);
    cq->ibv = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
    return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cookie) {
    return read(channel->fd, cq, sizeof *cq) == sizeof *cq ? 0 : -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "stand-in failure"; }

/* As mlx5 does, it keeps the MAC address that the peer has now. */
static struct path find_path(const struct ibv_ah_attr *attr) {
    struct path path = {*attr, -1};
    for (int at = 0; at < device_count; at++)
        if (has_gid(&devices[at], &attr->grh.dgid)) path.mac = devices[at].port.mac;
    return path;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    struct ah *ah = NEW(struct ah);
    ah->path = find_path(attr);
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah) { return free(ah), 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    /* As bnxt_re did, it refuses without setting `errno`. */
    if (attr->cap.max_inline_data > device_of(pd->context)->port.max_inline) return NULL;
    LOCKED;
    struct qp *qp = NEW(struct qp);
    qp->ibv = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = attr->send_cq,
                              .recv_cq = attr->recv_cq, .qp_num = ++last_number, .qp_type = attr->qp_type};
    replace(pairs, NULL, qp);
    return &qp->ibv;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attr, int mask) {
    LOCKED;
    struct qp *qp = (struct qp *)pair;
    enum ibv_qp_state state = attr->qp_state;
    /* As irdma does, it reports success, and refuses the step after. */
    if (state == IBV_QPS_RESET && device_of(pair->context)->port.cannot_reset) state = IBV_QPS_ERR;
    if (state == IBV_QPS_ERR) return fail(qp), 0;
    if (state != IBV_QPS_RESET && state != pair->state + 1) return EINVAL;
    if (mask & IBV_QP_PKEY_INDEX) qp->pkey_index = attr->pkey_index;
    if (mask & IBV_QP_AV) qp->path = find_path(&attr->ah_attr), qp->peer = attr->dest_qp_num;
    pair->state = state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    replace(pairs, qp, NULL);
    return free(qp), 0;
}
