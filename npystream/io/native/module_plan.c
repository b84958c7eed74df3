/* The glue for plans: holds their arrays, checks those arrays' lengths, and releases the GIL. */
#include "glue.h"
#include "plan.h"

#define PERMUTATION "npystream.io.native._extension.permutation"
#define MAX_ARRAYS 12
/* Below this, getting the GIL back can take longer than the work. */
#define RELEASE_GIL_ABOVE (256 * 1024)

typedef struct {
    Py_buffer views[MAX_ARRAYS];
    int count, failed;
} arrays;

/* Return the values of an array of `length` rows, or NULL for None and after any failure. */
static void *values(arrays *held, PyObject *object, const char *name, int size, int columns,
                    Py_ssize_t length, int flags)
{
    if (held->failed || object == Py_None)
        return NULL;
    Py_buffer *view = &held->views[held->count++];
    held->failed = ns_get_integers(object, view, name, size, columns, flags) < 0 ||
                   (view->shape[0] != length && REFUSE("%s must have %zd rows", name, length));
    return held->failed ? NULL : view->buf;
}

static void release(arrays *held)
{
    while (held->count > 0)
        PyBuffer_Release(&held->views[--held->count]);
}

static void require(arrays *held, int condition, const char *message)
{
    if (!held->failed && !condition)
        held->failed = REFUSE("%s", message);
}

/* Parse a tuple. Unlike another sequence, it keeps the items that are borrowed from it. */
static int parse(arrays *held, PyObject *given, const char *format, ...)
{
    require(held, PyTuple_Check(given), "each part of a plan must be a tuple");
    va_list places;
    va_start(places, format);
    held->failed = held->failed || !PyArg_VaParse(given, format, places);
    va_end(places);
    return !held->failed;
}

static void get_order(arrays *held, PyObject *given, ns_order *order)
{
    long long first, step, count, length, last;
    PyObject *map;
    if (!parse(held, given, "LLLLO", &first, &step, &count, &length, &map))
        return;
    *order = (ns_order){first, step, count, length, NULL, NULL};
    require(held, first >= 0 && step > 0 && count > 0 && count <= INT32_MAX && length > 0 &&
                      !__builtin_mul_overflow(count, step, &last) && last <= INT64_MAX - first,
            "the order's positions must be some, and fit in 63 bits");
    if (PyCapsule_IsValid(map, PERMUTATION)) {
        order->permutation = PyCapsule_GetPointer(map, PERMUTATION);
        require(held, ns_permutation_length(order->permutation) == length, "another permutation");
    }
    else {
        order->table = values(held, map, "the order's table", 8, 0, length, 0);
    }
}

static void free_permutation(PyObject *capsule)
{
    free(PyCapsule_GetPointer(capsule, PERMUTATION));
}

static PyObject *new_permutation(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long length, side;
    unsigned long long k[NS_ROUNDS];
    if (!PyArg_ParseTuple(args, "LL(KKKKKK)", &length, &side, k, k + 1, k + 2, k + 3, k + 4, k + 5))
        return NULL;
    if (side < 1 || side > length)
        return PyErr_Format(PyExc_ValueError, "side must be from 1 to the length");
    const uint64_t keys[] = {k[0], k[1], k[2], k[3], k[4], k[5]};
    ns_permutation *permutation = ns_permutation_new(length, side, keys);
    if (permutation == NULL)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(permutation, PERMUTATION, free_permutation);
    if (capsule == NULL)
        free(permutation);
    return capsule;
}

static PyObject *order_indices(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *given, *out;
    if (!PyArg_ParseTuple(args, "OO", &given, &out))
        return NULL;
    arrays held = {0};
    ns_order order = {0};
    get_order(&held, given, &order);
    int64_t *indices = values(&held, out, "out", 8, 0, order.count, PyBUF_WRITABLE);
    require(&held, indices != NULL, "out must be an array");
    if (!held.failed) {
        PyThreadState *state = 32 * order.count > RELEASE_GIL_ABOVE ? PyEval_SaveThread() : NULL;
        ns_order_indices(&order, 0, order.count, indices);
        if (state != NULL)
            PyEval_RestoreThread(state);
    }
    release(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *permute(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *given;
    long long turn = 0;
    if (!PyArg_ParseTuple(args, "OO|L", &capsule, &given, &turn))
        return NULL;
    const ns_permutation *permutation = PyCapsule_GetPointer(capsule, PERMUTATION);
    Py_ssize_t count = permutation == NULL ? -1 : PyObject_Length(given);
    arrays held = {.failed = count < 0};
    int64_t *places = values(&held, given, "values", 8, 0, count, PyBUF_WRITABLE);
    if (!held.failed) {
        PyThreadState *state = 32 * count > RELEASE_GIL_ABOVE ? PyEval_SaveThread() : NULL;
        int within = ns_permute(permutation, turn, places, count);
        if (state != NULL)
            PyEval_RestoreThread(state);
        require(&held, within, "a value lies outside the permutation");
    }
    release(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *split_indices(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *given, *out, *patterns, *tail;
    long long length, first;
    unsigned long long key;
    int side;
    if (!PyArg_ParseTuple(args, "OOLLpKSO", &given, &out, &length, &first, &side, &key, &patterns, &tail))
        return NULL;
    Py_ssize_t count = PyObject_Length(given), size = PyBytes_Size(patterns);
    Py_ssize_t tail_length = count < 0 ? -1 : PyObject_Length(tail);
    arrays held = {.failed = tail_length < 0};
    require(&held, 0 < first && first < length && length <= 1LL << 50, "each side must have samples");
    require(&held, size == 0 || size == NS_PATTERN_BYTES, "the patterns have another size");
    ns_split split = {length, first, tail_length, side, key, NULL, NULL};
    split.patterns = size ? (const uint8_t *)PyBytes_AsString(patterns) : NULL;
    split.tail = values(&held, tail, "tail", 8, 0, tail_length, 0);
    const int64_t *ranks = values(&held, given, "ranks", 8, 0, count, 0);
    int64_t *indices = values(&held, out, "out", 8, 0, count, PyBUF_WRITABLE);
    require(&held, out != Py_None, "out must be an array");
    if (!held.failed) {
        PyThreadState *state = 32 * count > RELEASE_GIL_ABOVE ? PyEval_SaveThread() : NULL;
        int within = ns_split_indices(&split, ranks, indices, count);
        if (state != NULL)
            PyEval_RestoreThread(state);
        require(&held, within, "a rank lies outside its side");
    }
    release(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *has_conversion(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *from, *to;
    int swaps;
    if (!PyArg_ParseTuple(args, "ssp", &from, &to, &swaps))
        return NULL;
    return PyBool_FromLong(ns_find_conversion(from, to, swaps, &(ns_conversion){0}));
}

static PyObject *npy_shapes(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer heads;
    PyObject *got_object, *out;
    const char *opening;
    Py_ssize_t count;
    int ndim;
    if (!PyArg_ParseTuple(args, "y*nOyiO", &heads, &count, &got_object, &opening, &ndim, &out))
        return NULL;
    arrays held = {0};
    require(&held, count > 0 && ndim > 0 && ndim < NS_MAX_DIMS, "count or ndim is out of range");
    const int64_t *got = values(&held, got_object, "got", 8, 0, count, 0);
    int64_t *rows = values(&held, out, "out", 8, held.failed ? 0 : ndim + 1, count, PyBUF_WRITABLE);
    require(&held, got != NULL && rows != NULL, "got and out must be arrays");
    for (Py_ssize_t k = 0; !held.failed && k < count; k++, rows += ndim + 1) {
        int64_t each = heads.len / count, length = got[k];
        const char *head = (const char *)heads.buf + k * each;
        rows[0] = ns_npy_shape(head, length < each ? length : each, opening, ndim, rows + 1);
    }
    release(&held);
    PyBuffer_Release(&heads);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static void get_files(arrays *held, PyObject *given, ns_plan *plan)
{
    PyObject *paths, *starts, *descriptors, *kept;
    if (held->failed)
        return;
    if (!PyTuple_Check(given)) {
        Py_buffer *view = &held->views[held->count++];
        held->failed = PyObject_GetBuffer(given, view, PyBUF_SIMPLE) < 0;
        plan->memory = (struct iovec){view->buf, (size_t)view->len};
        plan->file_count = 1;
        require(held, view->len > 0, "a file in memory must have bytes");
        return;
    }
    ns_options *options = &plan->options;
    if (!parse(held, given, "SOOOiii", &paths, &starts, &descriptors, &kept, &options->way,
               &plan->maps, &options->depth))
        return;
    held->failed = (kept != Py_None && !(options->kept = PyCapsule_GetPointer(kept, MAPPINGS))) ||
                   (plan->file_count = PyObject_Length(starts)) < 0;
    plan->paths = PyBytes_AsString(paths), plan->paths_length = PyBytes_Size(paths);
    require(held, plan->paths_length > 0 && !plan->paths[plan->paths_length - 1],
            "paths must end with a NUL");
    require(held, options->way == NS_BUFFERED || options->way == NS_MAPPED || options->way == NS_DIRECT,
            "no such way to read");
    require(held, NS_MAP_NEVER <= plan->maps && plan->maps <= NS_MAP_ALWAYS, "no such way to map");
    require(held, plan->file_count > 0 && plan->file_count <= INT32_MAX, "too few or many files");
    plan->starts = values(held, starts, "starts", 8, 0, plan->file_count, 0);
    plan->descriptors = values(held, descriptors, "descriptors", 4, 0, plan->file_count, 0);
}

static PyObject *run(ns_plan *plan)
{
    size_t count = (size_t)plan->order.count;
    if ((plan->unproven = PyMem_Calloc(count, 1)) == NULL)
        return PyErr_NoMemory();
    int quick = plan->memory.iov_base != NULL && plan->memory.iov_len <= RELEASE_GIL_ABOVE;
    PyThreadState *state = quick ? NULL : PyEval_SaveThread();
    int status = ns_run_plan(plan), all = memchr(plan->unproven, 1, count) == NULL;
    if (state != NULL)
        PyEval_RestoreThread(state);
    PyObject *result = NULL;
    if (status == NS_DONE)
        result = Py_BuildValue("y#Li", plan->unproven, (Py_ssize_t)(all ? 0 : count),
                               (long long)plan->totals.bytes_read, plan->totals.ways);
    else if (status == NS_NO_MEMORY)
        PyErr_NoMemory();
    else
        PyErr_SetString(PyExc_ValueError, "a sample lies outside its file's range or its output");
    PyMem_Free(plan->unproven);
    return result;
}

static PyObject *run_with_outputs(ns_plan *plan, PyObject *given)
{
    PyObject *items = PySequence_Tuple(given), *result = NULL;
    if (items == NULL)
        return NULL;
    Py_ssize_t count = PyTuple_Size(items), taken = 0;
    Py_buffer *views = PyMem_New(Py_buffer, (size_t)count);
    struct iovec *outputs = PyMem_New(struct iovec, (size_t)count);
    if (views == NULL || outputs == NULL)
        PyErr_NoMemory();
    else if (count != 1 && count != plan->order.count)
        PyErr_SetString(PyExc_ValueError, "there must be one output, or one for each sample");
    for (; !PyErr_Occurred() && taken < count; taken++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(items, taken), &views[taken], PyBUF_WRITABLE) < 0)
            break;
        outputs[taken] = (struct iovec){views[taken].buf, (size_t)views[taken].len};
    }
    plan->outputs = outputs, plan->one_output = count == 1;
    if (!PyErr_Occurred())
        result = run(plan);
    while (taken > 0)
        PyBuffer_Release(&views[--taken]);
    PyMem_Free(outputs);
    PyMem_Free(views);
    Py_DECREF(items);
    return result;
}

static struct iovec bytes_of(PyObject *bytes)
{
    return (struct iovec){PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

static void get_places(arrays *held, PyObject *rows, PyObject *moves, ns_plan *plan)
{
    PyObject *ends, *bases, *shifts;
    long long hop, shift;
    if (!parse(held, rows, "OOL", &ends, &bases, &hop) || !parse(held, moves, "LO", &shift, &shifts))
        return;
    plan->hop = hop, plan->shift = shift;
    plan->ends = values(held, ends, "ends", 8, 0, plan->file_count, 0);
    plan->bases = values(held, bases, "bases", 8, 0, plan->file_count, 0);
    plan->shifts = values(held, shifts, "shifts", 8, 0, plan->order.count, 0);
    require(held, !plan->ends == !plan->bases, "rows need both ends and bases");
}

static void get_proof(arrays *held, PyObject *given, ns_plan *plan)
{
    PyObject *stamps, *head;
    long long least, most;
    if (!parse(held, given, "OSLL", &stamps, &head, &least, &most))
        return;
    plan->head = bytes_of(head), plan->least_size = least, plan->most_size = most;
    require(held, most ? 0 < least && least <= most : least >= 0, "the sizes are out of range");
    Py_ssize_t count = plan->ends ? plan->file_count : plan->order.count;
    plan->stamps = values(held, stamps, "stamps", 8, 3, count, 0);
}

static void get_geometry(arrays *held, PyObject *given, ns_plan *plan)
{
    PyObject *geometry;
    long long item;
    const char *from, *to;
    int swaps;
    if (!parse(held, given, "OiLssp", &geometry, &plan->ndim, &item, &from, &to, &swaps))
        return;
    Py_ssize_t rows = PyObject_Length(geometry);
    held->failed = rows < 0;
    require(held, plan->ndim > 0 && plan->ndim <= NS_PLAN_DIMS, "ndim is out of range");
    require(held, ns_find_conversion(from, to, swaps, &plan->conversion), "no such conversion");
    if (held->failed)
        return;
    require(held, item > 0 && item <= INT32_MAX && item % plan->conversion.from == 0,
            "an item must be whole values");
    plan->item_size = item, plan->varied = rows != 1;
    rows = plan->varied ? plan->order.count : 1;
    plan->geometry = values(held, geometry, "geometry", 8, 3 * plan->ndim, rows, 0);
}

/* Return the outputs. */
static PyObject *get_slots(arrays *held, PyObject *given, ns_plan *plan)
{
    PyObject *outputs, *starts, *stops, *corners, *fill;
    long long origin;
    if (!parse(held, given, "OOOOLS", &outputs, &starts, &stops, &corners, &origin, &fill))
        return NULL;
    plan->origin = origin, plan->fill = bytes_of(fill);
    plan->slot_starts = values(held, starts, "slot starts", 8, 0, plan->order.count, 0);
    plan->slot_stops = values(held, stops, "slot stops", 8, 0, plan->order.count, 0);
    plan->corners = values(held, corners, "corners", 8, 0, plan->order.count, 0);
    require(held, !plan->fill.iov_len || plan->slot_stops, "padding needs the slots' stops");
    return outputs;
}

static PyObject *run_plan(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *files, *order, *rows, *moves, *proof, *geometry, *slots;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &files, &order, &rows, &moves, &proof, &geometry, &slots))
        return NULL;
    arrays held = {0};
    ns_plan plan = {0};
    get_order(&held, order, &plan.order);
    get_files(&held, files, &plan);
    get_places(&held, rows, moves, &plan);
    get_proof(&held, proof, &plan);
    get_geometry(&held, geometry, &plan);
    PyObject *outputs = get_slots(&held, slots, &plan);
    PyObject *result = held.failed ? NULL : run_with_outputs(&plan, outputs);
    release(&held);
    return result;
}

PyMethodDef ns_plan_methods[] = {
    {"run_plan", run_plan, METH_VARARGS,
     "Run a plan, and return (a flag per unproven sample or b'', bytes read, ways)."},
    {"new_permutation", new_permutation, METH_VARARGS, "Prepare a permutation for an order."},
    {"order_indices", order_indices, METH_VARARGS, "Write an order's indices."},
    {"permute", permute, METH_VARARGS, "Rotate and permute each value, in place."},
    {"split_indices", split_indices, METH_VARARGS, "Write the samples of ranks on a split's side."},
    {"has_conversion", has_conversion, METH_VARARGS, "Whether a plan can convert these types."},
    {"npy_shapes", npy_shapes, METH_VARARGS, "Write each usual header's size and shape."},
    {NULL, NULL, 0, NULL},
};
