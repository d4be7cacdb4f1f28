"""Self-checks a folder as an image would: with no package beyond those that `requires` names."""

import importlib.machinery
import importlib.metadata
import json
import sys
from dataclasses import asdict
from pathlib import Path

from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder

folder = ModelFolder.open(Path(sys.argv[1]))
always = {"torchcrate", "numpy", "orjson", "pillow", "typing_extensions"}
brought_along = {"sympy": ["mpmath"]}
present = always.union(folder.info.requires, *(brought_along.get(name, []) for name in folder.info.requires))
absent = {
    module
    for module, owners in importlib.metadata.packages_distributions().items()
    if not any(owner.lower() in present or owner.startswith("nvidia") for owner in owners)
}


class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        hidden = name in absent and name not in sys.stdlib_module_names
        return None if hidden else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
from torchcrate.serving.checks import selfcheck  # noqa: E402

model = runtimes.load(folder, "cpu")
for speed_up in model.speed_ups():
    model = speed_up.apply(model)
print(json.dumps(asdict(selfcheck.check(model, folder))))
