import json

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

from tests.accuracy.sets import by_class, measured, refused, with_labels, write
from torchcrate.builder.errors import StepError
from torchcrate.builder.export import accuracy

LABELS = ("background", "red", "green", "blue")
WIDTH, HEIGHT = 64, 48
# Each picture's patches: the channel, its brightness, and left, top, width and height.
DRAWN = [
    [("red", 250, (4, 4, 20, 16)), ("green", 200, (32, 20, 24, 20))],
    [("red", 150, (10, 8, 40, 30))],
    [("green", 240, (8, 8, 16, 16)), ("blue", 220, (40, 4, 12, 12))],
    [("red", 180, (20, 20, 20, 20))],
]
# One box is exact, two are a little off, one is missed, and the last picture has none.
WANTED = [
    [("red", (4, 4, 20, 16)), ("green", (35, 20, 24, 20))],
    [("red", (10, 8, 40, 25)), ("green", (0, 40, 8, 8))],
    [("green", (8, 8, 16, 16))],
    [],
]
IDS = {"green": 1, "red": 7, "blue": 9}  # not the model's


class Patches(nn.Module):
    """Finds the box around the bright pixels of each channel, and scores it by their brightness."""

    def forward(self, x):
        found: list[dict[str, torch.Tensor]] = []
        for planes in x:
            best = planes.amax((1, 2))
            bright = (planes > best[:, None, None] / 2).float()
            rows, columns = bright.amax(2), bright.amax(1)
            left, top = columns.argmax(1), rows.argmax(1)
            boxes = torch.stack([left, top, left + columns.sum(1), top + rows.sum(1)], 1)
            found.append({"boxes": boxes, "labels": torch.arange(1, 4, device=x.device), "scores": best})
        return found


@pytest.fixture(scope="module")
def detector(exported):
    return exported(Patches(), LABELS)


def write_pictures(folder):
    for number, patches in enumerate(DRAWN):
        picture = Image.new("RGB", (WIDTH, HEIGHT))
        for name, level, (left, top, width, height) in patches:
            colour = tuple(level * (name == each) for each in LABELS[1:])
            picture.paste(colour, (left, top, left + width, top + height))
        write(folder / f"{number}.png", picture)


def coco_data():
    boxes = [(image, *each) for image, wanted in enumerate(WANTED) for each in wanted]
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": WIDTH, "height": HEIGHT} for n in range(4)],
        "categories": [{"id": 0, "name": "project"}, *({"id": i, "name": n.title()} for n, i in IDS.items())],
        "annotations": [
            {"id": n, "image_id": image, "category_id": IDS[name], "bbox": box, "area": 1, "iscrowd": 0}
            for n, (image, name, box) in enumerate(boxes, 1)
        ],
    }


def write_coco(root, data=None):
    write_pictures(root)
    return write(root / "_annotations.coco.json", json.dumps(data or coco_data()))


def by_pycocotools(data):
    wanted = COCO()
    wanted.dataset = json.loads(json.dumps(data))
    wanted.createIndex()
    found = [
        {"image_id": image, "category_id": IDS[name], "bbox": list(box), "score": level / 255}
        for image, patches in enumerate(DRAWN)
        for name, level, box in patches
    ]
    scoring = COCOeval(wanted, wanted.loadRes(found), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert 0.3 < scoring.stats[0] < scoring.stats[1] < 1
    return pytest.approx(tuple(scoring.stats[:2]))


def write_yolo(images, labels, polygons=False):
    write_pictures(images)
    for number, wanted in enumerate(WANTED[:3]):
        lines = []
        for name, (left, top, width, height) in wanted:
            x, y, w, h = left / WIDTH, top / HEIGHT, width / WIDTH, height / HEIGHT
            values = (x, y, x + w, y, x, y + h) if polygons else (x + w / 2, y + h / 2, w, h)
            lines.append(" ".join(map(str, (("green", "red").index(name), *values))))
        write(labels / f"{number}.txt", "\n".join(lines))


def figures(result):
    return result["accuracy"], result["map50"]


@pytest.mark.parametrize(
    ("pictures", "file", "given"),
    [
        ("valid", "valid/_annotations.coco.json", ""),
        ("valid", "valid/_annotations.coco.json", "valid"),
        ("val2017", "annotations/instances_val2017.json", ""),
        ("images/default", "annotations/instances_default.json", "annotations/instances_default.json"),
    ],
)
def test_coco_layouts(detector, tmp_path, pictures, file, given):
    write_pictures(tmp_path / pictures)
    write(tmp_path / file, json.dumps(coco_data()))
    write(tmp_path / "annotations" / "instances_train2017.json", "{}")
    result = measured(detector, tmp_path / given)
    assert figures(result) == by_pycocotools(coco_data())
    assert (result["metric"], result["total"], set(by_class(result))) == ("mAP", 4, {"red", "green"})


def test_a_crowd_is_neither_found_nor_missed(detector, tmp_path):
    data = coco_data()
    crowd = {"id": 9, "image_id": 3, "category_id": 7, "bbox": (0, 0, 60, 44), "area": 1, "iscrowd": 1}
    data["annotations"].append(crowd)
    assert figures(measured(detector, write_coco(tmp_path, data))) == by_pycocotools(data)


@pytest.mark.parametrize(
    ("images", "file", "text", "given"),
    [
        ("valid/images", "data.yaml", "val: ../valid/images\nnames: ['green', 'red']", ""),
        ("valid/images", "data.yaml", "names: ['green', 'red']", "valid"),
        ("images/val", "a.yaml", "path: ../gone\nval: images/val\nnames: {0: green, 1: red}", "a.yaml"),
        ("images/val", "a.yaml", "val: [list.txt]\nnames: {0: green, 1: red}", "a.yaml"),
        ("images/val", "a.yaml", "names: {0: green, 1: red}", "images/val"),
        ("images", "classes.txt", "green\nred\n", ""),
    ],
)
def test_yolo_layouts(detector, tmp_path, images, file, text, given):
    write_yolo(tmp_path / images, tmp_path / images.replace("images", "labels"), polygons=given == "valid")
    write(tmp_path / file, text)
    write(tmp_path / "list.txt", "".join(f"./{images}/{number}.png\n" for number in range(4)))
    assert figures(measured(detector, tmp_path / given)) == by_pycocotools(coco_data())


def test_swapped_classes_fail_the_gate(detector, tmp_path):
    file = write_coco(tmp_path)
    assert measured(detector, file, min_accuracy=0.3)["minimum"] == 0.3
    write(file, file.read_text().replace("Red", "*").replace("Green", "Red").replace("*", "Green"))
    assert "(mAP on 4 pictures), below MIN_ACCURACY" in refused(detector, file, StepError, min_accuracy=0.3)


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("annotations", {"category_id": 2}, "category_id 2, which its categories lack"),
        ("annotations", {"image_id": 17}, "image_id 17"),
        ("annotations", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "in pixels"),
        ("annotations", {"bbox": [40, 30, 60, 46]}, "left, top, width and height"),
        ("annotations", {"bbox": None}, "annotations.1.bbox"),
        ("categories", {"name": "gren"}, "Did you mean green?"),
        ("images", {"width": 128, "height": 96}, "is 64x48 pixels, and"),
        ("images", {"file_name": "gone.png"}, "1 of the 4 pictures"),
    ],
)
def test_doubts_about_coco_labels(detector, tmp_path, part, change, words):
    data = coco_data()
    data[part][1].update(change)
    assert words in refused(detector, write_coco(tmp_path, data))


def test_the_models_classes_need_their_names(detector, tmp_path):
    assert "Set LABELS" in refused(with_labels(detector, None), write_coco(tmp_path))
    assert "finds the class 3" in refused(with_labels(detector, LABELS[:3]), tmp_path)


def test_a_turned_picture_counts_only_if_its_labels_show_the_turn(detector, tmp_path):
    write_coco(tmp_path)
    upright = Image.open(tmp_path / "0.png").copy()
    write(tmp_path / "0.png", upright.rotate(90, expand=True), orientation=6)
    assert figures(measured(detector, tmp_path)) == by_pycocotools(coco_data())
    for orientation in (3, 6):
        write(tmp_path / "0.png", upright, orientation)
        assert "EXIF orientation" in refused(detector, tmp_path)


def test_doubts_about_yolo_labels(detector, tmp_path):
    write_pictures(tmp_path / "images")
    assert "no labels for a detector" in refused(detector, tmp_path)
    write(tmp_path / "data.yaml", "val: images\nnames: [green, red]")
    assert "no labelled box" in refused(detector, tmp_path)
    for line in ("0 20 20 10 10", "0 .5 .5 .2 .2 .9", "red .5 .5 .2 .2", "0 nan .5 .2 .2"):
        write(tmp_path / "labels" / "0.txt", line)
        assert "not a YOLO label" in refused(detector, tmp_path)
    write(tmp_path / "labels" / "0.txt", "2 .5 .5 .2 .2")
    assert "has the class 2" in refused(detector, tmp_path)
    write(tmp_path / "labels" / "0.txt", "1 .5 .5 .2 .2")
    write(tmp_path / "images" / "0.png", Image.new("RGB", (8, 4)), orientation=6)
    assert "EXIF orientation" in refused(detector, tmp_path)
    (tmp_path / "data.yaml").unlink()
    assert "only class numbers" in refused(detector, tmp_path)


@pytest.mark.parametrize(
    "value",
    [
        "[&a0 x, " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(8)) + "]",
        "[" * 2000 + "]" * 2000,
    ],
    ids=["aliases", "depth"],
)
def test_an_endless_data_yaml(detector, tmp_path, value):
    write(tmp_path / "data.yaml", f"val: images\nnames: [green, red]\npath: {value}")
    assert "too large or too deep" in refused(detector, tmp_path)


def test_a_missing_library_is_named(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "find_spec", lambda name: None)
    assert "torchcrate[accuracy]" in refused(detector, write_coco(tmp_path))
