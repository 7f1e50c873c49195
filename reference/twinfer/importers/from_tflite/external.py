"""The buffers that a TFLite model keeps in other files.

The `tflite` package predates their tables, so these are read by the slots of the schema.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flatbuffers.number_types import Uint32Flags, Uint64Flags
from flatbuffers.table import Table

from twinfer.graph.ops.base import require

_MODEL_GROUPS, _MODEL_BUFFERS = 20, 22
_GROUP_NAME = 4
_BUFFER_ID, _BUFFER_GROUP, _BUFFER_OFFSET, _BUFFER_LENGTH = 4, 6, 8, 10
_TENSOR_BUFFER_ID = 24
_POINTER_BYTES = 4


@dataclass(frozen=True)
class ExternalBuffer:
    location: str
    offset: int
    length: int


def external_buffers(model: Any) -> dict[int, ExternalBuffer]:
    """The model's external buffers by their ids."""
    groups = list(_tables(model._tab, _MODEL_GROUPS))
    locations: dict[int, str] = {}
    buffers = {}
    for table in _tables(model._tab, _MODEL_BUFFERS):
        group = table.GetSlot(_BUFFER_GROUP, 0, Uint32Flags)
        require(group < len(groups), f"there is no group {group} of external buffers")
        if group not in locations:
            locations[group] = _name(groups[group])
        buffers[table.GetSlot(_BUFFER_ID, 0, Uint32Flags)] = ExternalBuffer(
            locations[group],
            offset=table.GetSlot(_BUFFER_OFFSET, 0, Uint64Flags),
            length=table.GetSlot(_BUFFER_LENGTH, 0, Uint64Flags),
        )
    return buffers


def external_id(tensor: Any) -> int:
    """The id of the external buffer that holds the tensor's data, or 0 if none does."""
    return int(tensor._tab.GetSlot(_TENSOR_BUFFER_ID, 0, Uint32Flags))


def _tables(owner: Table, slot: int) -> Iterator[Table]:
    if field := owner.Offset(slot):
        for index in range(owner.VectorLen(field)):
            yield Table(owner.Bytes, owner.Indirect(owner.Vector(field) + index * _POINTER_BYTES))


def _name(group: Table) -> str:
    field = group.Offset(_GROUP_NAME)
    return str(group.String(group.Pos + field).decode()) if field else ""
