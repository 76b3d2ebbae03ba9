// What the machine allows, with no protocol: floor shm|tcp lat|bw SIZE ITERATIONS CPU CPU
//
// It prints messages per second. On shm a message is one cache line of a ring, and a longer payload
// is copied once, from where it lies. On TCP both sides spin on a socket, and a flow of short messages
// is written in large pieces.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 512, INLINE = 56, PIECE = 1 << 20 };

struct ring {
    _Alignas(128) atomic_long consumed;
    _Alignas(128) struct {
        atomic_long number;
        char bytes[INLINE];
    } slots[SLOTS];
};

static struct ring *out, *in;
static long sent, received, known, size;
static char *source, *destination;
static int sock = -1;

static void *shared(size_t len) {
    int flags = MAP_SHARED | MAP_ANONYMOUS;
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) err(1, "mmap");
    return memset(memory, 0, len);
}

static void transfer(long len, int sends) {
    for (long done = 0; done < len;) {
        long at = size > PIECE ? done % size : 0, room = size > PIECE ? size - at : PIECE;
        long want = len - done < room ? len - done : room;
        long moved = sends ? send(sock, source + at, want, MSG_DONTWAIT)
                           : recv(sock, destination + at, want, MSG_DONTWAIT);
        if (moved == 0 || (moved < 0 && errno != EAGAIN)) err(1, "the socket");
        done += moved > 0 ? moved : 0;
    }
}

static void put(long count) {
    if (sock >= 0) return transfer(count * size, 1);
    for (; count > 0; count--) {
        while (sent - known == SLOTS) known = atomic_load_explicit(&out->consumed, memory_order_acquire);
        if (size <= INLINE) memcpy(out->slots[sent % SLOTS].bytes, source, INLINE);
        atomic_store_explicit(&out->slots[sent % SLOTS].number, sent + 1, memory_order_release);
        sent++;
    }
}

static void take(long count) {
    if (sock >= 0) return transfer(count * size, 0);
    for (; count > 0; count--) {
        atomic_long *number = &in->slots[received % SLOTS].number;
        while (atomic_load_explicit(number, memory_order_acquire) != received + 1) {}
        if (size <= INLINE) memcpy(destination, in->slots[received % SLOTS].bytes, INLINE);
        else memcpy(destination, source, size);
        if (++received % (SLOTS / 8) == 0) atomic_store_explicit(&in->consumed, received, memory_order_release);
    }
}

static void connect_pair(int pair[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    pair[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, len) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &len) || connect(pair[0], (void *)&address, len))
        err(1, "loopback");
    pair[1] = accept(listener, NULL, NULL);
    for (int side = 0; side < 2; side++) {
        setsockopt(pair[side], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        setsockopt(pair[side], IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    }
}

static double play(int is_client, int ping_pong, long iterations) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long leg = 0; leg < (ping_pong ? iterations : 1); leg++) {
        (is_client ? put : take)(ping_pong ? 1 : iterations);
        (is_client ? take : put)(1);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 7) errx(2, "usage: floor shm|tcp lat|bw SIZE ITERATIONS CPU CPU");
    int ping_pong = !strcmp(argv[2], "lat"), pair[2] = {-1, -1};
    long iterations = atol(argv[4]);
    size = atol(argv[3]);
    struct ring *rings = shared(2 * sizeof *rings);
    source = shared(size + PIECE);
    if (!strcmp(argv[1], "tcp")) connect_pair(pair);

    int is_client = fork() != 0;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[5 + is_client]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) err(1, "the CPU");
    alarm(100);
    out = rings + is_client, in = rings + !is_client, sock = pair[is_client];
    destination = shared(size + PIECE);
    play(is_client, ping_pong, iterations / 10 + 1);
    double seconds = play(is_client, ping_pong, iterations);
    if (is_client) printf("%f\n", (ping_pong ? 2 * iterations : iterations + 1) / seconds);
    return is_client && wait(NULL) < 0;
}
