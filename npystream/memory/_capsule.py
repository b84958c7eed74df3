"""The C structures inside a DLPack capsule."""

import ctypes


class DLTensor(ctypes.Structure):
    """An array's description, which is also the start of an unversioned DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


# Prototypes of our own: the attributes of ctypes.pythonapi are shared with other libraries.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def contents(capsule: object) -> tuple[DLTensor, Versioned | None]:
    """Return views of a capsule's tensor and of its versioned wrapper, if it has one.

    The capsule is not consumed, and the views are valid only while it lives.
    """
    name = _name(capsule)
    address = _pointer(capsule, name)
    if name != b"dltensor_versioned":
        return DLTensor.from_address(address), None
    managed = Versioned.from_address(address)
    return managed.tensor, managed
