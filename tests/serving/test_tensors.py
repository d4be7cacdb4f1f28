"""Fuzzing the v2 parser: any bytes give a well-formed batch or a refusal, never another error."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.serving import folders
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.http import tensors

INFO = folders.info(recipe=Recipe((1, 2), (1, 2), "bilinear", (0, 0, 0), (1, 1, 1)))
ROW = np.arange(6, dtype="<f4").reshape(1, 3, 1, 2)

scalars = st.none() | st.booleans() | st.integers(-3, 30) | st.integers() | st.floats() | st.text(max_size=3)
values = scalars | st.lists(scalars | st.lists(scalars, max_size=2), max_size=6) | st.just({"name": []})


def request_for(batch, binary=True):
    content = (
        {"parameters": {"binary_data_size": batch.nbytes}} if binary else {"data": batch.ravel().tolist()}
    )
    return {
        "id": "1",
        "parameters": {"binary_data_output": True},
        "inputs": [{"name": "input", "datatype": "FP32", "shape": list(batch.shape), **content}],
        "outputs": [{"name": "logits", "parameters": {"binary_data": True, "classification": 2}}],
    }


def framed(request, tail=b""):
    head = json.dumps(request).encode()
    return head + tail, str(len(head))


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def assert_answered_or_refused(body, header):
    try:
        inference = tensors.parse(body, header, INFO)
    except RequestError as refusal:
        assert refusal.status in (400, 413) and len(str(refusal)) < 400
        return
    batch = inference.inputs
    assert batch.shape[1:] == (3, 1, 2) and batch.dtype == np.float32 and np.isfinite(batch).all()
    content, length = tensors.encode(inference, [{"logits": np.ones(10, np.float32)}] * len(batch), INFO, "m")
    assert json.loads(content[:length])["outputs"][0]["shape"][0] == len(batch)


@given(
    arrays(
        "<f4", st.tuples(st.integers(1, 5), *map(st.just, (3, 1, 2))), elements=st.floats(-1e6, 1e6, width=32)
    ),
    st.booleans(),
    st.text("x", max_size=3),
)
def test_a_tensor_arrives_unchanged_at_any_alignment(batch, binary, identifier):
    body, header = framed(request_for(batch, binary) | {"id": identifier}, batch.tobytes() if binary else b"")
    parsed = tensors.parse(body, header, INFO).inputs
    np.testing.assert_array_equal(parsed, batch)
    assert parsed.flags.aligned


@settings(max_examples=500)
@given(st.data(), st.booleans(), st.booleans())
def test_any_field_missing_or_of_any_type(data, binary, remove):
    request = request_for(ROW, binary)
    fields = places(request)
    container, key = fields[data.draw(st.integers(0, len(fields) - 1))]
    if remove:
        del container[key]
    else:
        container[key] = data.draw(values)
    assert_answered_or_refused(*framed(request, ROW.tobytes() if binary else b""))


@settings(max_examples=300)
@given(st.integers(0, 320), st.integers(0, 8), st.binary(max_size=8), st.integers(-4, 4))
def test_any_damage_to_the_bytes(at, removed, inserted, shift):
    body, header = framed(request_for(ROW), ROW.tobytes())
    assert_answered_or_refused(body[:at] + inserted + body[at + removed :], str(int(header) + shift))


@given(st.binary(max_size=60), st.none() | st.text(max_size=4) | st.integers(0, 60).map(str))
def test_any_body_under_any_header(body, header):
    assert_answered_or_refused(body, header)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"shape": [0, 3, 1, 2], "data": []}, "shape"),
        ({"shape": [-1, 3, 1, 2]}, "shape"),
        ({"shape": [True, 3, 1, 2]}, "whole number"),
        ({"shape": [10**15, 3, 1, 2]}, "4096 rows"),
        ({"datatype": "FP16"}, "FP32"),
        ({"data": ["1"] * 6}, "only numbers"),
        ({"data": [None] * 6}, "only numbers"),
        ({"data": [[1, 2], [3, 4, 5, 6]]}, "evenly nested"),
        ({"data": [1] * 5}, "takes 6 numbers"),
        ({"data": [1e39] * 6}, "too large"),
        ({"parameters": {"binary_data_size": 24}}, "0 bytes follow"),
        ({"parameters": {"shared_memory_region": "a"}}, "Shared memory"),
    ],
)
def test_wrong_inputs_are_refused_with_the_reason(change, reason):
    request = request_for(ROW, binary=False)
    request["inputs"][0] |= change
    with pytest.raises(RequestError, match=reason):
        tensors.parse(*framed(request), INFO)


def test_deep_nesting_is_refused():
    with pytest.raises(RequestError, match="not JSON"):
        tensors.parse(b"[" * 100_000 + b"]" * 100_000, None, INFO)


def test_rows_of_different_lengths_are_filled_with_zeros():
    inference = tensors.TensorRequest(ROW, (tensors.Output("scores", binary=False),))
    content, _ = tensors.encode(inference, [{"scores": np.ones(n, np.float32)} for n in (2, 0, 1)], INFO, "m")
    assert json.loads(content)["outputs"] == [
        {"name": "scores", "datatype": "FP32", "shape": [3, 2], "data": [1, 1, 0, 0, 1, 0]}
    ]


def test_nan_is_not_turned_into_null():
    inference = tensors.TensorRequest(ROW, (tensors.Output("logits", binary=False),))
    with pytest.raises(RequestError, match="NaN"):
        tensors.encode(inference, [{"logits": np.full(10, np.nan, np.float32)}], INFO, "m")
