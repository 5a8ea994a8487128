"""Reads one file's header with the `gguf` library, which on its own believes whatever a header claims."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from everyflop.core.errors import ModelError

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS, MAX_TENSORS, MAX_ARRAY_ENTRIES, MAX_DIMENSIONS = 4096, 32_768, 1 << 21, 4
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """A tensor of type `kind`, whose `shape` has the columns last."""

    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def row_range(self, first: int, count: int) -> "Stored":
        return self._replace(offset=self.offset + first * self.row_bytes, shape=(count, self.shape[-1]))

    def read(self) -> np.ndarray:
        """uint8 [rows, row_bytes]. It is not mapped, so the file's pages never count against the process."""
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if len(data) < self.nbytes:
            raise ModelError(f"{self.path} was cut off while it was being read.")
        return data.reshape(self.rows, self.row_bytes)

    def values(self) -> np.ndarray:
        """float32, by the library."""
        return gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.kind]).reshape(self.shape)


class Header(NamedTuple):
    """`end` is where the tensors begin."""

    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    end: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith(b"version "):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        if not start.startswith(b"GGUF"):
            raise ModelError(f"{path} is {'not a GGUF file' if start else 'empty'}.")
        if start[4:7] == bytes(3) and start[7:].strip(b"\0"):
            raise ModelError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
        reader = _Reader(path)
        metadata = {name: reader.value(field) for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (ValueError, KeyError) as error:
        raise ModelError(f"The header of {path} cannot be read: {str(error).strip(chr(39)):.200}.") from error
    return Header(metadata, reader.stored, int(reader.data_offset))


class _Reader(gguf.GGUFReader):
    """Checks each size before it is used, and reads an array at once: by entries, a vocabulary takes many seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: dict[str, Stored] = {}
        super().__init__(path)

    @staticmethod
    def value(field: gguf.ReaderField) -> Any:
        last, is_array = field.parts[-1], field.types[0] == gguf.GGUFValueType.ARRAY
        if is_array:
            return last.tolist()
        return last.tobytes().decode(errors="replace") if field.types[0] == gguf.GGUFValueType.STRING else last.item()

    def _need(self, end: int, what: str = "its header") -> None:
        if end > len(self.data):
            raise ModelError(
                f"{self.path} is cut off or damaged: it has {len(self.data):,} bytes, and {what} needs {end:,}. "
                "Download it again."
            )

    def _limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise ModelError(f"{self.path} is damaged: its header claims {count:,} {what}, and the limit is {most:,}.")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        self._need(end)
        self._limit(end, MAX_HEADER_BYTES, "bytes")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        self._limit(int(count), MAX_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._limit(int(count), MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32).item())
        count, start = self._get(orig_offs + 4, np.uint64).item(), orig_offs + 12
        self._limit(count, MAX_ARRAY_ENTRIES, "entries in a list")
        if kind == gguf.GGUFValueType.STRING:
            entries, end = self._strings(start, count)
        elif kind in self.gguf_scalar_to_np:
            entries = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + entries.nbytes
        else:
            raise ValueError("it has a list of lists")
        return end - orig_offs, [entries], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _strings(self, place: int, count: int) -> tuple[np.ndarray, int]:
        data, strings = self.data.data[:MAX_HEADER_BYTES], []
        for _ in range(count):
            start = place + 8
            place = start + (_LENGTH.unpack_from(data, place)[0] if start <= len(data) else 0)
            if place > len(data):
                self._get(place, np.uint8, 0)
            strings.append(str(data[start:place], "utf-8", "replace"))
        return np.array(strings, object), place

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, sizes, number, offset = field.parts
            self._limit(len(sizes), MAX_DIMENSIONS, f"dimensions for {field.name:.80}")
            if number.item() not in gguf.GGML_QUANT_SIZES:
                raise ModelError(f"{self.path}: {field.name:.80} has type {number.item()}, which is not known here.")
            kind, shape = gguf.GGMLQuantizationType(number.item()), tuple(sizes[::-1].tolist()) or (1,)
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if field.name in self.stored or shape[-1] % block:
                fault = "is there twice" if field.name in self.stored else f"has no whole number of {kind.name} blocks"
                raise ValueError(f"{field.name:.80} {fault}")
            place = int(start_offs) + offset.item()
            self.stored[field.name] = Stored(self.path, place, kind.name, shape, shape[-1] // block * block_bytes)
        end = int(start_offs)
        for name, stored in sorted(self.stored.items(), key=lambda item: item[1].offset):
            if stored.offset < end:
                raise ValueError(f"{name:.80} overlaps the tensor before it")
            end = stored.offset + stored.nbytes
        self._need(end if self.stored else 0, "its last tensor")
