/* The module glue: takes buffers from Python, checks every bound, and releases the GIL. */
#include "glue.h"

/* Below this, getting the GIL back can take longer than the work. */
#define RELEASE_GIL_ABOVE (32 * 1024)

enum { FILE_COLUMN, OFFSET_COLUMN, LENGTH_COLUMN, BUFFER_COLUMN, DEST_COLUMN, COLUMNS };

/* The buffers held for one call. Those not acquired are zeroed, and safe to release. */
typedef struct {
    Py_buffer starts, files, rows, fds, got, stamps;
    Py_buffer *buffers;
    Py_ssize_t buffer_count;
} table;

static int is_signed_integer(const char *format)
{
    if (format == NULL)
        return 0;
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>'))
        format++;
    return *format != '\0' && strchr("ilq", *format) != NULL && format[1] == '\0';
}

int ns_get_integers(PyObject *object, Py_buffer *view, const char *name, int size, int columns,
                    int flags)
{
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO | flags) < 0) {
        view->obj = NULL;
        PyErr_Clear();
    }
    else if (view->itemsize == size && is_signed_integer(view->format) &&
             view->ndim == (columns ? 2 : 1) && (!columns || view->shape[1] == columns) &&
             PyBuffer_IsContiguous(view, 'C') &&
             (view->len == 0 || (uintptr_t)view->buf % (size_t)size == 0)) {
        return 0;
    }
    if (columns)
        return REFUSE("%s must be an aligned C-contiguous int%d array of shape (n, %d)", name,
                      8 * size, columns);
    return REFUSE("%s must be an aligned C-contiguous int%d array of shape (n,)", name, 8 * size);
}

static int get_buffers(PyObject *sequence, table *t)
{
    PyObject *items = PySequence_Tuple(sequence);
    if (items == NULL)
        return -1;
    int status = 0;
    Py_ssize_t count = PyTuple_Size(items);
    t->buffers = PyMem_Calloc((size_t)count, sizeof *t->buffers);
    if (t->buffers == NULL) {
        PyErr_NoMemory();
        status = -1;
    }
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(items, i), &t->buffers[i], PyBUF_WRITABLE) == 0) {
            t->buffer_count++;
        }
        else {
            PyErr_Clear();
            status = REFUSE("buffer %zd must be writable and C-contiguous", i);
        }
    }
    Py_DECREF(items);
    return status;
}

static void release_table(table *t)
{
    Py_buffer *views[] = {&t->starts, &t->files, &t->rows, &t->fds, &t->got, &t->stamps};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++)
        PyBuffer_Release(views[i]);
    for (Py_ssize_t i = 0; i < t->buffer_count; i++)
        PyBuffer_Release(&t->buffers[i]);
    PyMem_Free(t->buffers);
}

static int find_path(PyObject *blob, const table *t, Py_ssize_t file, const char **path)
{
    int64_t index = ((const int64_t *)t->files.buf)[file];
    if (index < 0 || index >= t->starts.shape[0])
        return REFUSE("file %zd is outside starts", file);
    int64_t start = ((const int64_t *)t->starts.buf)[index];
    if (start < 0 || start >= PyBytes_Size(blob))
        return REFUSE("file %zd starts outside the blob", file);
    *path = PyBytes_AsString(blob) + start;
    return 0;
}

/* Check the table and copy it to `resolved`. The loop sees only that copy, so neither another
 * thread nor a read into the table's own memory can change a row after its check. */
static int resolve_rows(PyObject *blob, const table *t, ns_row *resolved)
{
    Py_ssize_t file_count = t->files.shape[0], row_count = t->rows.shape[0];
    if (!PyBytes_Check(blob) ||
        (PyBytes_Size(blob) && PyBytes_AsString(blob)[PyBytes_Size(blob) - 1] != '\0'))
        return REFUSE("blob must be bytes that end with a NUL");
    if (t->fds.obj && t->fds.shape[0] != file_count)
        return REFUSE("fds must have one entry per file");
    if (t->got.shape[0] != row_count || (t->stamps.obj && t->stamps.shape[0] != file_count))
        return REFUSE("got must have one entry per row, and stamps one per file");

    const char *path;
    for (Py_ssize_t file = 0; file < file_count; file++) {
        if (find_path(blob, t, file, &path) < 0)
            return -1;
    }
    for (Py_ssize_t i = 0; i < row_count; i++) {
        int64_t row[COLUMNS];
        memcpy(row, (const int64_t *)t->rows.buf + i * COLUMNS, sizeof row);
        int64_t file = row[FILE_COLUMN], offset = row[OFFSET_COLUMN], length = row[LENGTH_COLUMN];
        int64_t buffer = row[BUFFER_COLUMN], dest = row[DEST_COLUMN];
        if (file < 0 || file >= file_count)
            return REFUSE("row %zd names a file that is not in the table", i);
        if (offset < 0 || length < 0 || offset > INT64_MAX - length)
            return REFUSE("row %zd has a negative or overflowing offset or length", i);
        if (buffer < 0 || buffer >= t->buffer_count)
            return REFUSE("row %zd names a buffer that is not in the table", i);
        if (dest < 0 || dest > t->buffers[buffer].len - length)
            return REFUSE("row %zd does not fit its buffer", i);
        if (find_path(blob, t, (Py_ssize_t)file, &path) < 0)
            return -1;
        resolved[i] = (ns_row){
            .path = path,
            .dest = length ? (char *)t->buffers[buffer].buf + dest : NULL,
            .file = file,
            .listed = ((const int64_t *)t->files.buf)[file],
            .offset = offset,
            .length = length,
            .fd = t->fds.obj ? ((const int32_t *)t->fds.buf)[file] : -1,
        };
    }
    return 0;
}

static PyObject *run_table(PyObject *blob, const table *t, ns_options options)
{
    PyObject *result = NULL;
    size_t count = (size_t)t->rows.shape[0];
    ns_row *rows = PyMem_New(ns_row, count);
    struct iovec *spans = PyMem_New(struct iovec, 2 * count);
    if (rows == NULL || spans == NULL) {
        PyErr_NoMemory();
    }
    else if (resolve_rows(blob, t, rows) == 0) {
        int64_t *got = t->got.buf;
        long long incomplete = 0;
        ns_totals totals;
        Py_BEGIN_ALLOW_THREADS
        totals = ns_read_rows(rows, count, spans, got, t->stamps.buf, options);
        for (size_t i = 0; i < count; i++)
            incomplete += got[i] != rows[i].length;
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("LLi", incomplete, (long long)totals.bytes_read, totals.ways);
    }
    PyMem_Free(spans);
    PyMem_Free(rows);
    return result;
}

static void free_mappings(PyObject *capsule)
{
    ns_mappings *kept = PyCapsule_GetPointer(capsule, MAPPINGS);
    Py_BEGIN_ALLOW_THREADS
    ns_mappings_free(kept);
    Py_END_ALLOW_THREADS
}

static PyObject *new_mappings(PyObject *Py_UNUSED(module), PyObject *args)
{
    int count;
    long long limit;
    if (!PyArg_ParseTuple(args, "iL:new_mappings", &count, &limit))
        return NULL;
    if (count < 0 || limit < 0)
        return PyErr_Format(PyExc_ValueError, "the count and the limit must not be negative");
    ns_mappings *kept = ns_mappings_new((size_t)count, limit);
    if (kept == NULL)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(kept, MAPPINGS, free_mappings);
    if (capsule == NULL)
        ns_mappings_free(kept);
    return capsule;
}

static PyObject *read_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *blob, *starts, *files, *rows, *buffers, *fds, *got, *stamps, *kept, *result = NULL;
    ns_options options = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOOOiOi:read_rows", &blob, &starts, &files, &rows, &buffers,
                          &fds, &got, &stamps, &options.way, &kept, &options.depth))
        return NULL;
    if (kept != Py_None && (options.kept = PyCapsule_GetPointer(kept, MAPPINGS)) == NULL)
        return NULL;
    table t = {0};
    if (ns_get_integers(starts, &t.starts, "starts", 8, 0, 0) == 0 &&
        ns_get_integers(files, &t.files, "files", 8, 0, 0) == 0 &&
        ns_get_integers(rows, &t.rows, "rows", 8, COLUMNS, 0) == 0 &&
        (fds == Py_None || ns_get_integers(fds, &t.fds, "fds", 4, 0, 0) == 0) &&
        ns_get_integers(got, &t.got, "got", 8, 0, PyBUF_WRITABLE) == 0 &&
        (stamps == Py_None ||
         ns_get_integers(stamps, &t.stamps, "stamps", 8, 3, PyBUF_WRITABLE) == 0) &&
        get_buffers(buffers, &t) == 0)
        result = run_table(blob, &t, options);
    release_table(&t);
    return result;
}

static PyObject *blocked_seconds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyFloat_FromDouble(ns_blocked_seconds());
}

static int describe_walk(const Py_buffer *dst, const Py_buffer *src, ns_walk *walk)
{
    if (dst->ndim != src->ndim || dst->ndim > NS_MAX_DIMS || dst->itemsize != src->itemsize)
        return REFUSE("the arrays must have the same shape and item size");
    walk->dst = dst->buf;
    walk->src = src->buf;
    walk->item_size = dst->itemsize;
    walk->ndim = dst->ndim;
    for (int i = 0; i < dst->ndim; i++) {
        if (dst->shape[i] != src->shape[i])
            return REFUSE("the arrays must have the same shape and item size");
        if (dst->strides == NULL || src->strides == NULL)
            return REFUSE("the arrays must export their strides");
        walk->axes[i] = (ns_axis){dst->shape[i], dst->strides[i], src->strides[i]};
    }
    return 0;
}

static PyObject *run_walk(void (*work)(ns_walk *), PyObject *dst_object, PyObject *src_object)
{
    /* No format is asked for, since NumPy has none for some dtypes and only bytes matter here. */
    Py_buffer dst, src;
    if (PyObject_GetBuffer(dst_object, &dst, PyBUF_STRIDED) < 0)
        return NULL;
    if (PyObject_GetBuffer(src_object, &src, PyBUF_STRIDED_RO) < 0) {
        PyBuffer_Release(&dst);
        return NULL;
    }
    ns_walk walk;
    int status = describe_walk(&dst, &src, &walk);
    if (status == 0 && dst.len > 0) {
        PyThreadState *state = dst.len > RELEASE_GIL_ABOVE ? PyEval_SaveThread() : NULL;
        work(&walk);
        if (state != NULL)
            PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&src);
    PyBuffer_Release(&dst);
    return status == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *copy_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dst, *src;
    if (!PyArg_UnpackTuple(args, "copy_items", 2, 2, &dst, &src))
        return NULL;
    return run_walk(ns_copy_items, dst, src);
}

static PyObject *reverse_items(PyObject *Py_UNUSED(module), PyObject *array)
{
    return run_walk(ns_reverse_items, array, array);
}

/* The loop sees only a checked copy of `places`, which another thread cannot change. */
static int sum_ranges(const Py_buffer *data, const Py_buffer *places, Py_ssize_t length,
                      uint32_t seed, const Py_buffer *sums)
{
    Py_ssize_t count = places->shape[0];
    if (sums->shape[0] != count)
        return REFUSE("sums must have one entry per place");
    int64_t *starts = PyMem_New(int64_t, (size_t)count);
    if (starts == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        starts[i] = ((const int64_t *)places->buf)[i];
        if (length < 0 || starts[i] < 0 || starts[i] > data->len - length)
            status = REFUSE("range %zd does not fit the buffer", i);
    }
    if (status == 0 && count > 0) {
        const unsigned char *bytes = data->buf;
        PyThreadState *state = length > RELEASE_GIL_ABOVE / count ? PyEval_SaveThread() : NULL;
        for (Py_ssize_t i = 0; i < count; i++)
            ((uint32_t *)sums->buf)[i] =
                length ? ns_crc32(seed, bytes + starts[i], (size_t)length) : seed;
        if (state != NULL)
            PyEval_RestoreThread(state);
    }
    PyMem_Free(starts);
    return status;
}

static PyObject *crc32_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data, places = {0}, sums = {0};
    PyObject *places_object, *sums_object;
    Py_ssize_t length;
    unsigned int seed;
    if (!PyArg_ParseTuple(args, "y*OnIO:crc32_rows", &data, &places_object, &length, &seed,
                          &sums_object))
        return NULL;
    int done = ns_get_integers(places_object, &places, "places", 8, 0, 0) == 0 &&
               ns_get_integers(sums_object, &sums, "sums", 4, 0, PyBUF_WRITABLE) == 0 &&
               sum_ranges(&data, &places, length, seed, &sums) == 0;
    PyBuffer_Release(&sums);
    PyBuffer_Release(&places);
    PyBuffer_Release(&data);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *has_crc32(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(ns_crc32_is_fast());
}

static PyMethodDef methods[] = {
    {"read_rows", read_rows, METH_VARARGS,
     "Run a read table, fill got and stamps, and return (incomplete rows, bytes read, ways)."},
    {"new_mappings", new_mappings, METH_VARARGS, "Return room for one mapping per listed file."},
    {"blocked_seconds", blocked_seconds, METH_NOARGS, "How long this thread's reads have slept."},
    {"copy_items", copy_items, METH_VARARGS,
     "Copy the raw items of one strided array to another that does not overlap it."},
    {"reverse_items", reverse_items, METH_O,
     "Reverse the bytes of every item of a strided array, in place."},
    {"crc32_rows", crc32_rows, METH_VARARGS, "Fill sums with the CRC-32 of each range."},
    {"has_crc32", has_crc32, METH_NOARGS, "Whether crc32_rows is fast on this processor."},
    {NULL, NULL, 0, NULL},
};

static int add_methods(PyObject *module)
{
    if (PyModule_AddFunctions(module, ns_plan_methods) < 0)
        return -1;
    return PyModule_AddFunctions(module, ns_decode_methods);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_methods}, {0, NULL}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "npystream.io.native._extension",
    .m_doc = "The loops that run without the GIL: reads, decoding, copies and checksums.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__extension(void)
{
    ns_crc32_prepare();
    ns_read_prepare();
    ns_guard_prepare();
    return PyModuleDef_Init(&definition);
}
