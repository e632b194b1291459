"""Dataclasses and msgspec Structs, one level at a time, as dicts or lists of their fields."""

import sys
from typing import Any

import msgspec


def is_record(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, msgspec.Struct) or hasattr(kind, "__dataclass_fields__")


def fields_of(value: Any) -> dict[str, object] | list[object]:
    if issubclass(type(value), msgspec.Struct):
        return _struct_array(value) if value.__struct_config__.array_like else _struct_dict(value)
    fields = sys.modules["dataclasses"].fields(value)
    return {field.name: getattr(value, field.name) for field in fields}


def _struct_dict(struct: Any) -> dict[str, object]:
    config = struct.__struct_config__
    members = {} if config.tag is None else {config.tag_field: config.tag}
    values = msgspec.structs.astuple(struct)
    for index, (name, value) in enumerate(
        zip(struct.__struct_encode_fields__, values, strict=True)
    ):
        if value is not msgspec.UNSET and not _is_omitted(struct, index, value):
            members[name] = value
    return members


def _struct_array(struct: Any) -> list[object]:
    tag = struct.__struct_config__.tag
    values = msgspec.structs.astuple(struct)
    return [*values] if tag is None else [tag, *values]


def _is_omitted(struct: Any, index: int, value: object) -> bool:
    """Apply `omit_defaults`: the default itself, or an empty list, dict or set from a factory."""
    defaults = struct.__struct_defaults__
    index -= len(struct.__struct_fields__) - len(defaults)
    if not struct.__struct_config__.omit_defaults or index < 0:
        return False
    factory = getattr(defaults[index], "factory", None)
    if factory in (list, dict, set):
        return type(value) is factory and not value
    return value is defaults[index]
