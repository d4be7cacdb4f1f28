"""torch.export archives (.pt2)."""

import warnings
import zipfile

import torch
from torch.export.passes import move_to_device_pass

from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.pytorch.model import CHANNELS_LAST, DTYPES, TorchModel, set_up


def load(folder: ModelFolder, device: str, threads: int | None) -> TorchModel:
    info = folder.info
    set_up(info, threads)
    zipfile.ZipFile(folder.model_file).close()  # for a file cut short, torch would log a traceback first
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.load(folder.model_file)
        if device != "cpu":
            program = move_to_device_pass(program, "cuda:0")
        module = program.module()
    task, dtype = tasks.named(info.task), DTYPES[info.precision]
    return TorchModel(module, device, task, dtype, offered=(CHANNELS_LAST,), recipe=info.recipe)
