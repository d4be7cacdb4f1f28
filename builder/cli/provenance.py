"""In words, whether a model's recipe, task and labels were checked, given or assumed."""

from collections.abc import Mapping

_PARTS = ("recipe", "task", "labels", "hooks")


def describe_provenance(provenance: Mapping[str, str] | None, library: str | None) -> str:
    if not provenance:
        return "not recorded whether the recipe, task and labels were checked, given or assumed"
    words = {"checked": f"checked against {library}", "given": "given by the user"}
    groups: dict[str, list[str]] = {}
    for part in _PARTS:
        if part in provenance:
            groups.setdefault(provenance[part], []).append(part)
    return "; ".join(f"{_listed(parts)} {words.get(basis, basis)}" for basis, parts in groups.items())


def which_file(is_int8: bool) -> str:
    """The export's checks ran before an int8 model was quantised, so their lines must say so."""
    return "the fp32 file: " if is_int8 else ""


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
