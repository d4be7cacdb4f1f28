import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchcrate.builder import cache, parallel
from torchcrate.builder.errors import StepError

pytestmark = pytest.mark.usefixtures("private_cache")
CONTENT = b"x" * (2 << 20)


class Filler:
    calls = 0

    def __call__(self, folder):
        self.calls += 1
        (folder / "file").write_bytes(CONTENT)


def test_an_entry_is_made_once_by_many_at_once():
    fill = Filler()
    with ThreadPoolExecutor(3) as pool:
        folders = set(pool.map(lambda _: cache.entry("things", "key", fill), range(3)))
    assert (fill.calls, len(folders)) == (1, 1)


def edit_keeping_size_and_time(file):
    before = file.stat()
    file.write_bytes(b"y" + CONTENT[1:])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [edit_keeping_size_and_time, os.unlink, lambda file: os.truncate(file, 5)])
def test_a_damaged_entry_is_made_again(damage):
    fill = Filler()
    file = cache.entry("things", "key", fill) / "file"
    time.sleep(0.06)
    cache.entry("things", "key", fill)
    damage(file)
    assert (cache.entry("things", "key", fill) / "file").read_bytes() == CONTENT
    assert fill.calls == 2


def test_a_failed_fill_leaves_the_old_entry():
    def fail(folder):
        (folder / "file").write_text("half")
        raise KeyboardInterrupt

    folder = cache.entry("things", "key", Filler())
    with pytest.raises(KeyboardInterrupt):
        cache.entry("things", "key", fail, refresh=True)
    assert (folder / "file").read_bytes() == CONTENT
    assert not list(folder.parent.glob("*.partial"))


def test_a_damaged_record_is_forgotten(private_cache):
    cache.remember("records", "key", {"passed": False})
    file = private_cache / "records" / "key.json"
    file.write_text(file.read_text().replace("false", "true"))
    assert cache.recall("records", "key") is None


def test_too_little_disk_is_named(tmp_path):
    with pytest.raises(StepError, match=r"Not enough disk for the test: it needs 1000000.00 GB"):
        cache.require_space(tmp_path, 10**15, "the test")


def test_one_jobs_failure_stops_the_others():
    def endless():
        while True:
            parallel.stop_if_cancelled()

    with pytest.raises(ZeroDivisionError):
        parallel.in_parallel([endless, lambda: 1 / 0])
