/* The least that any loader must do, with no headers, order or hand-over; and the page cache. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct work {
    const char **paths;
    const int64_t *offsets;
    int64_t count, size, slots;
    char *out;
    int shared; /* the descriptor of the only file, or -1 */
    atomic_long next, started, failed;
};

static void *worker(void *argument) {
    struct work *w = argument;
    int64_t me = atomic_fetch_add(&w->started, 1), done = 0;
    int64_t step = w->size < 65536 ? 16 : 1;
    for (int64_t first; (first = atomic_fetch_add(&w->next, step)) < w->count;)
        for (int64_t i = first; i < first + step && i < w->count; i++) {
            int64_t slot = w->slots ? me * w->slots + done++ % w->slots : i;
            int fd = w->shared >= 0 ? w->shared : open(w->paths[i], O_RDONLY);
            if (pread(fd, w->out + slot * w->size, w->size, w->offsets[i]) != w->size)
                atomic_fetch_add(&w->failed, 1);
            if (fd >= 0 && w->shared < 0) close(fd);
        }
    return NULL;
}

/* Each thread cycles through its own `slots` places in `out`; with none, sample i goes to place i.
   Returns the number of failures. */
long read_all(const char **paths, int64_t files, const int64_t *offsets, int64_t count,
              int64_t size, char *out, int64_t slots, int64_t threads) {
    int shared = -1, running = 0;
    if (files == 1 && (shared = open(paths[0], O_RDONLY)) < 0) return count;
    struct work w = {paths, offsets, count, size, slots, out, shared, 0, 0, 0};
    pthread_t ids[threads];
    while (running < threads && !pthread_create(&ids[running], NULL, worker, &w)) running++;
    for (int i = 0; i < running; i++) pthread_join(ids[i], NULL);
    if (shared >= 0) close(shared);
    return w.failed + (threads - running);
}

/* The share of a file's pages that are in the page cache, or -1. */
double resident(const char *path) {
    int fd = open(path, O_RDONLY);
    if (fd < 0) return -1;
    size_t size = lseek(fd, 0, SEEK_END), page = sysconf(_SC_PAGESIZE), found = 0;
    size_t pages = (size + page - 1) / page;
    void *map = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    if (map == MAP_FAILED) return -1;
    unsigned char *flags = malloc(pages);
    int known = flags && !mincore(map, size, (void *)flags);
    for (size_t i = 0; known && i < pages; i++) found += flags[i] & 1;
    free(flags);
    munmap(map, size);
    return known ? (double)found / pages : -1;
}
