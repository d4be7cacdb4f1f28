import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.support import read_labels, refusal
from torchcrate.builder.errors import InputError

NAMES = ("cat", "Möwe", "sea lion")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my läbels")

    def read(suffix, content):
        path = folder / f"labels.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(path)

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "cat\nMöwe\nsea lion"),
        ("txt", "\n cat \n\nMöwe\nsea lion\n\n\n"),
        ("txt", "0 cat\n1 Möwe\n2 sea lion\n"),
        ("txt", "0: cat\n2: sea lion\n1: Möwe\n"),
        ("txt", "0\tcat\n1\tMöwe\n2\tsea lion\n"),
        ("txt", "index,name\n0,cat\n1,Möwe\n2,sea lion\n"),
        ("txt", "cat,Möwe,sea lion\n"),
        ("txt", '["cat", "Möwe", "sea lion"]'),
        ("csv", "cat\nMöwe\nsea lion\n"),
        ("csv", 'Label\n"cat"\n"Möwe"\n"sea lion"\n'),
        ("csv", "cat,,\nMöwe,,\nsea lion,,\n,,\n"),
        ("csv", "cat;Möwe;sea lion\n"),
        ("csv", "2,sea lion\n0,cat\n1,Möwe\n"),
        ("csv", "cat,0\nsea lion,2\nMöwe,1\n"),
        ("csv", "sep=;\nid;name\n0;cat\n1;Möwe\n2;sea lion\n"),
        ("csv", "Nummer;Tier\n0;cat\n1;Möwe\n2;sea lion\n"),
        ("csv", "My classes,\n,\nindex,name\n0,cat\n1,Möwe\n2,sea lion\n"),
        ("csv", "# From the farm\ncat,0\nMöwe,1\nsea lion,2\n"),
        ("csv", ",label\n0,cat\n1,Möwe\n2,sea lion\n"),
        ("csv", ",0\n0,cat\n1,Möwe\n2,sea lion\n"),
        ("csv", ",id,name\n0,2,sea lion\n1,0,cat\n2,1,Möwe\n"),
        ("csv", "name,label\nsea lion,2\ncat,0\nMöwe,1\n"),
        ("csv", "class_id,label,name,count\n0.0,n01,cat,7\n1.0,n02,Möwe,9\n2.0,n03,sea lion,3\n"),
        ("tsv", "id\tname\n0\tcat\n1\tMöwe\n2\tsea lion\n"),
        ("json", '{"2": "sea lion", "0": "cat", "1": "Möwe"}'),
        ("json", '{"sea lion": 2, "cat": 0, "M\\u00f6we": 1}'),
        ("json", '{"sea lion": "2", "cat": "0", "Möwe": "1"}'),
        ("json", '{"model_type": "vit", "id2label": {"0": "cat", "1": "Möwe", "2": "sea lion"}}'),
        ("json", '[{"id": 1, "name": "Möwe"}, {"id": 0, "name": "cat"}, {"id": 2, "name": "sea lion"}]'),
        ("json", '{"0": ["n02123045", "cat"], "1": ["n02123046", "Möwe"], "2": ["n02123047", "sea lion"]}'),
    ],
)
def test_forms_in_each_encoding(read, suffix, text):
    assert read(suffix, text) == NAMES
    assert read(suffix, text.replace("\n", "\r\n").encode("utf-8-sig")) == NAMES
    assert read(suffix, text.replace("\n", "\r").encode("utf-16")) == NAMES


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        ("txt", "tench, Tinca tinca\ngoldfish\n", ("tench, Tinca tinca", "goldfish")),
        ("txt", "10 euro\n20 euro\n", ("10 euro", "20 euro")),
        ("txt", "0 fingers\n1 finger\n2 fingers\n", ("0 fingers", "1 finger", "2 fingers")),
        ("txt", "1 star\n2 stars\n3 stars\n", ("1 star", "2 stars", "3 stars")),
        ("txt", "grade 0\ngrade 1\n", ("grade 0", "grade 1")),
        ("txt", "0\n1\n2\n", ("0", "1", "2")),
        ("txt", "label\nbottle\n", ("label", "bottle")),
        ("txt", "crane\ncrane\n", ("crane", "crane")),
        ("csv", '0,"tench, Tinca tinca"\n1,goldfish\n', ("tench, Tinca tinca", "goldfish")),
        ("csv", "0;tench, Tinca tinca\n1;goldfish, gold\n", ("tench, Tinca tinca", "goldfish, gold")),
        ("csv", "index,name\n1,10\n0,50\n", ("50", "10")),
        ("csv", "0\n1\n2\n", ("0", "1", "2")),
        ("csv", "name,\n10,\n50,\n", ("10", "50")),
        ("json", '{"1": 0, "10": 1, "2": 2}', ("1", "10", "2")),
    ],
)
def test_names_that_look_like_something_else(read, suffix, text, names):
    assert read(suffix, text) == names


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        ("txt", "\n\n", "holds no names"),
        ("txt", "Möwe\n".encode("cp1252"), "UTF-8"),
        ("csv", "index,name\n", "holds no names"),
        ("csv", "0,\n1,\n2,\n", "missing or empty"),
        ("csv", "index\n0\n1\n", "missing or empty"),
        ("csv", "0,,70\n1,,90\n", "missing or empty"),
        ("csv", "id,count\n0,70\n1,90\n", "missing or empty"),
        ("csv", "id,name,count\n0,,70\n1,,90\n", "class 0 has no name"),
        ("csv", "1,cat\n2,dog\n", "ids run from 1 to 2"),
        ("csv", "0,cat\n0,dog\n", "both have the index 0"),
        ("csv", "0,cat\n1,\n2,dog\n", "class 1 has no name"),
        ("csv", "0,cat\n1,dog\nx,eel\n", "not a whole number"),
        ("csv", "cat,Katze\ndog,Hund\n", "which cell of line 1"),
        ("csv", "id,name\n0,tench, Tinca\n1,dog\n", "line 2 has more cells"),
        ("csv", '0,"cat\n1,dog\n', "unexpected end"),
        ("json", '["cat", "dog",]', "not valid JSON"),
        ("json", '{"0": "cat", "0": "dog"}', "comes twice"),
        ("json", '["cat", null]', "None is not a name"),
        ("json", '["cat", "\\ud800"]', "control character"),
        ("json", "7", "neither a list nor a map"),
    ],
)
def test_refusals_name_the_cause(read, suffix, content, words):
    assert words in refusal(read, suffix, content)


def test_the_separator_is_the_one_after_the_index(read):
    assert read("csv", "0,cat; tabby\n1,dog; pug\n") == ("cat; tabby", "dog; pug")


words = st.text("abcöß猫 ,;\"'-", min_size=1, max_size=8).map(lambda text: f"x{text}".strip())


@given(
    st.lists(words, min_size=2, max_size=6, unique=True), st.sampled_from(",;\t"), st.booleans(), st.randoms()
)
def test_what_libraries_write_is_read_back(read, names, delimiter, header, random):
    rows = list(enumerate(names))
    random.shuffle(rows)
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("index", "name")] * header + rows)
    assert read("csv", table.getvalue()) == tuple(names)
    for value in (names, dict(rows), {name: index for index, name in rows}):
        assert read("json", json.dumps(value)) == tuple(names)


pieces = st.sampled_from(
    [*'012,;\t|"\n\n\n []{}:#\x0c\u2028', "cat", "name", "id", "sep=", "null", '"a"', "1.0"]
)
values = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["0", "1", "id", "name", "labels"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(
    st.sampled_from(["txt", "csv", "json"]),
    st.lists(pieces).map("".join) | values.map(json.dumps) | st.binary(),
)
def test_any_file_gives_names_or_a_message(read, suffix, content):
    try:
        names = read(suffix, content)
    except InputError as error:
        assert "labels." in error.problem and error.remedy
    else:
        assert names and all(name and name == name.strip() and "\n" not in name for name in names)
