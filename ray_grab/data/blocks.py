"""Rows laid out for gathering in any order.

A gather from columns costs a cache miss, or a disk read, for each column of each row. So plain numbers
are stored row by row. Text, bytes and lists of numbers are blobs, and only other columns stay in Ray's own block.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from ray import cloudpickle
from ray.data.block import Block, BlockAccessor
from ray.data.extensions import ArrowPythonObjectArray, ArrowPythonObjectType

from . import blobs

_NARROW_BYTES = 32  # narrower columns share one record; wider ones would be copied twice that way


def access(block: Block) -> Any:
    return BlockAccessor.for_block(block)


def concat(blocks: list[Block]) -> Block:
    """Join blocks as Ray does, with its promotion of types. But each tensor keeps its number of axes."""
    if len(blocks) == 1:
        return blocks[0]
    if len({type(block) for block in blocks}) > 1:
        blocks = [access(block).to_arrow() for block in blocks]
    if isinstance(blocks[0], pa.Table):
        ranks = defaultdict(set)
        for field in {field for block in blocks for field in block.schema if _rank(field.type) is not None}:
            ranks[field.name].add(_rank(field.type))
        for name in (name for name, found in ranks.items() if len(found) > 1):
            blocks = [_with_objects(block, name) if name in block.column_names else block for block in blocks]
    builder = access(blocks[0]).builder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


def _rank(kind: pa.DataType) -> int | None:
    return -1 if isinstance(kind, ArrowPythonObjectType) else len(kind.shape) if hasattr(kind, "shape") else None


def _with_objects(table: pa.Table, name: str) -> pa.Table:
    objects = ArrowPythonObjectArray.from_objects(list(access(table).to_numpy(name)))
    return table.set_column(table.column_names.index(name), name, objects)


def take(block: Block, index: np.ndarray) -> Block:
    """Rows that share nothing with `block` that a loop could change."""
    if isinstance(block, pd.DataFrame):
        frame = access(block).take(index)
        for name in frame.columns[frame.dtypes == np.dtype(object)]:
            if pd.api.types.infer_dtype(frame[name]) not in ("string", "bytes"):
                frame[name] = pd.Series(
                    cloudpickle.loads(cloudpickle.dumps(frame[name].to_numpy())), frame.index, object
                )
        return frame
    return pa.Table.from_arrays([_take_column(column, index) for column in block.columns], schema=block.schema)


def _take_column(column: pa.ChunkedArray, index: np.ndarray) -> pa.Array | pa.ChunkedArray:
    try:
        return access(pa.table([column], [""])).take(index).column(0)
    except pa.ArrowNotImplementedError:  # for views and run-end encoding, at any depth
        whole = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
        return pa.concat_arrays([whole.slice(row, 1) for row in index.tolist()])


def arrow_column(block: Block, name: str) -> pa.ChunkedArray:
    """One column as Arrow. What has no Arrow type, such as complex numbers, becomes text."""
    if isinstance(block, pa.Table):
        return block[name]
    values = block[name]
    values = values.sparse.to_dense() if isinstance(values.dtype, pd.SparseDtype) else values
    return access((values.astype(str) if values.dtype.kind == "c" else values).to_frame("values")).to_arrow().column(0)


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    schema: pa.Schema | None  # None for pandas blocks
    groups: tuple[tuple[tuple[str, np.dtype, tuple[int, ...]], ...], ...]  # the plain columns in each record
    blobs: tuple[str, ...]

    @cached_property
    def records(self) -> list[np.dtype]:
        return [np.dtype([("", dtype, shape) for _, dtype, shape in group]) for group in self.groups]


def _plain(block: Block, name: str) -> np.ndarray | None:
    """The column as one numeric array, if every batch of it would convert to the same."""
    column = block[name]
    if isinstance(block, pd.DataFrame):
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else None
    else:
        kind = column.type
        tensor = None not in getattr(kind, "shape", [None]) and not getattr(kind, "permutation", None)
        simple = (tensor or pa.types.is_primitive(kind)) and not column.null_count
        values = access(block).to_numpy(name) if simple else None
    return values if values is not None and values.dtype.kind in "biuf" and values.size else None


def _to_arrow(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    if not isinstance(kind, pa.BaseExtensionType):
        return pa.array(values, kind)
    storage = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values[0].size)
    return pa.ExtensionArray.from_storage(kind, storage.cast(kind.storage_type))


@dataclass
class Rows:
    count: int
    layout: Layout
    records: list[np.ndarray]  # one opaque value for each row, for each group of the layout
    blobs: list[pa.Array]
    rest: Block | None

    @classmethod
    def pack(cls, block: Block) -> "Rows":
        count, names = access(block).num_rows(), tuple(access(block).column_names())
        plain = {name: values for name in names if (values := _plain(block, name)) is not None}
        narrow = [name for name, values in plain.items() if values[:1].nbytes < _NARROW_BYTES]
        groups = [group for group in [narrow, *([name] for name in plain if name not in narrow)] if group]
        described = tuple(tuple((n, plain[n].dtype, plain[n].shape[1:]) for n in group) for group in groups)
        schema = None if isinstance(block, pd.DataFrame) else block.schema
        loose = {n: x for n in names if schema is not None and (x := blobs.pack(block[n])) is not None}
        layout = Layout(names, schema, described, tuple(loose))
        records = []
        for group, record in zip(groups, layout.records, strict=True):
            if len(group) == 1:
                packed = np.ascontiguousarray(plain[group[0]]).reshape(count, -1)
            else:
                packed = np.rec.fromarrays([plain[name] for name in group], dtype=record).view(np.ndarray)
            records.append(packed.view(f"V{record.itemsize}").reshape(count))
        others = [name for name in names if name not in plain and name not in loose]
        # The copy joins the chunks, which `take` would do on every call, and lets go of a slice's parent.
        rest = access(access(block).select(others)).slice(0, count, copy=True) if others else None
        return cls(count, layout, records, list(loose.values()), rest)

    def plain_columns(self) -> dict[str, np.ndarray]:
        columns = {}
        for group, record, values in zip(self.layout.groups, self.layout.records, self.records, strict=True):
            fields = values.view(record)
            for index, (name, _, _) in enumerate(group):
                columns[name] = field = fields[f"f{index}"]
                if not field.flags.carray:  # Arrow's memory is aligned, which spares most batches a copy
                    columns[name] = np.ndarray(field.shape, field.dtype, pa.allocate_buffer(field.nbytes))
                    columns[name][...] = field
        return columns

    def blob_columns(self) -> dict[str, pa.Array]:
        named, schema = zip(self.layout.blobs, self.blobs, strict=True), self.layout.schema
        return {name: blobs.unpack(values, schema.field(name).type) for name, values in named}  # type: ignore[union-attr]

    def to_block(self) -> Block:
        plain, schema, rest = self.plain_columns(), self.layout.schema, self.rest
        if schema is None:
            others = {} if rest is None else dict(rest.reset_index(drop=True).items())
            return pd.DataFrame({**plain, **others})[list(self.layout.names)]
        columns = {name: _to_arrow(values, schema.field(name).type) for name, values in plain.items()}
        columns |= self.blob_columns() | ({} if rest is None else {name: rest[name] for name in rest.column_names})
        return pa.Table.from_arrays([columns[name] for name in self.layout.names], schema=schema)
