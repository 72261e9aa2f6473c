"""Arrow's strings as offsets and bytes, on which NumPy can search them all at once.

No array here may hold a null.
"""

import unicodedata
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgtrain.core.arrays import Mask, blocks_of, scratch_array

Text = NDArray[np.uint8]
_SPACE = ord(" ")
_STRINGS_AT_ONCE = 1 << 16


def layout_of(strings: pa.Array) -> tuple[np.ndarray, Text]:
    """(offsets, text): string i is `text[offsets[i] : offsets[i + 1]]`, and they fill the text."""
    kind = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    if not len(strings):
        return np.zeros(1, kind), np.empty(0, np.uint8)
    _, bounds, data = strings.buffers()
    offsets = np.frombuffer(bounds, kind, strings.offset + len(strings) + 1)[strings.offset :]
    text = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0] if offsets[0] else offsets, text


def strings_of(offsets: np.ndarray, text: Text) -> pa.Array:
    """The reverse, with no copy. Offsets of 64 bits make large strings."""
    kind = pa.large_string() if offsets.dtype == np.int64 else pa.string()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)[: offsets[-1]]]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


class GrowingStrings:
    """The first `count` in a layout that has room for more. A very large one lies on disk."""

    def __init__(self) -> None:
        self.count, self.offsets, self.text = 0, np.zeros(1, np.int64), np.empty(0, np.uint8)

    @property
    def strings(self) -> pa.Array:
        """They are not copied, and later ones leave them as they are."""
        return strings_of(self.offsets[: self.count + 1], self.text)

    def reserve(self, count: int, size: int) -> None:
        """Make room for so many more, of so many bytes in all."""
        self.text = _with_room(self.text, int(self.offsets[self.count]), size)
        self.offsets = _with_room(self.offsets, self.count + 1, count)

    def extend(self, strings: pa.Array) -> None:
        offsets, text = layout_of(strings)
        self.reserve(len(strings), len(text))
        start = self.offsets[self.count]
        self.text[start : start + len(text)] = text
        self.offsets[self.count : self.count + len(offsets)] = start + offsets
        self.count += len(strings)


def _with_room(array: np.ndarray, used: int, more: int) -> np.ndarray:
    if used + more <= len(array):
        return array
    larger = scratch_array(2 * (used + more), array.dtype, "the names")
    larger[:used] = array[:used]
    return larger


def split_at(strings: pa.Array, mark: str) -> pa.Array:
    """As `pc.split_pattern`, which compares a byte at a time."""
    if len(code := mark.encode()) != 1:
        return pc.split_pattern(strings, mark)
    offsets, text = layout_of(strings)
    marks = np.flatnonzero(is_mark := text == code[0])
    before = _marks_before(offsets, marks)
    firsts = before + np.arange(len(offsets))  # each string's first piece
    bounds = np.empty(len(marks) + len(offsets), offsets.dtype)
    is_inner = np.ones(len(bounds), bool)
    is_inner[firsts] = False
    bounds[firsts], bounds[is_inner] = offsets - before, marks - np.arange(len(marks))
    pieces = strings_of(bounds, _without(text, is_mark))
    return pa.ListArray.from_arrays(firsts.astype(np.int32), pieces)


def _without(text: Text, is_dropped: Mask) -> Text:
    """Arrow's filter copies whole runs, but its conversion of a mask takes a byte at a time."""
    bits = pa.py_buffer(~np.packbits(is_dropped, bitorder="little"))
    keep = pa.Array.from_buffers(pa.bool_(), len(text), [None, bits])
    return pa.array(text).filter(keep).to_numpy()


def _marks_before(offsets: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """For each offset. As a rule all strings have as many, which is sooner checked than found."""
    each, rest = divmod(len(marks), max(len(offsets) - 1, 1))
    if each and not rest:
        firsts, lasts = marks[::each], marks[each - 1 :: each]
        if (firsts >= offsets[:-1]).all() and (lasts < offsets[1:]).all():
            return np.arange(0, len(marks) + 1, each)
    return np.searchsorted(marks, offsets)


def are_empty(strings: pa.Array) -> Mask:
    offsets, _ = layout_of(strings)
    return offsets[1:] == offsets[:-1]


def trimmed(strings: pa.Array) -> pa.Array:
    """As `pc.utf8_trim_whitespace`, but with no copy if each end is printable ASCII."""
    offsets, text = layout_of(strings)
    signed = text.view(np.int8)  # so that bytes beyond ASCII are less than a space too
    if not len(text) or signed.min() > _SPACE:
        return strings
    ends = (signed.take(at, mode="clip") for at in (offsets, offsets - 1))
    is_bare = all(each.min() > _SPACE for each in ends)
    return strings if is_bare else pc.utf8_trim_whitespace(strings)


def may_hold(strings: pa.Array, marks: str) -> bool:
    """Whether any has one of these ASCII marks. One search of all is far faster than of each."""
    _, text = layout_of(strings)
    if not len(text) or text.min() > max(codes := marks.encode()):
        return False
    return any(map(text.tobytes().__contains__, codes))


def is_ascii(strings: pa.Array) -> bool:
    return bool(layout_of(strings)[1].max(initial=0) < 128)


def composed(strings: pa.Array) -> pa.Array:
    """In Unicode's form NFC. It is the same object if they all have that."""
    if is_ascii(strings):
        return strings
    is_other, changed = ~np.asarray(pc.string_is_ascii(strings)), []
    for places in blocks_of(np.flatnonzero(is_other), _STRINGS_AT_ONCE):
        texts = strings.take(places).to_pylist()
        is_other[places] = [not unicodedata.is_normalized("NFC", text) for text in texts]
        changed += [unicodedata.normalize("NFC", t) for t in compress(texts, is_other[places])]
    if not changed:
        return strings
    return pc.replace_with_mask(strings, pa.array(is_other), pa.array(changed, strings.type))


def shown(text: str, most: int = 80) -> str:
    return repr(text if len(text) <= most else f"{text[: most - 3]}...")
