/* Decodes chunks, and copies boxes out of them. The codecs are other libraries' functions.
 *
 * The glue checks the lengths of the arrays; the loop checks each value as it reads it, and reads
 * it once. No step writes past the room that it is given, or reads past its input. */
#ifndef NPYSTREAM_DECODE_H
#define NPYSTREAM_DECODE_H

#include "native.h"

#define NS_MOST_STEPS 32

/* In the order of `Step` in formats/_codecs.py. */
enum {
    NS_ZLIB, NS_GZIP, NS_ZSTD, NS_BLOSC, NS_LZ4, NS_LZ4_BLOCKS, NS_LZF, NS_BITSHUFFLE,
    NS_BITSHUFFLE_LZ4, NS_BITSHUFFLE_ZSTD, NS_SHUFFLE, NS_FLETCHER32, NS_CRC32C
};

/* In the order of `_FUNCTIONS` in formats/_codec_libraries.py. Those that no step needs are NULL. */
typedef struct {
    void *(*new_inflater)(void);
    void (*free_inflater)(void *);
    int (*zlib)(void *, const void *, size_t, void *, size_t, size_t *);
    int (*gzip)(void *, const void *, size_t, void *, size_t, size_t *);
    void *(*new_zstd)(void);
    size_t (*free_zstd)(void *);
    size_t (*zstd)(void *, void *, size_t, const void *, size_t);
    int (*blosc_validate)(const void *, size_t, size_t *);
    int (*blosc)(const void *, void *, size_t, int);
    int (*lz4)(const char *, char *, int, int);
    unsigned (*lzf)(const void *, unsigned, void *, unsigned);
    int64_t (*bitunshuffle)(const void *, void *, size_t, size_t, size_t);
    uint32_t (*crc32c)(const void *, size_t);
} ns_libraries;

typedef struct {
    int64_t kind, item, block; /* the last two are for the shuffles */
} ns_step;

/* What a thread's steps work with. Start it as zeros, but for `libraries` and `room`. */
typedef struct {
    ns_libraries libraries;
    int64_t room; /* the most that a step before the last may give */
    void *inflater, *zstd;
    char *spare[3];
    int lacks_memory;
} ns_decoder;

/* Whether a step is known, and has its functions. */
int ns_step_is_ready(const ns_step *step, const ns_libraries *libraries);

/* Whether a step only checks and drops its input's last bytes, and so needs no output. */
int ns_step_is_check(const ns_step *step);

/* Undo one step. Return the length of the result, or -1. */
int64_t ns_undo(ns_decoder *decoder, const ns_step *step, const char *data, int64_t length,
                char *out, int64_t room);

/* Return a spare buffer of `room` bytes, or NULL. Number 2 is the steps' own. */
char *ns_spare(ns_decoder *decoder, int number);
void ns_decoder_free(ns_decoder *decoder);

/* A row of the table of chunks. Without a length, the kept buffer is decoded already. */
typedef struct {
    int64_t offset, length;
    int64_t skipped;   /* a bit for each step that was not applied */
    int64_t kept;      /* the buffer to decode into, or negative for none */
    int64_t last_copy; /* its copies follow those of the chunk before, and end here */
} ns_chunk;

typedef struct {
    const ns_step *steps; /* in the order of encoding */
    int step_count;
    int64_t nbytes; /* of a decoded chunk */
    struct iovec encoded, out;
    const struct iovec *kept;
    const ns_chunk *chunks;
    int64_t kept_count, chunk_count;

    /* A copy is its offsets in the chunk and in `out`, and a length for each axis. */
    const int64_t *copies;
    int64_t copy_count, item_size;
    int ndim;
    ns_axis axes[NS_MAX_DIMS]; /* only the steps */

    /* For each chunk: 0; one more than the step that failed; or the complement of a wrong size. */
    int64_t *faults;
} ns_decoding;

/* Return 0 if a row is out of bounds. Check `lacks_memory` afterwards. */
int ns_decode(const ns_decoding *work, ns_decoder *decoder);

#endif
