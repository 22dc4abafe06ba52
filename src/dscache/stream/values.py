"""Turns Python values into bytes and back with their exact types, since a stream hands on the function's own objects.

The bytes are MessagePack. Each type that it lacks has an extension here, and loading one runs no code from the bytes.
"""

from __future__ import annotations

import datetime
import decimal
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import xxhash

from dscache import keys
from dscache.errors import UnhashableError
from dscache.muting import unobserved
from dscache.observe import reads
from dscache.tables import hf
from dscache.tables.compare import is_same

IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_MAY_HOLD_BYTES = re.compile(b"[\xc4-\xc6]").search  # MessagePack's marks for bytes.
_TEXT_ERRORS = "surrogatepass"


class Unstorable(Exception):
    """Raised for a value that would not come back the same. The message names its type."""


ERRORS = (Unstorable, ValueError, TypeError, OverflowError, RecursionError, UnhashableError)


def dump(value: Any) -> bytes:
    """Encode a value so that `load` gives an equal one of the same types. Raises `Unstorable`."""
    return Encoder().dump(value)


load: Callable[[Any], Any] = partial(
    msgpack.unpackb, ext_hook=lambda _, data: _from_extension(data), strict_map_key=False, unicode_errors=_TEXT_ERRORS
)


class Encoder(threading.local):
    """Encodes many values with the same buffers, of which each thread has its own."""

    def __init__(self) -> None:
        self._pack, self.pack_input = _packer(_to_extension), _packer(_input_extension)

    def dump(self, value: Any) -> bytes:
        try:
            data = self._pack(value)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unstorable(f"a value that cannot be encoded ({error})") from None
        if _MAY_HOLD_BYTES(data):
            _refuse_buffers(value)
        return data


def _digest(value: Any) -> bytes:
    """A digest of an input value, with its types. Raises one of `ERRORS` if its content cannot be told."""
    return xxhash.xxh3_128_digest(_packer(_input_extension)(value))


def _packer(extend: Callable[[Any], Any]) -> Callable[[Any], bytes]:
    packer = msgpack.Packer(default=extend, strict_types=True, unicode_errors=_TEXT_ERRORS, buf_size=1024)
    return packer.pack  # type: ignore[no-any-return]


def _refuse_buffers(value: Any) -> None:
    """Raise for a `bytearray` or a `memoryview`, which MessagePack would bring back as `bytes`."""
    kind = type(value)
    if kind is dict or kind is list:
        items = value.values() if kind is dict else value
        if not IMMUTABLE.issuperset(map(type, items)):
            for item in items:
                _refuse_buffers(item)
    elif kind is bytearray or kind is memoryview:
        raise Unstorable(f"a {kind.__name__}")


def _to_extension(value: Any) -> Any:
    with unobserved():
        return msgpack.ExtType(0, dump(_parts_of(value)))


def _from_extension(data: bytes) -> Any:
    kind, *parts = load(data)
    return _BUILDERS[kind](*parts)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Whether a value has exactly the type of this name, without importing its module."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def _parts_of(value: Any) -> list[Any]:
    """The name of a value's builder, and the arguments from which that makes the value again."""
    kind = type(value)
    if kind in (tuple, set, frozenset):
        return [kind.__name__, list(value)]
    if kind is int:
        return ["int", hex(value)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is decimal.Decimal:
        return ["decimal", str(value)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is datetime.date or (kind in (datetime.datetime, datetime.time) and _has_plain_zone(value)):
        return [kind.__name__, value.isoformat()]
    if kind is np.ndarray and value.dtype == object:
        return ["objects", list(value.shape), list(value.flat)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU" and value.itemsize:
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, list(value.shape), value.tobytes()]
    if _is_a(value, "torch", "Tensor") and _is_plain_tensor(value):
        flat = (
            value.cpu()
            .resolve_conj()
            .resolve_neg()
            .flatten()
            .clone(memory_format=sys.modules["torch"].contiguous_format)
        )
        data = flat.view(sys.modules["torch"].uint8).numpy().tobytes() if flat.numel() else b""
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), str(value.device), data]
    if _is_a(value, "PIL.Image", "Image"):
        return _image_parts(value)
    if kind is pa.Table:
        return ["table", _table_bytes(value)]
    if kind is pa.ChunkedArray or isinstance(value, pa.Array):
        return ["column", kind is pa.ChunkedArray, _table_bytes(pa.table({"": value}))]
    if isinstance(value, pa.BooleanScalar):
        return ["flag", value.as_py()]
    raise Unstorable(f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))


def _has_plain_zone(value: Any) -> bool:
    return not value.fold and (value.tzinfo is None or type(value.tzinfo) is datetime.timezone)


def _is_plain_tensor(value: Any) -> bool:
    is_dense = value.layout is sys.modules["torch"].strided and not (value.is_quantized or value.is_nested)
    return is_dense and not (value.requires_grad or value.is_meta)


def _image_parts(image: Any) -> list[Any]:
    palette = image.palette and [image.palette.mode, image.getpalette(image.palette.mode)]
    return ["image", image.mode, list(image.size), image.tobytes(), palette, image.info]


def _table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _objects(shape: list[int], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _tensor(dtype: str, shape: list[int], device: str, data: bytes) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if data:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.to(device)


def _image(mode: str, size: list[int], data: bytes, palette: list[Any] | None, info: dict[Any, Any]) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, (size[0], size[1]), data)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = info
    return image


def _column(is_chunked: bool, data: bytes) -> Any:
    column = pa.ipc.open_stream(data).read_all()[0]
    return column if is_chunked else column.combine_chunks()


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, complex, datetime.timedelta)},
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "int": lambda text: int(text, 16),
    "decimal": decimal.Decimal,
    "array": _array,
    "scalar": lambda *parts: _array(*parts)[()],
    "objects": _objects,
    "tensor": _tensor,
    "image": _image,
    "table": lambda data: pa.ipc.open_stream(data).read_all(),
    "column": _column,
    "flag": lambda value: pa.scalar(value, pa.bool_()),
}


def _input_extension(value: Any) -> Any:
    with unobserved():
        return msgpack.ExtType(0, _digest([type(value).__qualname__, _content_of(value)]))


def _content_of(value: Any) -> Any:
    """All that a function can see of an input value. Unlike an output, it never has to be built again."""
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        path = str(getattr(value, "filename", ""))
        return [*_image_parts(value), getattr(value, "format", None), path and reads.name_of(path)]
    if source := getattr(value, hf.DECODER_SOURCE, None):
        if source["bytes"] is None and not os.path.isfile(source["path"]):
            raise Unstorable("audio or video at a URL")
        settings = {name: it for name, it in vars(value).items() if type(it) in IMMUTABLE}
        return [source["path"], source["bytes"] or reads.content(source["path"]), settings]
    if type(value) not in (set, frozenset) and not type(value).__module__.startswith("pyarrow"):
        with suppress(Unstorable):
            return _parts_of(value)
    return keys.fingerprint(value)


def are_close(one: Any, other: Any) -> bool:
    """Whether two outputs are the same, apart from the rounding by which a model's numbers vary between batches."""
    return is_same(_plain(one), _plain(other))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if type(value) in IMMUTABLE else _digest(value)
