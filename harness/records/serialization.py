"""Conversion between a record and JSON, and the migration of older formats."""

import json
import math
from dataclasses import fields
from typing import Any

import msgspec

from harness.errors import UsageError
from harness.records.record import Record, Result

# Formats 2 and 3 only added fields, whose defaults are the values for older records.
FORMAT_VERSION = 3

_MAX_SETTING_DEPTH = 32
_FLOAT_FIELDS = [field.name for field in fields(Result) if field.type is float]


def encode_record(record: Record) -> bytes:
    document = {"format": FORMAT_VERSION, **msgspec.to_builtins(record)}
    # msgspec writes a NaN measurement as null. An infinite setting is part of the key, so the
    # rest goes through `json`, which keeps it.
    document["result"] = msgspec.json.decode(msgspec.json.encode(record.result))
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def decode_record(content: bytes) -> Record | None:
    """Returns None if `content` is damaged. Raises UsageError if its format is newer."""
    try:
        document = _parse_json(content)
        version = document["format"]
        if version <= FORMAT_VERSION:
            _restore_nan(document["result"])
            record = msgspec.convert(document, Record)
            return record if _is_valid(record) else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    raise UsageError(
        f"the record has format {version}, and this version reads up to format {FORMAT_VERSION}; "
        "upgrade gnn-harness"
    )


def _parse_json(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except ValueError:
        return json.loads(content)  # Slower, but it reads Infinity and undecodable file names.


def _restore_nan(result: dict[str, Any] | None) -> None:
    if result is None:
        return
    result.update({name: math.nan for name in _FLOAT_FIELDS if result[name] is None})
    for values in result["curve"].values():
        if None in values:
            values[:] = [math.nan if value is None else value for value in values]


def _is_valid(record: Record) -> bool:
    identity = record.identity
    settings = [identity.settings, identity.protocol, record.settings, record.protocol]
    if get_depth(settings) > _MAX_SETTING_DEPTH:
        return False
    if record.result is None:
        return record.status != "ok"
    return len(record.result.curve.seconds) == len(record.result.curve.valid_score)


def get_depth(value: dict[str, Any] | list[Any]) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((get_depth(item) for item in items if isinstance(item, dict | list)), default=0)
