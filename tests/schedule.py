"""How the two workers of `make test` share the tests.

A file stays on one worker, so that its fixtures are made once. The tests that need the engine run one after
another, since one would otherwise remove an image that the other has just built too.
"""

import pytest

ENGINE = "engine"
# Long files, which start early so that neither worker ends alone. They run beside the engine's tests,
# so one that builds needs an engine of its own, or a model and a tag that no other test builds.
FIRST = (
    "tests/export/test_zoo.py",
    "tests/sources/test_transformers_images.py",
    "tests/image/test_faults.py",
    "tests/image/test_memory_limit.py",
    "tests/image/test_runtimes.py",
    "tests/image/test_containerd_store.py",
    "tests/released/test_images.py",
    "tests/hooks/test_image.py",
    "tests/int8/test_image.py",
)


def group_of(item):
    file = item.nodeid.partition("::")[0]
    return ENGINE if item.get_closest_marker("engine") and file not in FIRST else file


def arrange(items):
    """xdist hands out the groups in the order of their first tests."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    places = {group: place for place, group in enumerate([ENGINE, *FIRST])}
    items.sort(key=lambda item: places.get(group_of(item), len(places)))
