/* The glue of the decoding loop: takes buffers from Python, and releases the GIL. */
#include "glue.h"

#include "decode.h"

#define WORDS(type) ((int)(sizeof(type) / sizeof(int64_t)))

/* The buffers held for one call. Those not acquired are zeroed, and safe to release. */
typedef struct {
    Py_buffer functions, steps, chunks, copies, strides, faults, encoded, out;
    Py_buffer *kept;
    struct iovec *spans;
    Py_ssize_t kept_count;
} held;

static struct iovec span_of(const Py_buffer *view)
{
    return (struct iovec){view->buf, (size_t)view->len};
}

static int get_kept(PyObject *buffers, held *h)
{
    Py_ssize_t count = PyTuple_Size(buffers);
    h->kept = PyMem_Calloc((size_t)count, sizeof *h->kept);
    h->spans = PyMem_Calloc((size_t)count, sizeof *h->spans);
    if (h->kept == NULL || h->spans == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (; h->kept_count < count; h->kept_count++) {
        Py_buffer *view = &h->kept[h->kept_count];
        if (PyObject_GetBuffer(PyTuple_GetItem(buffers, h->kept_count), view, PyBUF_WRITABLE) < 0)
            return -1;
        h->spans[h->kept_count] = span_of(view);
    }
    return 0;
}

static void release(held *h)
{
    Py_buffer *views[] = {&h->functions, &h->steps,  &h->chunks,  &h->copies,
                          &h->strides,   &h->faults, &h->encoded, &h->out};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++)
        PyBuffer_Release(views[i]);
    for (Py_ssize_t i = 0; i < h->kept_count; i++)
        PyBuffer_Release(&h->kept[i]);
    PyMem_Free(h->kept);
    PyMem_Free(h->spans);
}

static int run(const held *h, ns_decoding *work, ns_decoder *decoder)
{
    ns_step steps[NS_MOST_STEPS];
    if (h->functions.len != sizeof decoder->libraries || h->steps.shape[0] > NS_MOST_STEPS)
        return REFUSE("there must be an address for each function, and at most 32 steps");
    if (h->faults.shape[0] != h->chunks.shape[0])
        return REFUSE("faults must have one entry per chunk");
    if (work->item_size < 1 || work->nbytes < 1 || decoder->room < work->nbytes)
        return REFUSE("the sizes must be positive, and the room at least a chunk's size");
    memcpy(&decoder->libraries, h->functions.buf, sizeof decoder->libraries);
    for (; work->step_count < h->steps.shape[0]; work->step_count++) {
        steps[work->step_count] = ((const ns_step *)h->steps.buf)[work->step_count];
        if (!ns_step_is_ready(&steps[work->step_count], &decoder->libraries))
            return REFUSE("step %d is unknown, or lacks its functions", work->step_count);
    }
    const int64_t *strides = h->strides.buf;
    for (int i = 0; i < work->ndim; i++)
        work->axes[i] = (ns_axis){.src_step = strides[2 * i], .dst_step = strides[2 * i + 1]};
    work->steps = steps;
    work->encoded = span_of(&h->encoded), work->out = span_of(&h->out);
    work->kept = h->spans, work->kept_count = h->kept_count;
    work->chunks = h->chunks.buf, work->chunk_count = h->chunks.shape[0];
    work->copies = h->copies.buf, work->copy_count = h->copies.shape[0];
    work->faults = h->faults.buf;
    int within;
    Py_BEGIN_ALLOW_THREADS
    within = ns_decode(work, decoder);
    ns_decoder_free(decoder);
    Py_END_ALLOW_THREADS
    if (decoder->lacks_memory) {
        PyErr_NoMemory();
        return -1;
    }
    return within ? 0 : REFUSE("a chunk or a copy is out of bounds");
}

static PyObject *decode_chunks(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *functions, *steps, *chunks, *kept, *copies, *strides, *faults;
    long long nbytes, room, item_size;
    held h = {0};
    if (!PyArg_ParseTuple(args, "OOLLy*OO!OOLw*O:decode_chunks", &functions, &steps, &nbytes, &room,
                          &h.encoded, &chunks, &PyTuple_Type, &kept, &copies, &strides, &item_size,
                          &h.out, &faults))
        return NULL;
    ns_decoding work = {.nbytes = nbytes, .item_size = item_size};
    ns_decoder decoder = {.room = room};
    int status = ns_get_integers(strides, &h.strides, "strides", 8, 2, 0);
    if (status == 0 && h.strides.shape[0] > NS_MAX_DIMS)
        status = REFUSE("a copy has too many axes");
    work.ndim = status == 0 ? (int)h.strides.shape[0] : 0;
    int done = status == 0 && ns_get_integers(functions, &h.functions, "functions", 8, 0, 0) == 0 &&
               ns_get_integers(steps, &h.steps, "steps", 8, WORDS(ns_step), 0) == 0 &&
               ns_get_integers(chunks, &h.chunks, "chunks", 8, WORDS(ns_chunk), 0) == 0 &&
               ns_get_integers(copies, &h.copies, "copies", 8, 2 + work.ndim, 0) == 0 &&
               ns_get_integers(faults, &h.faults, "faults", 8, 0, PyBUF_WRITABLE) == 0 &&
               get_kept(kept, &h) == 0 && run(&h, &work, &decoder) == 0;
    release(&h);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef ns_decode_methods[] = {
    {"decode_chunks", decode_chunks, METH_VARARGS,
     "Decode a table of chunks, copy boxes out of them, and fill faults."},
    {NULL, NULL, 0, NULL},
};
