"""Streamed files, against the libraries that read and write them whole."""

import json
import zlib
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core import files
from kgtrain.data.files import _read_names


@given(st.lists(st.text('[],"\\\n a\u2028é😀'), min_size=1), st.integers(1, 9))
def test_names_are_plain_json_in_blocks_of_any_size(tmp_path_factory, names, size):
    path = tmp_path_factory.mktemp("names") / "names.json"
    with patch.multiple(files, _TEXT_AT_ONCE=size, _NAMES_AT_ONCE=size):
        files.write(path, files.name_blocks(pa.array(names)))
        assert json.loads(path.read_bytes()) == _read_names(path, len(names)).to_pylist() == names
        for indent in (None, 4):
            path.write_text(json.dumps(names, indent=indent), newline="\r\n")
            assert _read_names(path, len(names)).to_pylist() == names


@given(st.integers(0, 20), st.integers(1, 5), st.integers(1, 99), st.sampled_from("CF"))
def test_arrays_are_plain_npy_in_blocks_of_any_size(tmp_path_factory, rows, width, size, order):
    path = tmp_path_factory.mktemp("arrays") / "array.npy"
    array = np.arange(rows * width, dtype=np.float32).reshape((rows, width), order=order)
    out = np.zeros((rows, width), np.float32)
    with patch.object(files, "_BYTES_AT_ONCE", size):
        crc = files.write(path, files.array_blocks(array))
        assert crc == files.read_into(path, out) == files.checksum(path)
    assert crc == zlib.crc32(path.read_bytes())
    assert np.array_equal(np.load(path), array) and np.array_equal(out, array)
