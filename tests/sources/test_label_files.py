"""Label files as data sets and annotation tools write them."""

import json
import random

import pytest
from torchvision.models import ResNet50_Weights

from tests.sources.support import read_labels, refusal
from torchcrate.builder.sources.labels.imagenet import synset_classes, synsets
from torchcrate.builder.sources.labels.order import Classes, names_for

NAMES = ("cat", "Möwe", "sea lion")
TWELVE = ("lark", "ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi")
IMAGENET = ResNet50_Weights.IMAGENET1K_V1.meta["categories"]
CVAT = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version><meta><task><name>farm</name><labels>
<label><name>cat</name><attributes><attribute><name>age</name></attribute></attributes></label>
<label><name>Möwe</name></label><label><name>sea lion</name></label>
<label><name>nose</name><parent>cat</parent></label>
</labels></task></meta><image name="a.jpg"/></annotations>"""
LABEL_MAP = r"""# A comment with a { in it
item { name: "/m/01" id: 1 display_name: "cat" keypoints { id: 0 label: "nose" } }
item {
  id: 3
  name: 'sea lion'
}
item { id: 2, name: "M\303\266we" }"""


@pytest.fixture
def file(tmp_path):
    def file(suffix, text):
        (path := tmp_path / f"labels.{suffix}").write_text(text, encoding="utf-8")
        return path

    return file


def coco(ids):
    categories = [{"supercategory": "animal", "id": i, "name": n} for i, n in zip(ids, NAMES, strict=True)]
    return json.dumps({"images": [{"id": 7}], "annotations": [], "categories": categories})


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "train: a\nval: b\nnc: 3\nnames: ['cat', 'Möwe', 'sea lion']\n"),
        (
            "yml",
            "path: ../farm # the root\nnames:\n  0: cat\n  2: sea lion\n  1: Möwe\ndownload: |\n  a: b\n",
        ),
        ("yaml", "- cat\n- Möwe\n- sea lion\n"),
        ("txt", "train: a\nval: b\nnames: [cat, Möwe, sea lion]\n"),
        ("txt", "{0: 'cat',\n 1: 'Möwe',\n 2: \"sea lion\"}"),
        ("txt", "1 cat\n2 Möwe\n3 sea lion\n"),
        ("txt", "id name\n1 cat\n2 Möwe\n3 sea lion\n"),
        ("txt", "Möwe 1\ncat 0\nsea lion 2\n"),
        ("txt", "Möwe: 1\ncat: 0\nsea lion: 2\n"),
        ("txt", "# The farm\ncat\nMöwe\nsea lion\n"),
        ("txt", "'cat',\n'Möwe',\n'sea lion'\n"),
        ("txt", "__ignore__\ncat\nMöwe\nsea lion\n"),
        ("txt", "# label:color_rgb:parts:actions\ncat:0,0,0::\nMöwe:128,0,0::\nsea lion:1,2,3:head,fin:\n"),
        ("txt", "64 128 64\tcat\n0 0 0\t\tMöwe\n1 2 3 sea lion\n"),
        ("txt", "n01000001 cat\nn01000002 Möwe\nn01000003 sea lion\n"),
        ("txt", "Idx\tRatio\tTrain\tName\n1\t0.15\t116\tcat\n2\t0.1\t60\tMöwe\n3\t0.08\t82\tsea lion\n"),
        ("csv", "name,r,g,b\ncat,2,0,0\nMöwe,0,9,9\nsea lion,1,1,1\n"),
        ("csv", "n01000001,cat\nn01000002,Möwe\nn01000003,sea lion\n"),
        ("json", coco([1, 2, 3])),
        ("json", '{"features": {"label": {"names": ["cat", "Möwe", "sea lion"], "_type": "ClassLabel"}}}'),
        ("json", '{"architecture": "resnet18", "label_names": ["cat", "Möwe", "sea lion"]}'),
        ("json", '{"object_type_names": ["cat", "Möwe", "sea lion"]}'),
        ("pbtxt", LABEL_MAP),
        ("xml", CVAT),
        (
            "xml",
            '<View><Label value="cat"/><Label value="Möwe"/><Label value="sea lion"/></View>',
        ),
    ],
)
def test_forms(file, suffix, text):
    assert names_for(file(suffix, text), Classes(3), []) == NAMES


def test_yaml_keeps_names_as_text(file):
    assert read_labels(file("yaml", "names: [no, on, 010, null, 1.10]")) == (
        "no",
        "on",
        "010",
        "null",
        "1.10",
    )


def test_names_with_a_colon_are_not_settings(file):
    assert read_labels(file("txt", "colour: red\ncolour: blue\n")) == ("colour: red", "colour: blue")


@pytest.mark.parametrize(
    ("suffix", "text", "words"),
    [
        ("yaml", "train: a\nval: b\nnc: 3\n", "no list of classes"),
        ("yaml", "nc: 4\nnames: [a, b, c]\n", "nc: 4, and lists 3"),
        ("yaml", "names: [a, b\n", "not valid YAML"),
        ("yaml", "names: &a [*a]\n", "aliases"),
        ("yaml", "names: {0: a, 0: b}\n", "comes twice"),
        ("txt", "classes = 3\ntrain = a.txt\nnames = obj.names\n", "are settings"),
        ("txt", "a/1.jpg 0\na/2.jpg 1\nb/3.jpg 2\n", "lists pictures"),
        ("csv", "file,label\n1.png,cat\n2.png,dog\n3.png,eel\n", "lists pictures"),
        ("txt", "0 0.5 0.5 0.1 0.1\n1 0.2 0.2 0.1 0.1\n2 0.7 0.2 0.1 0.1\n", "rows of numbers"),
        ("txt", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        ("txt", "<!DOCTYPE html>\n<html>\n</html>", "web page"),
        ("txt", "n02119789 1 kit_fox\nn02100735 2 English_setter\nn02110185 3 husky\n", "sorted order"),
        ("csv", "name,id,trainId\nroad,0,2\ncar,1,0\nsky,2,1\n", "two kinds of id"),
        ("py", "CLASSES = (\n'cat',\n)", ".py file"),
        ("xml", "<annotation><object><name>cat</name></object></annotation>", "no single list"),
        ("pbtxt", "item { id: 1 name: 'cat'", "pair up"),
        ("json", coco([1, 2, 4]), "with gaps"),
    ],
)
def test_refusals(file, suffix, text, words):
    assert words in refusal(names_for, file(suffix, text), Classes(3), [])


def test_ids_of_a_detection_data_set(file):
    path = file("json", coco([1, 2, 4]))
    assert names_for(path, Classes(5, True, True), []) == ("background", "cat", "Möwe", "N/A", "sea lion")
    assert names_for(path, Classes(3, True), []) == NAMES
    # One more output than names could be a background at either end.
    assert "the model has 4 classes" in refusal(names_for, path, Classes(4, True), [])
    assert "0 is the background" in refusal(names_for, path, Classes(3, True, True), [])
    assert "does not say how many" in refusal(names_for, path, Classes(None, True), [])


def test_names_by_folders_that_count_from_one(file):
    path = file("json", json.dumps(dict(enumerate(TWELVE, 1))))
    folders = tuple(sorted(map(str, range(1, 13))))
    assert names_for(path, Classes(12, trained=folders), [])[:5] == ("lark", "ibis", "jay", "kiwi", "ant")
    assert "(1, 10, 11, 2)" in refusal(names_for, path, Classes(12), [])


def test_names_by_folders_that_count_from_zero(file):
    folders = tuple(sorted(map(str, range(12))))
    classes, right = Classes(12, trained=folders), tuple(TWELVE[int(folder)] for folder in folders)
    for unclear in (dict(enumerate(TWELVE)), TWELVE):
        assert "folder,name" in refusal(names_for, file("json", json.dumps(unclear)), classes, [])
    table = "folder,name\n" + "".join(f"{index},{name}\n" for index, name in enumerate(TWELVE))
    assert names_for(file("csv", table), classes, []) == right
    assert names_for(file("json", json.dumps({"id2label": dict(enumerate(right))})), classes, []) == right


def test_labels_may_rename_a_checkpoints_classes_but_not_move_them(file):
    classes = Classes(3, trained=("cat", "gull", "sea_lion"))
    assert names_for(file("txt", "\n".join(NAMES)), classes, []) == NAMES
    assert "has it as class 2" in refusal(names_for, file("txt", "Sea lion\nMöwe\nKatze"), classes, [])


def test_synsets(file):
    assert names_for(file("txt", "n01440764\nn01443537\n"), Classes(2), []) == ("tench", "goldfish")
    words = file("txt", "n03000684\tchain saw, chainsaw\nn00001740\tentity\nn01440764\ttench, Tinca tinca\n")
    classes = Classes(2, trained=("n01440764", "n03000684"))
    assert names_for(words, classes, []) == ("tench, Tinca tinca", "chain saw, chainsaw")


def test_synset_folders_find_their_class():
    from timm.data import ImageNetInfo

    order = ImageNetInfo().label_names()
    for labels in (IMAGENET, order, list(synsets().values())):
        assert synset_classes(labels) == {synset: index for index, synset in enumerate(order)}
    assert synset_classes(["chain_saw", "Tench", "other"]) == {"n03000684": 0, "n01440764": 1}


def test_synset_folders_follow_the_names_and_so_show_a_wrong_order():
    swapped = [IMAGENET[1], IMAGENET[0], *IMAGENET[2:]]
    assert synset_classes(swapped)["n01440764"] == 1
    shuffled = random.Random(0).sample(IMAGENET, 1000)
    assert synset_classes(shuffled)["n01440764"] == shuffled.index("tench")
