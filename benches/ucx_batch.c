/*
 * The batch_get and batch_put of `ucp perf`, written against UCX, whose ucx_perftest has no such
 * test. compare.py builds it, and runs it with the options of `ucp perf`:
 *
 *     ucx_batch -p PORT -c CPU
 *     ucx_batch -p PORT -c CPU 127.0.0.1 -t batch_get -s BYTES --blocks N --pool BYTES -n N -w N
 *
 * An iteration posts an operation for each block, and then waits for them all. Both sides' memory
 * is mapped beforehand. UCX allocates it, unless --given is set. -e turns on error handling.
 */
#define _GNU_SOURCE

#include <arpa/inet.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

/* One of its macros mixes signs. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-compare"
#include <ucp/api/ucp.h>
#pragma GCC diagnostic pop

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, TURNS_PER_LOOK = 1 << 14 };

/* What the client tells the server. */
struct settings {
    uint64_t size, blocks, pool, iterations, warmup;
    bool put, given, handle_errors;
};

struct memory {
    char *bytes;
    ucp_mem_h handle;
};

/* One process's part in a run. */
struct side {
    struct settings settings;
    int socket;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    /* The server's pool, or where the client keeps one batch. */
    struct memory memory;
    /* The rest is the client's. */
    uint64_t pool;
    ucp_rkey_h key;
    uint64_t in_flight;
};

static void require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        errx(1, "%s: %s", what, ucs_status_string(status));
}

static void *allocate(size_t size)
{
    void *bytes = malloc(size);
    if (!bytes)
        err(1, "malloc");
    return bytes;
}

static void write_exact(int socket, const void *bytes, size_t size)
{
    if (send(socket, bytes, size, MSG_NOSIGNAL) != (ssize_t)size)
        errx(1, "the peer has gone");
}

static void read_exact(int socket, void *bytes, size_t size)
{
    if (recv(socket, bytes, size, MSG_WAITALL) != (ssize_t)size)
        errx(1, "the peer has gone");
}

static void write_sized(int socket, const void *bytes, size_t size)
{
    write_exact(socket, &size, sizeof size);
    write_exact(socket, bytes, size);
}

static void *read_sized(int socket)
{
    size_t size;
    read_exact(socket, &size, sizeof size);
    void *bytes = allocate(size);
    read_exact(socket, bytes, size);
    return bytes;
}

static void on_failure(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)argument, (void)endpoint;
    require(status, "the endpoint failed");
}

static void connect_workers(struct side *side)
{
    ucp_params_t context = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    require(ucp_init(&context, NULL, &side->context), "ucp_init");
    ucp_worker_params_t worker = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    require(ucp_worker_create(side->context, &worker, &side->worker), "ucp_worker_create");

    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    require(ucp_worker_query(side->worker, &own), "ucp_worker_query");
    write_sized(side->socket, own.address, own.address_length);
    ucp_ep_params_t endpoint = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = read_sized(side->socket),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {.cb = on_failure},
    };
    if (side->settings.handle_errors)
        endpoint.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                               UCP_EP_PARAM_FIELD_ERR_HANDLER;
    require(ucp_ep_create(side->worker, &endpoint, &side->endpoint), "ucp_ep_create");
}

/* Every page is written, or it would fault while the clock runs. */
static void map_memory(struct side *side, size_t size)
{
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = size,
        .flags = side->settings.given ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    if (side->settings.given) {
        if (posix_memalign(&map.address, HUGE_PAGE, size))
            errx(1, "out of memory");
        /* A kernel with no huge pages refuses, which does no harm. */
        madvise(map.address, size, MADV_HUGEPAGE);
    }
    require(ucp_mem_map(side->context, &map, &side->memory.handle), "ucp_mem_map");
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    require(ucp_mem_query(side->memory.handle, &mapped), "ucp_mem_query");
    side->memory.bytes = memset(mapped.address, 0, size);
}

/* What each byte of a block holds at first. It is never 0. */
static char filler(uint64_t block)
{
    return (char)(1 + block % 127);
}

static void serve(struct side *side)
{
    read_exact(side->socket, &side->settings, sizeof side->settings);
    uint64_t size = side->settings.size;
    connect_workers(side);
    map_memory(side, side->settings.pool);
    for (uint64_t block = 0; block < side->settings.pool / size; block++)
        memset(side->memory.bytes + block * size, filler(block), size);

    void *key;
    size_t key_size;
    require(ucp_rkey_pack(side->context, side->memory.handle, &key, &key_size), "ucp_rkey_pack");
    uint64_t address = (uintptr_t)side->memory.bytes;
    write_exact(side->socket, &address, sizeof address);
    write_sized(side->socket, key, key_size);

    /* The socket becomes readable when the client has gone. */
    struct pollfd client = {.fd = side->socket, .events = POLLIN};
    while (poll(&client, 1, 0) == 0)
        for (int turn = 0; turn < TURNS_PER_LOOK; turn++)
            ucp_worker_progress(side->worker);
}

static void on_end(void *request, ucs_status_t status, void *side)
{
    require(status, "an operation failed");
    ((struct side *)side)->in_flight--;
    ucp_request_free(request);
}

static ucp_request_param_t counted(struct side *side)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.send = on_end,
        .user_data = side,
    };
}

static void count(struct side *side, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_ERR(request))
        require(UCS_PTR_STATUS(request), "an operation was refused");
    side->in_flight += request != NULL;
}

static void await_all(struct side *side)
{
    while (side->in_flight)
        ucp_worker_progress(side->worker);
}

static void flush(struct side *side)
{
    ucp_request_param_t options = counted(side);
    count(side, ucp_ep_flush_nbx(side->endpoint, &options));
    await_all(side);
}

static void post(struct side *side, bool put, uint64_t local, uint64_t remote, size_t size)
{
    ucp_request_param_t options = counted(side);
    /* As in the bandwidth tests of ucx_perftest, UCX is told that more will follow. */
    options.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND;
    options.memh = side->memory.handle;
    char *bytes = side->memory.bytes + local;
    remote += side->pool;
    count(side, put ? ucp_put_nbx(side->endpoint, bytes, size, remote, side->key, &options)
                    : ucp_get_nbx(side->endpoint, bytes, size, remote, side->key, &options));
}

/* The block that `ucp perf` draws, with SplitMix64. */
static uint64_t draw(const struct settings *settings, uint64_t iteration, uint64_t place)
{
    uint64_t bits = (iteration * settings->blocks + place) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return (bits ^ (bits >> 31)) % (settings->pool / settings->size);
}

static void move_batch(struct side *side, bool put, uint64_t iteration)
{
    uint64_t size = side->settings.size;
    for (uint64_t place = 0; place < side->settings.blocks; place++)
        post(side, put, place * size, draw(&side->settings, iteration, place) * size, size);
    await_all(side);
}

/* If UCX maps the pool into this process, its pages would fault while the clock runs. */
static void touch_pool(struct side *side)
{
    void *mapped;
    if (ucp_rkey_ptr(side->key, side->pool, &mapped) == UCS_OK)
        for (uint64_t offset = 0; offset < side->settings.pool; offset += PAGE)
            (void)((volatile char *)mapped)[offset];
}

/* Looks at the blocks of an iteration that has just been run. Puts have written zeros. */
static void verify(struct side *side, uint64_t iteration)
{
    const struct settings *settings = &side->settings;
    if (settings->put) {
        memset(side->memory.bytes, -1, settings->blocks * settings->size);
        move_batch(side, false, iteration);
    }
    for (uint64_t place = 0; place < settings->blocks; place++) {
        char due = settings->put ? 0 : filler(draw(settings, iteration, place));
        for (uint64_t at = 0; at < settings->size; at++)
            if (side->memory.bytes[place * settings->size + at] != due)
                errx(1, "block %" PRIu64 " of the last batch is wrong", place);
    }
}

static double micros_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void measure(struct side *side)
{
    const struct settings settings = side->settings;
    write_exact(side->socket, &settings, sizeof settings);
    connect_workers(side);
    map_memory(side, settings.blocks * settings.size);
    read_exact(side->socket, &side->pool, sizeof side->pool);
    require(ucp_ep_rkey_unpack(side->endpoint, read_sized(side->socket), &side->key),
            "ucp_ep_rkey_unpack");
    flush(side);
    touch_pool(side);
    for (uint64_t iteration = 0; iteration < settings.warmup; iteration++)
        move_batch(side, settings.put, iteration);
    flush(side);

    double *times = allocate(settings.iterations * sizeof *times);
    double start = micros_now(), mark = start;
    for (uint64_t done = 0; done < settings.iterations; done++) {
        move_batch(side, settings.put, settings.warmup + done);
        double now = micros_now();
        times[done] = now - mark;
        mark = now;
    }
    if (settings.put)
        flush(side);
    double mean = (micros_now() - start) / (double)settings.iterations;
    verify(side, settings.warmup + settings.iterations - 1);

    qsort(times, settings.iterations, sizeof *times, ascending);
    puts("iterations,50.0_percentile_lat,overall_lat,overall_mr");
    printf("%" PRIu64 ",%.3f,%.3f,%.3f\n", settings.iterations, times[settings.iterations / 2],
           mean, 1e6 / mean);
}

/* Connects to `host`, or with none, accepts one client on loopback. */
static int open_socket(const char *host, uint16_t port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    if (inet_pton(AF_INET, host ? host : "127.0.0.1", &address.sin_addr) != 1)
        errx(2, "the server must be an IPv4 address");
    int own = socket(AF_INET, SOCK_STREAM, 0);
    if (host) {
        if (connect(own, (struct sockaddr *)&address, sizeof address))
            err(1, "cannot connect");
        return own;
    }
    if (bind(own, (struct sockaddr *)&address, sizeof address) || listen(own, 1))
        err(1, "cannot listen");
    return accept(own, NULL, NULL);
}

static void pin(uint64_t cpu)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        err(1, "cannot run on CPU %" PRIu64, cpu);
}

static uint64_t number(const char *text)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end)
        errx(2, "%s is not a number", text);
    return value;
}

int main(int argc, char **argv)
{
    static const struct option long_options[] = {
        {"blocks", required_argument, NULL, 'B'},
        {"pool", required_argument, NULL, 'P'},
        {"given", no_argument, NULL, 'G'},
        {0},
    };
    struct side side = {0};
    struct settings *settings = &side.settings;
    uint16_t port = 0;
    for (int it; (it = getopt_long(argc, argv, "p:c:t:s:n:w:O:efv", long_options, NULL)) != -1;) {
        switch (it) {
        case 'p': port = (uint16_t)number(optarg); break;
        case 'c': pin(number(optarg)); break;
        case 's': settings->size = number(optarg); break;
        case 'n': settings->iterations = number(optarg); break;
        case 'w': settings->warmup = number(optarg); break;
        case 'B': settings->blocks = number(optarg); break;
        case 'P': settings->pool = number(optarg); break;
        case 'G': settings->given = true; break;
        case 'e': settings->handle_errors = true; break;
        case 't':
            settings->put = !strcmp(optarg, "batch_put");
            if (!settings->put && strcmp(optarg, "batch_get"))
                errx(2, "the test must be batch_get or batch_put");
            break;
        case 'O':
            if (number(optarg) != 1)
                errx(2, "only one batch can be in flight");
            break;
        /* It always prints only the final figures, as CSV. */
        case 'f':
        case 'v': break;
        default: return 2;
        }
    }
    const char *host = argv[optind];
    if (host && !(settings->iterations && settings->size && settings->blocks &&
                  settings->blocks <= settings->pool / settings->size))
        errx(2, "a client needs -n, -s, --blocks, and a --pool that holds those blocks");
    side.socket = open_socket(host, port);
    (host ? measure : serve)(&side);
    return 0;
}
