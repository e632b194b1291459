"""NumPy arrays and torch tensors, as `.tolist()` gives them, without building that list.

Neither library is imported here: a value can only be one of theirs once it is loaded.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from canonrep.codec.seam import Elements, Numbers, Refusal, Trail

_CHUNK_BYTES = 2**14


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), (numpy.ndarray, numpy.generic))


def is_tensor(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(type(value), tensor)


def is_array(value: object) -> bool:
    return is_numpy(value) or is_tensor(value)


def least_size(shape: Sequence[int]) -> int:
    """Return the fewest bytes that nested lists of this shape take."""
    size = 1
    for length in reversed(shape):
        size = length * (size + 1) + 1 if length else 2
    return size


def obstacle(value: Any) -> str | None:
    """Say why an array or a tensor has no JSON form, and the way out. None if it has one."""
    if not is_tensor(value):
        kind = value.dtype.kind
        is_plain = kind in "biuUTO" or (kind == "f" and value.dtype.itemsize <= 8)
        if is_plain and value.dtype.names is None:
            return None
        return f"NumPy's {value.dtype} has no JSON form; convert it with .astype() first"
    if value.is_meta:
        return "a meta tensor holds no data; report its shape instead"
    if value.is_nested:
        return "a nested tensor has no single shape; pass .unbind()"
    if value.layout is not sys.modules["torch"].strided:
        return f"a tensor with the layout {value.layout} has no plain elements; pass .to_dense()"
    if value.is_quantized:
        return "a quantized tensor has no plain elements; pass .dequantize()"
    if value.is_complex():
        return "JSON has no complex numbers; pass torch.view_as_real() of the tensor"
    return None


def convert(value: Any, room: int, trail: Trail = ()) -> object:
    """Return what an engine writes for an array or a tensor that has no `obstacle`."""
    if not value.shape:
        return value.tolist()
    if least_size(value.shape) > room:
        raise Refusal("size")
    if is_tensor(value):
        return _from_tensor(value, trail)
    if type(value) is sys.modules["numpy"].ndarray and value.dtype.kind in "biuf":
        return Numbers(value)
    return elements(value, trail)


def _from_tensor(tensor: Any, trail: Trail) -> object:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype.itemsize < 4:
        tensor = tensor.float()  # Exact, and NumPy has no bfloat16 or float8.
    try:
        return Numbers(tensor.resolve_neg().numpy())
    except (TypeError, RuntimeError):
        return elements(tensor, trail)  # NumPy is missing, or a subclass has no memory to lend.


def elements(array: Any, trail: Trail = ()) -> Elements:
    # The first items are read now, while the policy can still put something else in their place.
    items = _items(array, trail)
    return Elements(len(array), chain([*islice(items, 1)], items))


def _items(array: Any, trail: Trail) -> Iterator[object]:
    # A StringDType's item size says nothing of how long its strings are.
    item = _CHUNK_BYTES if getattr(array.dtype, "kind", "") == "T" else max(array.dtype.itemsize, 8)
    step = _CHUNK_BYTES // (item * math.prod(max(length, 1) for length in array.shape[1:]))
    try:
        # A matrix's row is a matrix again, so it cannot be taken apart.
        if step == 0 and array.ndim > 1 and len(array) and array[0].ndim < array.ndim:
            yield from (elements(array[index], trail) for index in range(len(array)))
            return
        step = max(step, 1)
        for start in range(0, len(array), step):
            yield from array[start : start + step].tolist()
    except (MemoryError, Refusal):
        raise
    except Exception as error:
        advice = f"reading the array raised {type(error).__name__}; pass plain data"
        raise Refusal("unreadable", trail, advice) from error
