"""`read_text` relies on the undocumented `json.detect_encoding`."""

import pytest

from torchcrate.builder.errors import InputError
from torchcrate.builder.text import read_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_byte_order_mark_names_the_encoding_and_is_dropped(tmp_path, encoding):
    (file := tmp_path / "names.txt").write_bytes("\ufeffMöwe\r\n猫\r".encode(encoding))
    assert read_text(file) == "Möwe\n猫\n"


@pytest.mark.parametrize("text", ["", "a", "é", "猫\n"])
def test_no_mark_means_utf_8(tmp_path, text):
    (file := tmp_path / "names.txt").write_bytes(text.encode())
    assert read_text(file) == text


@pytest.mark.parametrize("encoding", WIDE)
def test_a_byte_order_is_never_guessed(tmp_path, encoding):
    (file := tmp_path / "names.txt").write_bytes("cat\ndog\n".encode(encoding))
    with pytest.raises(InputError, match="without a byte-order mark"):
        read_text(file)
