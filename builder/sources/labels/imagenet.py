"""ImageNet's folders are called by their WordNet synset, such as n01440764 for the tench."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from torchcrate.builder.sources.labels.names import loosely


@cache
def synsets() -> dict[str, str]:
    """The words for each of the 1000 classes, with commas between, in the usual order of the classes."""
    lines = Path(__file__).with_name("imagenet.tsv").read_text(encoding="utf-8").splitlines()
    return dict(line.split("\t") for line in lines if not line.startswith("#"))


def synset_classes(labels: Sequence[str]) -> dict[str, int]:
    """The index among `labels` of each synset that has exactly one.

    Names decide, so that a wrong label order shows. In a list that is plainly ImageNet's, the position
    settles a name that comes twice (crane) or that was reworded.
    """
    places = defaultdict(list)
    for index, label in enumerate(labels):
        places[loosely(label)].append(index)
    candidates = {}
    for synset, words in synsets().items():
        spellings = (synset, words, words.partition(",")[0])
        candidates[synset] = {index for name in spellings for index in places.get(loosely(name), ())}
    in_place = {index for index, found in enumerate(candidates.values()) if index in found}
    is_usual = len(labels) == len(candidates) < 2 * len(in_place)
    indices = {}
    for position, (synset, found) in enumerate(candidates.items()):
        if is_usual and (position in found or not found - in_place):
            indices[synset] = position
        elif len(found) == 1:
            indices[synset] = min(found)
    return indices
