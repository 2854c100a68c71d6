"""Whether a buffer's items refer to other memory, for the exporters whose format does not say."""


def holds_pointers(exporter: object) -> bool:
    # NumPy gives no format for dates, `StringDType` and the types of other packages.
    if (dtype := getattr(exporter, "dtype", None)) is not None and hasattr(dtype, "hasobject"):
        return bool(dtype.hasobject)
    return _has_pointers(type(exporter))


def _has_pointers(kind: type) -> bool:
    """Reads the attributes that define a class of ctypes. Any other class has none of them."""
    item = getattr(kind, "_type_", None)
    if isinstance(item, str):
        return item in "OPzZ"
    if item is not None:
        # An array, or else a pointer.
        return _has_pointers(item) if hasattr(kind, "_length_") else True
    fields = (field[1] for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
    return hasattr(kind, "_restype_") or any(map(_has_pointers, fields))
