import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar

names = st.text("abé 猫", min_size=1, max_size=60)
trees = st.dictionaries(st.builds("{}/{}.txt".format, names, names), st.binary(max_size=600), max_size=5)


@given(trees)
def test_any_order_gives_the_same_readable_archive(tree):
    files = [tar.from_bytes(path, data) for path, data in tree.items()]
    chunks = list(tar.stream(files))
    assert all(chunks)
    assert b"".join(chunks) == b"".join(tar.stream(reversed(files)))
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        assert {m.name: archive.extractfile(m).read() for m in archive if m.isfile()} == tree
        assert {m.name for m in archive if m.isdir()} == {path.split("/")[0] for path in tree}
        assert {(m.uid, m.gid, m.mtime) for m in archive} <= {(0, 0, tar.EPOCH)}


def test_a_file_that_shrank_is_noticed(tmp_path):
    (tmp_path / "a").write_bytes(b"12345")
    file = tar.from_disk("a", tmp_path / "a")
    (tmp_path / "a").write_bytes(b"12")
    with pytest.raises(StepError, match="changed"):
        list(tar.stream([file]))
