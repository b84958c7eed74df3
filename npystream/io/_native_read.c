/* The read loop. _table.py states its contract, and _pyloop.py is its twin.
 *
 * A run is a stretch of consecutive rows of one file, and shares one open and close. A group is a
 * stretch of a run that covers one range of the file, short gaps included, and is read in as few
 * calls as the system allows. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "_native.h"

#define MAX_GAP 2048
#define MAX_CALL_BYTES ((size_t)1 << 30) /* macOS refuses a read of 2 GiB; Linux cuts it short */
/* Not O_NOATIME: it saves little, and scratch file systems purge files that look unread. */
#define OPEN_FLAGS (O_RDONLY | O_NONBLOCK | O_CLOEXEC | O_NOCTTY)

#ifndef IOV_MAX
#define IOV_MAX 1024
#endif
#ifdef O_PATH
#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)
#else
#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#endif
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* Opening a folder pays only when about this many files in a row are in it. */
#define MIN_FILES_PER_FOLDER 16

typedef struct {
    struct iovec *spans;
    int64_t bytes_read;
    int folder_fd;        /* spares the kernel from walking the whole path for every file */
    const char *folder;   /* a path that begins with the current folder, or NULL */
    size_t folder_length; /* up to and including its last slash */
    char sink[MAX_GAP];
} reader;

static void leave_folder(reader *r)
{
    if (r->folder_fd >= 0)
        close(r->folder_fd);
    r->folder_fd = -1;
}

static int in_folder(const reader *r, const char *path)
{
    return r->folder != NULL && strncmp(path, r->folder, r->folder_length) == 0 &&
           strchr(path + r->folder_length, '/') == NULL;
}

/* Make the folder of `row` the current one, and open it if enough of the next files are in it. */
static void enter_folder(reader *r, const ns_row *row, const ns_row *table_end)
{
    leave_folder(r);
    const char *slash = strrchr(row->path, '/');
    r->folder = slash ? row->path : NULL;
    r->folder_length = slash ? (size_t)(slash - row->path) + 1 : 0;

    char name[PATH_MAX];
    if (slash == NULL || r->folder_length >= sizeof name)
        return;
    for (int files = 1; files < MIN_FILES_PER_FOLDER;) {
        if (++row == table_end)
            return;
        if (row->file == row[-1].file)
            continue;
        if (!in_folder(r, row->path))
            return;
        files++;
    }
    memcpy(name, r->folder, r->folder_length);
    name[r->folder_length] = '\0';
    r->folder_fd = open(name, FOLDER_FLAGS);
}

/* Return a descriptor for the file of `row`, or -errno. */
static int open_file(reader *r, const ns_row *row, const ns_row *table_end)
{
    int fd;
    if (!in_folder(r, row->path))
        enter_folder(r, row, table_end);
    if (r->folder_fd >= 0) {
        fd = openat(r->folder_fd, row->path + r->folder_length, OPEN_FLAGS);
        if (fd >= 0)
            return fd;
        /* The folder may hold the last free descriptor, or be stale: the whole path decides. */
        leave_folder(r);
    }
    do {
        fd = open(row->path, OPEN_FLAGS);
    } while (fd < 0 && errno == EINTR);
    return fd < 0 ? -errno : fd;
}

/* One system call, into as many of the spans as the system takes at once. */
static ssize_t read_once(int fd, const struct iovec *spans, size_t count, int64_t offset)
{
    size_t taken = 0, bytes = 0;
    while (taken < count && taken < IOV_MAX && spans[taken].iov_len <= MAX_CALL_BYTES - bytes)
        bytes += spans[taken++].iov_len;
    if (taken > 1)
        return preadv(fd, spans, (int)taken, offset);
    return pread(fd, spans->iov_base, taken ? bytes : MAX_CALL_BYTES, offset);
}

/* Fill the spans from `*position` on, and advance it. Return an errno, or 0 (also at the end of
 * the file). */
static int fill_spans(int fd, struct iovec *spans, size_t count, int64_t *position)
{
    while (count > 0) {
        ssize_t result = read_once(fd, spans, count, *position);
        if (result < 0 && errno == EINTR)
            continue;
        if (result <= 0)
            return result < 0 ? errno : 0;
        *position += result;
        size_t left = (size_t)result;
        for (; count > 0 && left >= spans->iov_len; spans++, count--)
            left -= spans->iov_len;
        if (count > 0) {
            spans->iov_base = (char *)spans->iov_base + left;
            spans->iov_len -= left;
        }
    }
    return 0;
}

static size_t add_span(struct iovec *spans, size_t count, char *base, size_t length)
{
    if (count > 0 && (char *)spans[count - 1].iov_base + spans[count - 1].iov_len == base) {
        spans[count - 1].iov_len += length;
        return count;
    }
    spans[count] = (struct iovec){.iov_base = base, .iov_len = length};
    return count + 1;
}

/* Read the group that begins at `rows`, and return how many rows it holds. */
static size_t read_group(reader *r, int fd, const ns_row *rows, size_t count, int64_t *got,
                         int *failed)
{
    size_t taken = 0, span_count = 0;
    int64_t end = rows->offset;
    for (; taken < count; taken++) {
        const ns_row *row = &rows[taken];
        if (row->length == 0)
            continue;
        int64_t gap = row->offset - end;
        if (span_count == 0 ? taken > 0 : gap < 0 || gap > MAX_GAP)
            break;
        if (gap > 0)
            span_count = add_span(r->spans, span_count, r->sink, (size_t)gap);
        span_count = add_span(r->spans, span_count, row->dest, (size_t)row->length);
        end = row->offset + row->length;
    }

    int64_t reached = rows->offset;
    int error = fill_spans(fd, r->spans, span_count, &reached);
    r->bytes_read += reached - rows->offset;
    *failed |= error != 0;
    for (size_t i = 0; i < taken; i++) {
        int64_t arrived = reached > rows[i].offset ? reached - rows[i].offset : 0;
        got[i] = arrived >= rows[i].length ? rows[i].length : error ? -error : arrived;
    }
    return taken;
}

/* Return an errno, or 0. */
static int take_stamp(int fd, ns_stamp *stamp)
{
    struct stat status;
    while (fstat(fd, &status) < 0) {
        if (errno != EINTR)
            return errno;
    }
    if (!S_ISREG(status.st_mode))
        return S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
    /* Unsigned, so that a date past 2262 wraps: stamps are only compared. */
    uint64_t mtime = (uint64_t)status.st_mtim.tv_sec * 1000000000u;
    mtime += (uint64_t)status.st_mtim.tv_nsec;
    *stamp = (ns_stamp){status.st_size, (int64_t)mtime, (int64_t)status.st_ino};
    return 0;
}

static void read_run(reader *r, const ns_row *rows, size_t count, const ns_row *table_end,
                     int64_t *got, ns_stamp *stamp)
{
    int fd = rows->fd >= 0 ? rows->fd : open_file(r, rows, table_end);
    int error = fd < 0 ? -fd : 0, read_failed = 0;
    if (fd >= 0) {
        for (size_t i = 0; i < count;)
            i += read_group(r, fd, rows + i, count - i, got + i, &read_failed);
        if (stamp != NULL)
            error = take_stamp(fd, stamp);
        /* An interrupted close has released the descriptor, and must not be repeated. */
        if (rows->fd < 0 && close(fd) < 0 && errno != EINTR && error == 0)
            error = errno;
    }
    for (size_t i = 0; error != 0 && i < count; i++) {
        if (fd < 0 || got[i] >= 0) /* a failed read keeps its own cause */
            got[i] = -error;
    }
    if (stamp != NULL && (error != 0 || read_failed))
        *stamp = (ns_stamp){0, 0, 0};
}

int64_t ns_read_rows(const ns_row *rows, size_t count, struct iovec *spans, int64_t *got,
                     ns_stamp *stamps)
{
    reader r = {.spans = spans, .folder_fd = -1};
    for (size_t first = 0, end = 0; first < count; first = end) {
        int64_t file = rows[first].file;
        while (end < count && rows[end].file == file)
            end++;
        read_run(&r, rows + first, end - first, rows + count, got + first,
                 stamps ? stamps + file : NULL);
    }
    leave_folder(&r);
    return r.bytes_read;
}
