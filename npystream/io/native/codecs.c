/* The steps of decoding: each walks its framing within bounds, and calls the codec's library. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "decode.h"

#define KERNEL static inline __attribute__((always_inline)) void
#define BLOCKS_HEADER 12
#define BLOSC_HEADER 16
#define CHECKSUM 4

static uint32_t little32(const char *data)
{
    const unsigned char *b = (const unsigned char *)data;
    return b[0] | b[1] << 8 | b[2] << 16 | (uint32_t)b[3] << 24;
}

static int64_t big32(const char *data)
{
    return __builtin_bswap32(little32(data));
}

char *ns_spare(ns_decoder *decoder, int number)
{
    if (decoder->spare[number] == NULL)
        decoder->lacks_memory |= (decoder->spare[number] = malloc((size_t)decoder->room)) == NULL;
    return decoder->spare[number];
}

void ns_decoder_free(ns_decoder *decoder)
{
    if (decoder->inflater != NULL)
        decoder->libraries.free_inflater(decoder->inflater);
    if (decoder->zstd != NULL)
        decoder->libraries.free_zstd(decoder->zstd);
    for (size_t i = 0; i < sizeof decoder->spare / sizeof *decoder->spare; i++)
        free(decoder->spare[i]);
}

static int64_t inflate(ns_decoder *decoder, int gzip, const char *data, int64_t length, char *out,
                       int64_t room)
{
    const ns_libraries *call = &decoder->libraries;
    if (decoder->inflater == NULL && (decoder->inflater = call->new_inflater()) == NULL)
        return decoder->lacks_memory = -1;
    size_t size;
    int failed = (gzip ? call->gzip : call->zlib)(decoder->inflater, data, (size_t)length, out,
                                                  (size_t)room, &size);
    return failed ? -1 : (int64_t)size;
}

static int64_t zstd(ns_decoder *decoder, const char *data, int64_t length, char *out, int64_t room)
{
    if (decoder->zstd == NULL && (decoder->zstd = decoder->libraries.new_zstd()) == NULL)
        return decoder->lacks_memory = -1;
    size_t size = decoder->libraries.zstd(decoder->zstd, out, (size_t)room, data, (size_t)length);
    return size > (size_t)room ? -1 : (int64_t)size; /* its errors are the greatest sizes */
}

/* Blosc believes the length in its header, so that is compared with the real one first. */
static int64_t blosc(const ns_libraries *call, const char *data, int64_t length, char *out,
                     int64_t room)
{
    size_t size;
    if (length < BLOSC_HEADER || little32(data + 12) > length)
        return -1;
    if (call->blosc_validate(data, little32(data + 12), &size) < 0 || size > (size_t)room)
        return -1;
    return call->blosc(data, out, size, 1) == (int)size ? (int64_t)size : -1;
}

static int64_t lz4(const ns_libraries *call, const char *data, int64_t length, char *out,
                   int64_t size)
{
    if (length > INT_MAX || size > INT_MAX)
        return -1;
    return call->lz4(data, out, (int)length, (int)size) == size ? size : -1;
}

static int64_t unshuffle_bits(const ns_libraries *call, const char *data, int64_t length, char *out,
                              int64_t item, int64_t block)
{
    if (length % item || block % 8)
        return -1;
    size_t count = (size_t)(length / item);
    return call->bitunshuffle(data, out, count, (size_t)item, (size_t)block) < 0 ? -1 : length;
}

/* HDF5's LZ4 and bitshuffle filters store the size, that of a block, and each block after its
 * length. Bitshuffle's blocks have a multiple of eight items, and the rest follows as it is. */
static int64_t blocks(ns_decoder *decoder, const ns_step *step, const char *data, int64_t length,
                      char *out, int64_t room)
{
    const ns_libraries *call = &decoder->libraries;
    if (length < BLOCKS_HEADER)
        return -1;
    uint64_t stated = (uint64_t)big32(data) << 32 | (uint64_t)big32(data + 4);
    int bits = step->kind != NS_LZ4_BLOCKS;
    int64_t block = big32(data + 8), unit = bits ? 8 * step->item : 1, at = BLOCKS_HEADER;
    if (stated > (uint64_t)room || block == 0 || block % unit)
        return -1;
    int64_t size = (int64_t)stated, rest = size % unit;
    char *spare = bits ? ns_spare(decoder, 2) : NULL;
    if (bits && spare == NULL)
        return -1;
    for (int64_t done = 0; done < size - rest; done += block) {
        block = block < size - rest - done ? block : size - rest - done;
        if (length - at < 4 || big32(data + at) > length - at - 4)
            return -1;
        int64_t packed = big32(data + at), got = block;
        const char *start = data + at + 4;
        at += 4 + packed;
        if (step->kind == NS_BITSHUFFLE_ZSTD)
            got = zstd(decoder, start, packed, spare, block);
        else if (bits || packed != block)
            got = lz4(call, start, packed, bits ? spare : out + done, block);
        else
            memcpy(out + done, start, (size_t)block);
        if (got == block && bits)
            got = unshuffle_bits(call, spare, block, out + done, step->item, block / step->item);
        if (got != block)
            return -1;
    }
    if (length - at < rest)
        return -1;
    memcpy(out + size - rest, data + at, (size_t)rest);
    return size;
}

KERNEL interleave(char *restrict out, const char *restrict data, int64_t count, int64_t item)
{
    for (int64_t i = 0; i < count; i++) {
        for (int64_t byte = 0; byte < item; byte++)
            out[i * item + byte] = data[byte * count + i];
    }
}

static int64_t unshuffle(const char *data, int64_t length, char *out, int64_t item)
{
    int64_t count = length / item;
    switch (item) { /* a constant size lets the compiler use vectors */
    case 2: interleave(out, data, count, 2); break;
    case 4: interleave(out, data, count, 4); break;
    case 8: interleave(out, data, count, 8); break;
    case 16: interleave(out, data, count, 16); break;
    default: interleave(out, data, count, item);
    }
    memcpy(out + count * item, data + count * item, (size_t)(length % item));
    return length;
}

/* The sums are of big-endian words, and 65535 stands for 0 unless all the words are 0. */
static int has_fletcher32(const char *data, int64_t length, uint32_t stated)
{
    const unsigned char *bytes = (const unsigned char *)data;
    uint64_t low = 0, high = 0;
    for (int64_t at = 0; at < length;) {
        int64_t stop = length - at > 1 << 20 ? at + (1 << 20) : length;
        for (; at + 1 < stop; at += 2)
            high += low += (uint64_t)(bytes[at] << 8 | bytes[at + 1]);
        if (at < stop)
            high += low += (uint64_t)bytes[at++] << 8;
        if (low)
            low = (low - 1) % 65535 + 1, high = (high - 1) % 65535 + 1;
    }
    uint32_t sum = (uint32_t)(high << 16 | low);
    /* HDF5 before 1.6.3 swapped the bytes of each half. */
    return stated == sum || stated == ((sum & 0x00FF00FF) << 8 | (sum >> 8 & 0x00FF00FF));
}

int ns_step_is_check(const ns_step *step)
{
    return step->kind == NS_FLETCHER32 || step->kind == NS_CRC32C;
}

int ns_step_is_ready(const ns_step *step, const ns_libraries *call)
{
    int has_zstd = call->new_zstd && call->free_zstd && call->zstd;
    if (step->item < 1 || step->item > INT_MAX || step->block < 0 || step->block > INT_MAX)
        return 0;
    switch (step->kind) {
    case NS_ZLIB:
    case NS_GZIP: return call->new_inflater && call->free_inflater && call->zlib && call->gzip;
    case NS_ZSTD: return has_zstd;
    case NS_BLOSC: return call->blosc_validate && call->blosc;
    case NS_LZ4:
    case NS_LZ4_BLOCKS: return call->lz4 != NULL;
    case NS_LZF: return call->lzf != NULL;
    case NS_BITSHUFFLE: return call->bitunshuffle != NULL;
    case NS_BITSHUFFLE_LZ4: return call->bitunshuffle && call->lz4;
    case NS_BITSHUFFLE_ZSTD: return call->bitunshuffle && has_zstd;
    case NS_CRC32C: return call->crc32c != NULL;
    default: return step->kind == NS_SHUFFLE || step->kind == NS_FLETCHER32;
    }
}

int64_t ns_undo(ns_decoder *decoder, const ns_step *step, const char *data, int64_t length,
                char *out, int64_t room)
{
    const ns_libraries *call = &decoder->libraries;
    int64_t checked = length - CHECKSUM;
    switch (step->kind) {
    case NS_ZLIB:
    case NS_GZIP: return inflate(decoder, step->kind == NS_GZIP, data, length, out, room);
    case NS_ZSTD: return zstd(decoder, data, length, out, room);
    case NS_BLOSC: return blosc(call, data, length, out, room);
    case NS_LZ4:
        if (length < 4 || little32(data) > room)
            return -1;
        return lz4(call, data + 4, length - 4, out, little32(data));
    case NS_LZF: {
        if (length == 0 || length > UINT_MAX)
            return -1;
        unsigned size =
            call->lzf(data, (unsigned)length, out, room < UINT_MAX ? (unsigned)room : UINT_MAX);
        return size ? (int64_t)size : -1;
    }
    case NS_BITSHUFFLE:
        return length > room ? -1 : unshuffle_bits(call, data, length, out, step->item, step->block);
    case NS_SHUFFLE: return length > room ? -1 : unshuffle(data, length, out, step->item);
    case NS_FLETCHER32:
        return checked >= 0 && has_fletcher32(data, checked, little32(data + checked)) ? checked : -1;
    case NS_CRC32C:
        if (checked < 0 || call->crc32c(data, (size_t)checked) != little32(data + checked))
            return -1;
        return checked;
    default: return blocks(decoder, step, data, length, out, room);
    }
}
