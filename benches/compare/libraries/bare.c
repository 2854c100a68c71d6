/* The physical limits: the least work that could move the data. Each function returns 0 or an errno. */
#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

int copy(long count, char *to, const char *even, const char *odd, long size) {
    for (long i = 0; i < count; i++) {
        memcpy(to, i % 2 ? odd : even, size);
        __asm__ volatile("" ::: "memory"); /* Or the compiler may keep only the last copy. */
    }
    return 0;
}

/* Rank 0 makes the word odd and rank 1 makes it even. */
int bounce(long count, atomic_long *word, long rank) {
    for (long i = 0; i < count; i++) {
        long seen;
        while ((seen = atomic_load_explicit(word, memory_order_acquire)) % 2 != rank) {
        }
        atomic_store_explicit(word, seen + 1, memory_order_release);
    }
    return 0;
}

static long poll_recv(long fd, char *to, long room) {
    long got;
    while ((got = recv(fd, to, room, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
    }
    return got;
}

int echo(long count, long fd, char *buffer, long size, long rank) {
    for (long i = 0; i < count; i++) {
        if (rank == 1 && poll_recv(fd, buffer, size) < 0) return errno;
        if (send(fd, buffer, size, 0) < 0) return errno;
        if (rank == 0 && poll_recv(fd, buffer, size) < 0) return errno;
    }
    return 0;
}

/* `taken` counts the bytes read, in shared memory: flow control that costs no packets. */
int pour(long count, long fd, const char *even, const char *odd, long size, long train, atomic_long *taken,
         long window) {
    long sent = atomic_load(taken);
    for (long i = 0; i < count; i++) {
        for (long at = 0; at < size; at += train) {
            long length = size - at < train ? size - at : train;
            while (sent - atomic_load(taken) > window) {
            }
            if (send(fd, (i % 2 ? odd : even) + at, length, 0) < 0) return errno;
            sent += length;
        }
    }
    return 0;
}

int drain(long count, long fd, char *buffer, long size, atomic_long *taken) {
    for (long i = 0; i < count; i++) {
        for (long at = 0, got; at < size; at += got) {
            if ((got = poll_recv(fd, buffer + at, size - at)) < 0) return errno;
            atomic_fetch_add(taken, got);
        }
    }
    return 0;
}
