/* A stand-in for libfabric.so.1 that makes a software provider as demanding as any may be.
 *
 *   cc -shared -fPIC -Wall -Wextra -Werror -O1 -Wl,--version-script=tests/fabric/fussy.map \
 *       tests/fabric/fussy.c -o DIR/libfabric.so.1
 *
 * Put DIR first on LD_LIBRARY_PATH, and the real library's absolute path in FUSSY_LIBRARY.
 * FUSSY_SEED seeds the random choices. FUSSY is a comma list of these behaviours, for each of which
 * fussy_count(name) counts what is in brackets:
 *
 *   reorder    no FI_ORDER_SAS, and completions are delayed at random [receives overtaken]
 *   context    FI_CONTEXT2, all of which is overwritten and must stay so [checks]
 *   local      FI_MR_LOCAL and FI_MR_ALLOCATED [descriptors checked]
 *   keys       FI_MR_PROV_KEY [keys picked]
 *   endpoint   FI_MR_ENDPOINT [registrations enabled]
 *   small      no inject, messages of 2048 bytes in one piece, queues of 8 [posts checked]
 *   again      one post in eight gets -FI_EAGAIN [refusals]
 *   sleepless  completion queues have no wait objects [refusals]
 *   fail       fi_sendmsg of a piece that contains FUSSY-FAIL ends in FI_EIO, unsent [sends]
 *   lose       a send or inject of a piece that contains FUSSY-LOSE succeeds, unsent [sends]
 *   garble     fi_sendmsg of a piece that contains FUSSY-GARBLE has a byte near an end changed [sends]
 *   slow       completions of sends are held for many reads [the most sends in flight]
 *   device     the provider is called cxi, whose reads the transport uses [infos renamed]
 *
 * A breach of the rules aborts the process. The application holds proxies, and the provider sees
 * only its own objects and infos. The proxies have just the calls that the transport makes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

enum behaviour {
    REORDER, CONTEXT, LOCAL, KEYS, ENDPOINT, SMALL, AGAIN, SLEEPLESS, FAIL, LOSE, GARBLE, SLOW,
    DEVICE, ALL
};
static const char *const NAMES[ALL] = {"reorder",  "context", "local",  "keys",
                                       "endpoint", "small",   "again",  "sleepless",
                                       "fail",     "lose",    "garble", "slow", "device"};
/* A completion is due within MAX_DELAY reads of its arrival, and a read takes in BATCH at most. */
enum { SLOW_DELAY = 200 };
enum { MAX_DELAY = 16, BATCH = 64, MAX_PIECES = 16, SMALL_MESSAGE = 2048, SMALL_QUEUE = 8 };

static bool on[ALL];
static atomic_ulong counts[ALL];
static atomic_uint next_seed;
static struct {
    typeof(fi_version) *version;
    typeof(fi_strerror) *strerror;
    typeof(fi_fabric) *fabric;
    typeof(fi_freeinfo) *freeinfo;
    typeof(fi_getinfo) *getinfo;
    typeof(fi_open) *open;
} library;

/* An edited copy of one of the provider's infos. */
struct offer {
    struct fi_info info, *real;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
};

/* An operation, from its post until the application has read its completion. */
struct op {
    struct fi_context2 scratch; /* The provider's, which has this struct as the context. */
    struct fi_context2 scribble;
    struct fi_cq_err_entry entry;
    struct proxy *ep; /* Null if that is closed, or if the operation is the provider's own. */
    bool receives;
    unsigned long arrival, due;
    struct op *next;
};

union object {
    struct fid fid;
    struct fid_fabric fabric;
    struct fid_domain domain;
    struct fid_cq cq;
    struct fid_ep ep;
    struct fid_mr mr;
};

struct proxy {
    union object face, *real;
    struct proxy *domain;
    union {
        struct { /* A domain, whose lock guards all that is in it. */
            pthread_mutex_t lock;
            struct proxy *regions;
            size_t key_size;
        };
        struct { /* A completion queue. `done` is in the order of `due`. */
            struct op *flying, *done;
            unsigned long reads, arrivals, latest_receive;
            unsigned seed;
        };
        struct { /* An endpoint. `posted` is indexed by whether they are receives. */
            struct proxy *cq;
            size_t posted[2], inject_size, max_message, max_pieces;
        };
        struct { /* A registration. */
            struct proxy *next, *bound;
            uintptr_t start, end;
            uint64_t access;
            bool enabled;
        };
    };
};

/* Some providers catch SIGABRT, to print backtraces and leave files. */
#define REQUIRE(condition, format, ...) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "fussy: " format "\n", ##__VA_ARGS__); \
            signal(SIGABRT, SIG_DFL); \
            abort(); \
        } \
    } while (0)

#define REAL(object) (((struct proxy *)(object))->real)

/* Declares `it`, the proxy of `object`, and holds its domain's lock to the end of the block. */
#define ENTER(object) \
    struct proxy *it = (struct proxy *)(object); \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &it->domain->lock; \
    pthread_mutex_lock(held)

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

static void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    REQUIRE(memory, "out of memory");
    return memory;
}

/* Whether the behaviour is on, in which case this counts as one of its acts. */
static bool acts(enum behaviour behaviour) { return on[behaviour] && ++counts[behaviour]; }

/* ---- Completions ---- */

static void check_context(struct op *op) {
    if (op->ep && acts(CONTEXT))
        REQUIRE(!memcmp(op->entry.op_context, &op->scribble, sizeof op->scribble),
                "context %p was changed before its completion", op->entry.op_context);
}

static void hold(struct proxy *cq, struct op *op) {
    op->arrival = ++cq->arrivals;
    op->due = cq->reads + (on[REORDER] ? rand_r(&cq->seed) % MAX_DELAY : 0);
    if (on[SLOW] && !op->receives && op->ep) {
        op->due += SLOW_DELAY;
        if (op->ep->posted[0] > counts[SLOW]) counts[SLOW] = op->ep->posted[0];
    }
    struct op **link = &cq->done;
    while (*link && (*link)->due <= op->due) link = &(*link)->next;
    op->next = *link;
    *link = op;
}

/* Moves one of the provider's completions to `done`, if it has any. Returns as fi_cq_read does. */
static ssize_t collect(struct proxy *cq) {
    /* Later releases have a longer error entry, which starts as every entry does. */
    struct { struct fi_cq_err_entry entry; uint64_t room[4]; } got = {0};
    ssize_t result = fi_cq_read(&cq->real->cq, &got, 1);
    if (result == -FI_EAVAIL) result = fi_cq_readerr(&cq->real->cq, &got.entry, 0);
    if (result <= 0) return result;
    struct op **link = &cq->flying, *op;
    while (*link && *link != got.entry.op_context) link = &(*link)->next;
    if ((op = *link)) {
        *link = op->next;
        got.entry.op_context = op->entry.op_context;
    } else {
        op = zeroed(sizeof *op);
    }
    op->entry = got.entry;
    /* The provider's next read takes those bytes back. */
    op->entry.err_data = NULL;
    op->entry.err_data_size = 0;
    hold(cq, op);
    return result;
}

static bool is_due(struct proxy *cq) { return cq->done && cq->done->due <= cq->reads; }

static void deliver(struct proxy *cq, void *entry, size_t size) {
    struct op *op = cq->done;
    cq->done = op->next;
    check_context(op);
    if (op->ep) op->ep->posted[op->receives]--;
    if (op->receives && op->arrival < cq->latest_receive) counts[REORDER]++;
    else if (op->receives) cq->latest_receive = op->arrival;
    memcpy(entry, &op->entry, size);
    free(op);
}

static ssize_t cq_read(struct fid_cq *cq, void *buffer, size_t room) {
    ENTER(cq);
    it->reads++;
    ssize_t result = 1, count = 0;
    for (int i = 0; i < BATCH && result > 0; i++) result = collect(it);
    struct fi_cq_msg_entry *entries = buffer;
    while ((size_t)count < room && is_due(it) && !it->done->entry.err)
        deliver(it, &entries[count++], sizeof *entries);
    if (count) return count;
    if (is_due(it) && it->done->entry.err) return -FI_EAVAIL;
    return result < 0 ? result : -FI_EAGAIN;
}

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    ENTER(cq);
    REQUIRE(!flags, "fi_cq_readerr takes no flags");
    if (!is_due(it) || !it->done->entry.err) return -FI_EAGAIN;
    deliver(it, entry, sizeof *entry);
    return 1;
}

static int trywait(struct fid_fabric *fabric, struct fid **queues, int count) {
    int result = 0;
    for (int i = 0; i < count && !result; i++) {
        ENTER(queues[i]);
        struct fid *real = &it->real->fid;
        result = it->done ? -FI_EAGAIN : fi_trywait(&REAL(fabric)->fabric, &real, 1);
    }
    return result;
}

/* ---- Posts ---- */

/* Checks the descriptor of `piece`, and returns the provider's. */
static void *real_descriptor(struct proxy *ep, void *desc, struct iovec piece, uint64_t access) {
    if (!acts(LOCAL) && !desc) return NULL;
    struct proxy *mr = ep->domain->regions;
    while (mr && mr->face.mr.mem_desc != desc) mr = mr->next;
    uintptr_t start = (uintptr_t)piece.iov_base;
    REQUIRE(mr, "descriptor %p is not that of a live registration in this domain", desc);
    REQUIRE(mr->start <= start && start <= mr->end && piece.iov_len <= mr->end - start,
            "descriptor %p does not cover %zu bytes at %p", desc, piece.iov_len, piece.iov_base);
    REQUIRE(mr->access & access, "descriptor %p lacks the access %s", desc,
            access == FI_SEND ? "FI_SEND" : access == FI_RECV ? "FI_RECV" : "FI_READ");
    REQUIRE(!on[ENDPOINT] || (mr->enabled && mr->bound == ep),
            "descriptor %p is not enabled on this endpoint", desc);
    return fi_mr_desc(&mr->real->mr);
}

static bool marked(const struct fi_msg *msg, enum behaviour behaviour, const char *mark) {
    for (size_t i = 0; on[behaviour] && i < msg->iov_count; i++)
        if (memmem(msg->msg_iov[i].iov_base, msg->msg_iov[i].iov_len, mark, strlen(mark)))
            return acts(behaviour);
    return false;
}

/* Checks what `ep` is asked to do, and returns whether it has room for that just now. */
static bool admits(struct proxy *ep, const struct fi_msg *msg, bool receives, uint64_t flags) {
    REQUIRE(ep->cq, "a post on an endpoint with no completion queue");
    REQUIRE(msg->iov_count <= ep->max_pieces, "%zu pieces exceed iov_limit", msg->iov_count);
    size_t len = 0;
    for (size_t i = 0; i < msg->iov_count; i++) len += msg->msg_iov[i].iov_len;
    REQUIRE(receives || len <= ep->max_message, "%zu bytes exceed max_msg_size", len);
    REQUIRE(!(flags & FI_INJECT) || len <= ep->inject_size, "%zu bytes exceed inject_size", len);
    if (acts(SMALL) && ep->posted[receives] >= SMALL_QUEUE) return false;
    return !(rand_r(&ep->cq->seed) % 8 == 0 && acts(AGAIN));
}

static void claim_context(struct proxy *cq, struct op *op) {
    void *context = op->entry.op_context;
    REQUIRE(context, "an operation has no context");
    for (int list = 0; list < 2; list++)
        for (struct op *other = list ? cq->done : cq->flying; other; other = other->next)
            REQUIRE(!other->ep || other->entry.op_context != context,
                    "context %p is reused while in flight", context);
    unsigned char *bytes = (unsigned char *)&op->scribble;
    for (size_t i = 0; i < sizeof op->scribble; i++) bytes[i] = rand_r(&cq->seed) | 1;
    memcpy(context, bytes, sizeof op->scribble);
}

/* `kind` is FI_SEND, FI_RECV or FI_READ, which alone has a `source`. */
static ssize_t post(struct fid_ep *ep, uint64_t kind, struct fi_msg msg, uint64_t flags,
                    const struct fi_rma_iov *source) {
    ENTER(ep);
    if (!admits(it, &msg, kind == FI_RECV, flags)) return -FI_EAGAIN;
    void *descs[MAX_PIECES] = {0};
    for (size_t i = 0; i < msg.iov_count; i++)
        descs[i] = real_descriptor(it, msg.desc ? msg.desc[i] : NULL, msg.msg_iov[i], kind);
    struct op *op = zeroed(sizeof *op);
    *op = (struct op){.ep = it, .receives = kind == FI_RECV, .entry.op_context = msg.context};
    if (acts(CONTEXT)) claim_context(it->cq, op);
    msg.desc = descs;
    msg.context = op;

    if (kind == FI_SEND && marked(&msg, GARBLE, "FUSSY-GARBLE")) {
        unsigned char *bytes = msg.msg_iov->iov_base;
        size_t len = msg.msg_iov->iov_len, place = rand_r(&it->cq->seed) % 16;
        bytes[place < 8 ? place : len - 16 + place] ^= 1 << rand_r(&it->cq->seed) % 8;
    }
    if (kind == FI_SEND && marked(&msg, FAIL, "FUSSY-FAIL")) op->entry.err = FI_EIO;
    if (op->entry.err || (kind == FI_SEND && marked(&msg, LOSE, "FUSSY-LOSE"))) {
        op->entry.flags = FI_MSG | FI_SEND;
        hold(it->cq, op);
    } else {
        struct fid_ep *real = &it->real->ep;
        const struct iovec *piece = msg.msg_iov;
        ssize_t result =
            kind == FI_SEND   ? fi_sendmsg(real, &msg, flags)
            : kind == FI_RECV ? fi_recv(real, piece->iov_base, piece->iov_len, *descs, msg.addr, op)
                              : fi_read(real, piece->iov_base, piece->iov_len, *descs, msg.addr,
                                        source->addr, source->key, op);
        if (result) return free(op), result;
        op->next = it->cq->flying;
        it->cq->flying = op;
    }
    it->posted[op->receives]++;
    return 0;
}

static ssize_t ep_sendmsg(struct fid_ep *ep, const struct fi_msg *msg, uint64_t flags) {
    return post(ep, FI_SEND, *msg, flags, NULL);
}

static ssize_t ep_recv(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
                       void *context) {
    struct fi_msg msg = {&(struct iovec){buffer, len}, &desc, 1, from, context, 0};
    return post(ep, FI_RECV, msg, 0, NULL);
}

static ssize_t ep_read(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
                       uint64_t address, uint64_t key, void *context) {
    struct fi_msg msg = {&(struct iovec){buffer, len}, &desc, 1, from, context, 0};
    return post(ep, FI_READ, msg, 0, &(struct fi_rma_iov){address, len, key});
}

static ssize_t ep_inject(struct fid_ep *ep, const void *bytes, size_t len, fi_addr_t to) {
    ENTER(ep);
    struct fi_msg msg = {.msg_iov = &(struct iovec){(void *)bytes, len}, .iov_count = 1};
    if (!admits(it, &msg, false, FI_INJECT)) return -FI_EAGAIN;
    return marked(&msg, LOSE, "FUSSY-LOSE") ? 0 : fi_inject(&it->real->ep, bytes, len, to);
}

/* ---- Objects ---- */

/* Closes the provider's object behind a registration, an endpoint or a completion queue. */
static int close_member(struct fid *fid) {
    ENTER(fid);
    for (struct proxy *mr = it->domain->regions; mr; mr = mr->next)
        if (mr->bound == it) return -FI_EBUSY;
    int result = fi_close(&it->real->fid);
    if (result) return result;
    struct proxy **link = &it->domain->regions;
    while (*link && *link != it) link = &(*link)->next;
    if (*link) *link = it->next;
    /* The operations of a closed endpoint last as long as the queue, which may yet report them. */
    struct proxy *cq = fid->fclass == FI_CLASS_CQ ? it : fid->fclass == FI_CLASS_EP ? it->cq : NULL;
    for (int list = 0; cq && list < 2; list++)
        for (struct op *op = list ? cq->done : cq->flying, *next; op; op = next) {
            next = op->next;
            if (cq == it) free(op);
            else if (op->ep == it) check_context(op), op->ep = NULL;
        }
    return 0;
}

static int proxy_close(struct fid *fid) {
    struct proxy *it = (struct proxy *)fid;
    int result = it->domain && it->domain != it ? close_member(fid) : fi_close(&it->real->fid);
    if (!result) free(it);
    return result;
}

static int proxy_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    ENTER(fid);
    struct proxy *to = (struct proxy *)other;
    if (other->fclass == FI_CLASS_AV) return it->real->fid.ops->bind(&it->real->fid, other, flags);
    REQUIRE(to->domain == it->domain, "fi_bind across domains");
    if (fid->fclass == FI_CLASS_MR) {
        REQUIRE(on[ENDPOINT], "a registration is bound without FI_MR_ENDPOINT");
        REQUIRE(other->fclass == FI_CLASS_EP && !it->bound, "a registration takes one endpoint");
        it->bound = to;
        return 0;
    }
    REQUIRE(flags == (FI_SEND | FI_RECV), "this layer needs one queue for all completions");
    it->cq = to;
    return fi_ep_bind(&it->real->ep, &to->real->fid, flags);
}

static int proxy_control(struct fid *fid, int command, void *argument) {
    ENTER(fid);
    if (fid->fclass != FI_CLASS_MR || command != FI_ENABLE || !acts(ENDPOINT))
        return fi_control(&it->real->fid, command, argument);
    REQUIRE(it->bound, "a registration is enabled before it is bound");
    it->enabled = true;
    it->face.mr.key = fi_mr_key(&it->real->mr);
    return 0;
}

/* A static table of operations, in which those that are not named are null. */
#define TABLE(type, ...) ({ static struct type table = {sizeof table, __VA_ARGS__}; &table; })

/* Puts a proxy in place of the provider's object, which `*slot` points to. */
static struct proxy *wrap(void *slot, void *domain) {
    struct proxy *it = zeroed(sizeof *it);
    memcpy(&it->real, slot, sizeof it);
    memcpy(slot, &it, sizeof it);
    it->domain = domain;
    it->face.fid = it->real->fid;
    it->face.fid.ops =
        TABLE(fi_ops, .close = proxy_close, .bind = proxy_bind, .control = proxy_control);
    return it;
}

static int mr_reg(struct fid *domain, const void *start, size_t len, uint64_t access,
                  uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr,
                  void *context) {
    /* Descriptors are never used twice, so that a stale one is caught. */
    static atomic_uintptr_t registrations;
    uintptr_t number = ++registrations;
    ENTER(domain);
    /* An odd factor keeps them distinct, and the top bit is clear to rule out FI_KEY_NOTAVAIL. */
    if (acts(KEYS)) key = (number * 0x9e3779b97f4a7c15) & (UINT64_MAX >> (65 - 8 * it->key_size));
    int result = fi_mr_reg(&it->real->domain, start, len, access, offset, key, flags, mr, context);
    if (result) return result;
    struct proxy *region = wrap(mr, it);
    (*mr)->mem_desc = (void *)number;
    (*mr)->key = on[ENDPOINT] ? FI_KEY_NOTAVAIL : fi_mr_key(&region->real->mr);
    region->start = (uintptr_t)start;
    region->end = region->start + len;
    region->access = access;
    region->next = it->regions;
    it->regions = region;
    return 0;
}

static int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av,
                   void *context) {
    return fi_av_open(&REAL(domain)->domain, attr, av, context);
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
                   void *context) {
    REQUIRE(attr->format == FI_CQ_FORMAT_MSG, "this layer needs FI_CQ_FORMAT_MSG");
    if (attr->wait_obj != FI_WAIT_NONE && acts(SLEEPLESS)) return -FI_ENOSYS;
    int result = fi_cq_open(&REAL(domain)->domain, attr, cq, context);
    if (result) return result;
    wrap(cq, domain)->seed = next_seed++;
    (*cq)->ops = TABLE(fi_ops_cq, .read = cq_read, .readerr = cq_readerr);
    return 0;
}

static int ep_getopt(struct fid *ep, int level, int name, void *value, size_t *len) {
    return fi_getopt(&REAL(ep)->fid, level, name, value, len);
}

static int ep_getname(struct fid *ep, void *name, size_t *len) {
    return fi_getname(&REAL(ep)->fid, name, len);
}

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                   void *context) {
    struct offer *offer = (struct offer *)info;
    int result = fi_endpoint(&REAL(domain)->domain, offer->real, ep, context);
    if (result) return result;
    struct proxy *it = wrap(ep, domain);
    it->inject_size = offer->tx.inject_size;
    it->max_message = offer->ep.max_msg_size;
    it->max_pieces = offer->tx.iov_limit;
    (*ep)->ops = TABLE(fi_ops_ep, .getopt = ep_getopt);
    (*ep)->cm = TABLE(fi_ops_cm, .getname = ep_getname);
    (*ep)->msg = TABLE(fi_ops_msg, .recv = ep_recv, .sendmsg = ep_sendmsg, .inject = ep_inject);
    (*ep)->rma = TABLE(fi_ops_rma, .read = ep_read);
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    struct offer *offer = (struct offer *)info;
    int result = fi_domain(&REAL(fabric)->fabric, offer->real, domain, context);
    if (result) return result;
    struct proxy *it = wrap(domain, NULL);
    it->domain = it;
    size_t key_size = offer->domain.mr_key_size;
    it->key_size = key_size && key_size < 8 ? key_size : 8;
    pthread_mutex_init(&it->lock, NULL);
    (*domain)->ops =
        TABLE(fi_ops_domain, .av_open = av_open, .cq_open = cq_open, .endpoint = ep_open);
    (*domain)->mr = TABLE(fi_ops_mr, .reg = mr_reg);
    return 0;
}

/* ---- Infos ---- */

static int required_mr_mode(void) {
    return on[LOCAL] * (FI_MR_LOCAL | FI_MR_ALLOCATED) | on[KEYS] * FI_MR_PROV_KEY |
           on[ENDPOINT] * FI_MR_ENDPOINT;
}

static bool can_meet(const struct fi_info *hints) {
    struct fi_tx_attr tx = hints->tx_attr ? *hints->tx_attr : (struct fi_tx_attr){0};
    struct fi_rx_attr rx = hints->rx_attr ? *hints->rx_attr : (struct fi_rx_attr){0};
    bool large = tx.inject_size || tx.iov_limit > 1 || tx.rma_iov_limit > 1 || rx.iov_limit > 1 ||
                 tx.size > SMALL_QUEUE || rx.size > SMALL_QUEUE ||
                 (hints->ep_attr && hints->ep_attr->max_msg_size > SMALL_MESSAGE);
    bool ordered = (tx.msg_order | rx.msg_order) & FI_ORDER_SAS || tx.comp_order || rx.comp_order;
    return !(on[SMALL] && large) && !(on[REORDER] && ordered) &&
           !(on[CONTEXT] && !(hints->mode & FI_CONTEXT2)) &&
           !(required_mr_mode() & ~(hints->domain_attr ? hints->domain_attr->mr_mode : 0));
}

static struct fi_info *offer_of(struct fi_info *real) {
    struct offer *it = zeroed(sizeof *it);
    it->real = real;
    it->info = *real;
    if (real->tx_attr) it->tx = *real->tx_attr, it->info.tx_attr = &it->tx;
    if (real->rx_attr) it->rx = *real->rx_attr, it->info.rx_attr = &it->rx;
    if (real->ep_attr) it->ep = *real->ep_attr, it->info.ep_attr = &it->ep;
    if (real->domain_attr) it->domain = *real->domain_attr, it->info.domain_attr = &it->domain;
    it->fabric = *real->fabric_attr, it->info.fabric_attr = &it->fabric;
    if (on[DEVICE]) it->fabric.prov_name = "cxi", counts[DEVICE]++;
    it->domain.mr_mode |= required_mr_mode();
    if (it->tx.iov_limit > MAX_PIECES) it->tx.iov_limit = MAX_PIECES;
    if (on[CONTEXT]) it->tx.mode = it->rx.mode = it->info.mode |= FI_CONTEXT2;
    if (on[REORDER]) {
        it->tx.msg_order &= ~FI_ORDER_SAS;
        it->rx.msg_order &= ~FI_ORDER_SAS;
        it->tx.comp_order = it->rx.comp_order = FI_ORDER_NONE;
    }
    if (on[SMALL]) {
        it->tx.inject_size = 0;
        it->ep.max_msg_size = SMALL_MESSAGE;
        it->tx.iov_limit = it->tx.rma_iov_limit = it->rx.iov_limit = 1;
        it->tx.size = it->rx.size = SMALL_QUEUE;
    }
    return &it->info;
}

/* ---- Exports ---- */

uint32_t fi_version(void) { return library.version(); }

const char *fi_strerror(int code) { return library.strerror(code); }

int fi_open(uint32_t version, const char *name, void *attr, size_t len, uint64_t flags,
            struct fid **fid, void *context) {
    return library.open(version, name, attr, len, flags, fid, context);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    *list = NULL;
    if (hints && !can_meet(hints)) return -FI_ENODATA;
    int result = library.getinfo(version, node, service, flags, hints, list);
    /* Each copy starts with the link to the provider's next info, which is replaced in its turn. */
    for (; !result && *list; list = &(*list)->next) *list = offer_of(*list);
    return result;
}

void fi_freeinfo(struct fi_info *list) {
    if (list) library.freeinfo(((struct offer *)list)->real);
    for (struct fi_info *next; list; list = next) next = list->next, free(list);
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    struct offer *offer = container_of(attr, struct offer, fabric);
    int result = library.fabric(offer->real->fabric_attr, fabric, context);
    if (result) return result;
    wrap(fabric, NULL);
    (*fabric)->ops = TABLE(fi_ops_fabric, .domain = domain_open, .trywait = trywait);
    return 0;
}

static enum behaviour named(const char *word, size_t len) {
    enum behaviour it = 0;
    while (it < ALL && (strlen(NAMES[it]) != len || memcmp(NAMES[it], word, len))) it++;
    REQUIRE(it < ALL, "there is no behaviour \"%.*s\"", (int)len, word);
    return it;
}

unsigned long fussy_count(const char *behaviour) {
    return counts[named(behaviour, strlen(behaviour))];
}

__attribute__((constructor)) static void load(void) {
    for (const char *rest = getenv("FUSSY") ?: ""; *rest; rest += *rest == ',') {
        size_t len = strcspn(rest, ",");
        on[named(rest, len)] = true;
        rest += len;
    }
    next_seed = strtoul(getenv("FUSSY_SEED") ?: "1", NULL, 0);
    const char *path = getenv("FUSSY_LIBRARY");
    REQUIRE(path && *path == '/', "FUSSY_LIBRARY must be the absolute path of the real libfabric");
    /* The library calls its own exports, and would find these first if a program has linked them.
     * Deep binding prevents that, but is kept for that case because sanitizers refuse it. */
    bool linked = dlsym(dlopen(NULL, RTLD_LAZY), "fussy_count");
    void *real = dlopen(path, RTLD_NOW | RTLD_LOCAL | (linked ? RTLD_DEEPBIND : 0));
    REQUIRE(real, "%s", dlerror());
    REQUIRE(!dlsym(real, "fussy_count"), "FUSSY_LIBRARY names this layer itself");
#define FIND(name, version) \
    REQUIRE((library.name = dlvsym(real, "fi_" #name, version)), "%s", dlerror())
    FIND(version, "FABRIC_1.0");
    FIND(strerror, "FABRIC_1.0");
    FIND(fabric, "FABRIC_1.1");
    FIND(freeinfo, "FABRIC_1.3");
    FIND(getinfo, "FABRIC_1.3");
    FIND(open, "FABRIC_1.5");
}
