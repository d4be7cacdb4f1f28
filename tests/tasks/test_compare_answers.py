import numpy as np
import pytest
import torch
from PIL import Image

from tests.tasks.answers import ask, info_of
from torchcrate.serving import tasks
from torchcrate.serving.tasks import image, masks

LABELS = ("ground", "cat", "dog")


def differs(task, actual, expected, labels=LABELS, **settings):
    return tasks.named(task).compare_answers(actual, expected, info_of(task, labels=labels, **settings))


def scored(scores, labels=LABELS):
    return {"predictions": [{"index": i, "label": labels[i], "score": s} for i, s in enumerate(scores)]}


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_scores_are_told_from_names(task):
    right = scored([0.1, 0.7, 0.2])
    assert differs(task, scored([0.104, 0.696, 0.2]), right) is None
    assert "another activation" in differs(task, scored([0.5, 0.87, 0.67]), right)
    assert "classes differ in their order" in differs(task, scored([0.7, 0.1, 0.2]), right)
    swapped = scored([0.1, 0.7, 0.2], ("ground", "dog", "cat"))
    assert "class 1 is 'dog' instead of 'cat'" in differs(task, swapped, right)
    assert differs(task, swapped, right, labels=None) is None
    assert differs(task, scored([0.12, 0.68, 0.2]), right).startswith("the scores differ")
    assert differs(task, scored([0.12, 0.68, 0.2]), right, precision="fp16") is None


def test_low_scores_are_compared_more_closely():
    assert differs("classification", scored([0.001, 0.002, 0.004]), scored([0.002, 0.002, 0.003]))


def test_vectors_differ_in_direction_or_length():
    def vector(*values):
        return differs("embedding", {"embedding": values}, {"embedding": [3, 4]})

    assert vector(3.01, 4) is None
    assert "cosine is 0.96" in vector(4, 3)
    assert "cosine is 0.00" in vector(0, 0)
    assert "normalised" in vector(0.6, 0.8)
    assert "3 values instead of 2" in vector(3, 4, 0)


def test_raw_outputs_are_compared_by_name():
    right = {"outputs": {"a": [1.0, 2.0]}}
    assert differs("raw", {"outputs": {"a": [1.001, 2.0]}}, right) is None
    assert "'a'" in differs("raw", {"outputs": {"a": [2.0, 1.0]}}, right)


def found(*rows, labels=LABELS):
    items = [{"index": i, "label": labels[i], "score": score, "box": list(box)} for i, score, box in rows]
    return {"size": [100, 200], "detections": items}


CAT, DOG = (1, 0.9, (10, 10, 60, 50)), (2, 0.3, (100, 20, 200, 90))


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (found(DOG, (1, 0.895, (11, 9, 60, 51))), None),
        (found(CAT, DOG, (1, 0.055, (0, 0, 30, 30))), None),
        (found(CAT, (2, 0.3, (100, 20, 230, 90))), None),
        (found(DOG, (1, 0.7, CAT[2])), "the scores differ"),
        (found(DOG, (1, 0.9, (10, 15, 60, 55))), "the boxes differ"),
        (found(DOG, (2, *CAT[1:])), "has class 2 instead of 1"),
        (found(CAT, DOG, labels=("ground", "dog", "cat")), "the class names differ"),
        (found(CAT), "is missing"),
        (found(), "is missing"),
        (found(CAT, DOG, CAT), "should not be there"),
    ],
)
def test_detections(actual, words):
    said = differs("detection", actual, found(CAT, DOG))
    assert words in said if words else said is None


def test_full_lists_may_end_at_different_places():
    rows = [(1, 0.9 - at / 200, (at, 0, at + 9, 50)) for at in range(150)]
    assert differs("detection", found(*rows), found(*rows[:100])) is None
    assert differs("detection", found(*rows), found(*rows[:50]))


def test_an_objects_mask_is_compared():
    def masked(inside):
        answer = found(CAT)
        answer["detections"][0]["mask"] = {"box": CAT[2], "png": masks.encoded(Image.fromarray(inside))}
        return answer

    x = np.arange(50) + np.zeros((40, 1))
    assert differs("detection", masked(x < 25), masked(x < 26)) is None
    assert "the masks differ" in differs("detection", masked(x < 25), masked(x < 40))


def test_rounding_may_give_a_thin_mask_a_further_column():
    def masked(left, columns):
        answer = found((1, 0.9, (left, 10, 13, 50)))
        png = masks.encoded(Image.fromarray(np.tile(columns, (40, 1))))
        answer["detections"][0]["mask"] = {"box": [int(left), 10, 13, 50], "png": png}
        return answer

    ours = masked(10, [False, False, False])
    assert differs("detection", ours, masked(9.999, [True, False, False, False])) is None
    assert "the masks differ" in differs("detection", ours, masked(9.999, [True, True, True, True]))


def test_a_masks_edge_may_move_by_a_pixel_of_the_input():
    def enlarged(scores, size):
        return torch.nn.functional.interpolate(scores, size, mode="bilinear")

    scores = enlarged(torch.randn(1, 3, 4, 6, generator=torch.Generator().manual_seed(0)), (32, 48))
    mask = Image.fromarray(enlarged(scores, (70, 150))[0].argmax(0).byte().numpy())
    classes = [{"index": index, "label": label} for index, label in enumerate(LABELS)]
    right = {"size": [70, 150], "mask": masks.encoded(mask), "classes": classes}

    def segmented(scores, labels=LABELS):
        return differs("segmentation", ask("segmentation", lambda _: scores.numpy(), labels=labels), right)

    assert segmented(scores[0]) is None
    for wrong in (scores[0].roll(3, 2), scores[0].flip(2), scores[0].flip(0)):
        assert "the masks differ" in segmented(wrong)
    assert "the class names differ" in segmented(scores[0], LABELS[::-1])


def test_pixels_are_compared_in_the_models_units():
    depth = np.linspace(2, 9, 600).reshape(20, 30)
    right = image.of_values(depth)
    assert differs("image", image.of_values(depth + 0.01), right) is None
    for wrong in (2 * depth, depth[::-1]):
        assert "the pixels differ" in differs("image", image.of_values(wrong), right)
    assert "the sizes differ" in differs("image", image.of_values(depth.T), right)
    red, blue = (image.of_picture(Image.new("RGB", (30, 20), colour)) for colour in ("red", "blue"))
    assert differs("image", red, red) is None
    assert "the pixels differ" in differs("image", red, blue)
