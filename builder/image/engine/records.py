"""Which images and tags torchcrate made. Labels cannot tell: users' own images inherit them."""

from torchcrate.builder import cache

KIND = "images"


def add(image_id: str, tag: str | None = None) -> None:
    key = cache.key_of(image_id)
    with cache.locked("records"):
        known = cache.recall(KIND, key)
        tags = sorted({*(known["tags"] if known else []), *([tag] if tag else [])})
        cache.remember(KIND, key, {"id": image_id, "tags": tags})


def made() -> dict[str, list[str]]:
    """The tags that each image was given, by its ID."""
    found = (cache.recall(KIND, file.stem) for file in (cache.root() / KIND).glob("*.json"))
    return {record["id"]: record["tags"] for record in found if record}
