/* The decoding loop: each chunk goes through its steps, and then to its samples. */
#include <string.h>

#include "decode.h"

/* Describe a copy out of `size` bytes. Return 0 unless it stays within those and the output. */
static int checked_copy(const ns_decoding *work, int64_t number, int64_t size, ns_walk *walk,
                        int64_t *source)
{
    const int64_t *row = work->copies + number * (2 + work->ndim);
    int64_t from = row[0], to = row[1];
    __int128 low[2] = {from, to}, high[2] = {from, to};
    for (int i = 0; i < work->ndim; i++) {
        ns_axis axis = work->axes[i];
        axis.length = row[2 + i];
        if (axis.length < 1 || axis.length > INT64_MAX >> 7)
            return 0;
        ptrdiff_t steps[2] = {axis.src_step, axis.dst_step};
        for (int side = 0; side < 2; side++)
            (steps[side] < 0 ? low : high)[side] += (__int128)(axis.length - 1) * steps[side];
        walk->axes[i] = axis;
    }
    if (low[0] < 0 || high[0] + work->item_size > size || low[1] < 0 ||
        high[1] + work->item_size > (__int128)work->out.iov_len)
        return 0;
    walk->dst = (char *)work->out.iov_base + to;
    walk->item_size = work->item_size;
    walk->ndim = work->ndim;
    *source = from;
    return 1;
}

/* Whether a copy moves all of a chunk as it is, so that the chunk can be decoded in its place. */
static int is_whole(const ns_decoding *work, const ns_walk *walk, int64_t source)
{
    int64_t size = walk->item_size;
    for (int i = walk->ndim - 1; i >= 0; i--) {
        const ns_axis *axis = &walk->axes[i];
        if (axis->length > 1 && (axis->src_step != size || axis->dst_step != size))
            return 0;
        size *= axis->length;
    }
    return source == 0 && size == work->nbytes;
}

/* Decode `*data`, into `out` if that is given, and point it at the result. Return the fault. */
static int64_t decode_one(const ns_decoding *work, ns_decoder *decoder, const ns_chunk *chunk,
                          const char **data, char *out)
{
    int64_t length = chunk->length;
    int last = 0, turn = 0;
    while (last < work->step_count && chunk->skipped >> last & 1)
        last++;
    for (int i = work->step_count - 1; i >= last; i--) {
        if (chunk->skipped >> i & 1)
            continue;
        char *result = NULL;
        int in_place = i == last && out != NULL;
        if (!ns_step_is_check(&work->steps[i]) &&
            (result = in_place ? out : ns_spare(decoder, turn ^= 1)) == NULL)
            return i + 1;
        int64_t room = in_place ? work->nbytes : decoder->room;
        if ((length = ns_undo(decoder, &work->steps[i], *data, length, result, room)) < 0)
            return i + 1;
        *data = result ? result : *data;
    }
    if (length != work->nbytes)
        return ~length;
    if (out != NULL && *data != out)
        *data = memmove(out, *data, (size_t)length);
    return 0;
}

int ns_decode(const ns_decoding *work, ns_decoder *decoder)
{
    ns_walk walk;
    int64_t next = 0, source;
    for (int64_t k = 0; k < work->chunk_count && !decoder->lacks_memory; k++) {
        ns_chunk chunk = work->chunks[k];
        int64_t first = next, size = work->nbytes;
        if ((next = chunk.last_copy) < first || next > work->copy_count ||
            chunk.kept >= work->kept_count || (chunk.kept < 0 && chunk.length < 0))
            return 0;
        char *out = chunk.kept < 0 ? NULL : work->kept[chunk.kept].iov_base;
        const char *data = out;
        if (chunk.kept >= 0)
            size = (int64_t)work->kept[chunk.kept].iov_len;
        work->faults[k] = 0;
        if (chunk.length >= 0) {
            if (chunk.offset < 0 || chunk.offset > (int64_t)work->encoded.iov_len - chunk.length ||
                size != work->nbytes)
                return 0;
            if (out == NULL && next == first + 1 && checked_copy(work, first, size, &walk, &source) &&
                is_whole(work, &walk, source))
                out = walk.dst, first = next;
            data = (const char *)work->encoded.iov_base + chunk.offset;
            int64_t fault = decode_one(work, decoder, &chunk, &data, out);
            if ((work->faults[k] = fault) != 0)
                continue;
        }
        for (; first < next; first++) {
            if (!checked_copy(work, first, size, &walk, &source))
                return 0;
            walk.src = data + source;
            ns_copy_items(&walk);
        }
    }
    return 1;
}
