import numpy as np
import pytest
from PIL import Image
from torch import nn

from tests.accuracy.sets import by_class, measured, refused, write

# Four stripes in each picture. The model answers with a stripe's colour.
ANSWERED = [[0, 0, 1, 2], [1, 1, 1, 0]]
WANTED = [[0, 1, 1, 2], [1, 1, 255, 0]]
IOU = {"red": 2 / 3, "green": 3 / 4, "blue": 1}


@pytest.fixture(scope="module")
def segmenter(exported):
    return exported(nn.Identity(), list(IOU), task="segmentation")


def stripes(values):
    return np.array([values], np.uint8).repeat(16, axis=1).repeat(20, axis=0)


def write_set(root, wanted=WANTED, mode="L", picture="images/{}.png", mask="masks/{}.png", answered=ANSWERED):
    for number, (colours, values) in enumerate(zip(answered, wanted, strict=True)):
        write(
            root / picture.format(number), Image.fromarray(255 * np.eye(3, dtype=np.uint8)[stripes(colours)])
        )
        labelled = Image.fromarray(stripes(values))
        if mode == "P":
            labelled.putpalette(bytes(range(256))[::-1] * 3)
        write(root / mask.format(number), labelled.convert(mode))
    return root


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"mode": "P", "mask": "annotations/{}.png"},
        {"mode": "RGB", "picture": "a.{}.png", "mask": "a.{}_mask.png"},
    ],
)
def test_a_worked_example(segmenter, tmp_path, layout):
    result = measured(segmenter, write_set(tmp_path, **layout))
    assert by_class(result) == pytest.approx(IOU)
    assert (result["metric"], result["accuracy"]) == ("mIoU", pytest.approx(sum(IOU.values()) / 3))


def test_values_are_matched_by_name(segmenter, tmp_path):
    write_set(tmp_path, [[3, 2, 2, 1], [2, 2, 0, 3]])
    assert "the value 3, which is none of the model's classes" in refused(segmenter, tmp_path)
    write(tmp_path / "classes.txt", "ignore\nblue\nGreen\nred\n")
    assert by_class(measured(segmenter, tmp_path)) == pytest.approx(IOU)
    write(tmp_path / "classes.txt", "ignore\nblue\ngren\nred\n")
    assert "Did you mean green?" in refused(segmenter, tmp_path)


def test_a_black_and_white_mask_needs_its_names(segmenter, tmp_path):
    write_set(tmp_path, [[0, 255, 255, 0]], answered=[[0, 0, 1, 0]])
    assert "If 255 is the object" in refused(segmenter, tmp_path)
    write(tmp_path / "_classes.csv", "Pixel Value, Class\n0, red\n255, green\n")
    assert by_class(measured(segmenter, tmp_path)) == pytest.approx({"red": 2 / 3, "green": 1 / 2})


def test_values_that_count_from_one(segmenter, tmp_path):
    write_set(tmp_path, [[1, 1, 2, 0]], answered=[[0, 0, 1, 1]])
    assert "count from 1" in refused(segmenter, tmp_path)


def test_doubts_about_masks(segmenter, tmp_path):
    mask = write_set(tmp_path) / "masks" / "1.png"
    write(mask, Image.new("L", (32, 10)))
    assert "is 64x20 pixels, and" in refused(segmenter, tmp_path)
    write(mask, Image.new("RGB", (64, 20), "red"))
    assert "has colours" in refused(segmenter, tmp_path)
    write(mask, "no picture")
    assert "not a readable PNG" in refused(segmenter, tmp_path)
    mask.unlink()
    assert "1.png has no mask" in refused(segmenter, tmp_path)
    write_set(tmp_path)
    write(tmp_path / "images" / "0.png", Image.new("RGB", (64, 20)), orientation=3)
    assert "EXIF orientation" in refused(segmenter, tmp_path)
