import argparse
import collections
import datetime
import os
import pathlib
import runpy
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tests.models.tiny import classifier
from tests.sources.support import TINY, assert_same_weights, identity, loaded, notes, refusal
from torchcrate.builder.sources.checkpoint.fit import fit
from torchcrate.builder.sources.checkpoint.read import read_checkpoint

MODEL = f"{TINY}:classifier"
TRAINED = classifier(seed=7).state_dict()
AVERAGED = classifier(seed=8).state_dict()


def behind(prefix, state=TRAINED):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def saved(tmp_path):
    def saved(content, **options):
        # The name says nothing of the kind.
        torch.save(content, path := tmp_path / "my wéights.bin", **options)
        return path

    return saved


@pytest.mark.parametrize(
    "content",
    [
        TRAINED,
        behind("module."),
        behind("_orig_mod.module."),
        {key.replace("fc.", "fc._orig_mod."): value for key, value in TRAINED.items()},
        {"state_dict": behind("model._orig_mod."), "epoch": 3},
        {"model": behind("module."), "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
        {"run": {"anything": TRAINED}},
        {**TRAINED, "epoch": 3, "best": torch.tensor(0.9), "optimizer": {"a.b": torch.ones(1)}},
        [TRAINED, {"lr": 0.1}],
        {key: value for key, value in TRAINED.items() if "num_batches" not in key},
    ],
)
def test_layouts(saved, content):
    assert_same_weights(loaded(MODEL, checkpoint=saved(content)).module, TRAINED)


def test_safetensors_and_the_old_format(saved, tmp_path):
    save_file(behind("module."), path := tmp_path / "weights.pth")
    old = saved({"net": TRAINED, "args": argparse.Namespace(lr=1)}, _use_new_zipfile_serialization=False)
    models = [loaded(MODEL, checkpoint=file) for file in (path, old)]
    for model in models:
        assert_same_weights(model.module, TRAINED)
    assert models[0].weights == models[1].weights != loaded(MODEL).weights


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(saved, dtype):
    half = classifier(seed=7).to(dtype)
    model = loaded(MODEL, checkpoint=saved(half.state_dict()))
    assert_same_weights(model.module, half.float().state_dict())


def test_saved_on_a_gpu(saved, tmp_path):
    """A file differs from one that a GPU wrote only in the name of each storage's device."""
    with (
        zipfile.ZipFile(saved(TRAINED)) as original,
        zipfile.ZipFile(path := tmp_path / "gpu.pt", "w") as moved,
    ):
        for name in original.namelist():
            moved.writestr(name, original.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    assert_same_weights(loaded(MODEL, checkpoint=path).module, TRAINED)


def test_what_trainers_save_beside_the_weights(saved):
    metadata = {
        "args": argparse.Namespace(data=pathlib.Path("/data"), lr=0.1, milestones=range(3)),
        "best": np.float64(0.9),
        "confusion": np.eye(2),
        "rng": np.random.get_state(),
        "when": datetime.datetime.now(datetime.UTC),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2], maxlen=5),
        "torch": torch.__version__,
        "meta": {"dataset_meta": {"classes": tuple("abcdefghij")}},
    }
    model = loaded(MODEL, checkpoint=saved({"state_dict": TRAINED, **metadata}))
    assert_same_weights(model.module, TRAINED)
    assert model.labels == tuple("abcdefghij")


@pytest.mark.slow
def test_a_file_that_lightning_wrote(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, data, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = classifier(num_classes=3)
            self.loss = nn.CrossEntropyLoss(weight=torch.ones(3))

        def training_step(self, batch):
            self.log("loss", loss := self.loss(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)]

    task = Task(tmp_path, argparse.Namespace(lr=np.float32(0.1)))
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[keeper])
    trainer.fit(task, torch.utils.data.DataLoader([(torch.randn(3, 16, 16), 1)] * 4, batch_size=2))
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(keeper.best_model_path)
    model = loaded(MODEL, checkpoint=keeper.best_model_path)
    assert_same_weights(model.module, task.net.state_dict())
    assert "loss.weight" in notes(model) and "3 classes" in notes(model)


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("make", [os.mkdir, pathlib.Path.mkdir])
def test_code_runs_only_after_the_opt_in(saved, tmp_path, make):
    mark = tmp_path / "ran"
    path = saved({"model": TRAINED, "extra": Runs(make, (mark,))})
    assert "ALLOW_PICKLE=1" in refusal(loaded, MODEL, checkpoint=path)
    assert not mark.exists()
    assert_same_weights(loaded(MODEL, checkpoint=path, allow_pickle=True).module, TRAINED)
    assert mark.exists()


def test_a_whole_pickled_model(saved):
    path = saved(classifier(seed=7))
    assert "ALLOW_PICKLE=1" in refusal(loaded, MODEL, checkpoint=path)
    assert_same_weights(loaded(MODEL, checkpoint=path, allow_pickle=True).module, TRAINED)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"model_ema": behind("module.", AVERAGED), "model": TRAINED}, "model_ema.module"),
        ({"state_dict": behind("ema.", AVERAGED) | behind("net.")}, "state_dict.ema"),
        ({"state_dict": behind("ema.", AVERAGED) | TRAINED}, "state_dict.ema"),
    ],
)
def test_raw_and_averaged_weights(saved, content, key):
    path = saved(content)
    model = loaded(MODEL, checkpoint=path)
    assert_same_weights(model.module, TRAINED)
    assert "Took '" in notes(model) and f"CHECKPOINT_KEY={key}" in notes(model)
    for spelling in (key, next(part for part in key.split(".") if "ema" in part)):
        assert_same_weights(loaded(MODEL, checkpoint=path, checkpoint_key=spelling).module, AVERAGED)
    assert key in refusal(loaded, MODEL, checkpoint=path, checkpoint_key="best")


def test_faults_are_listed_together(saved):
    state = {**TRAINED, "conv.weight": torch.ones(8, 1, 3, 3), "extra.weight": torch.ones(1)}
    del state["norm.running_var"]
    message = refusal(loaded, MODEL, checkpoint=saved({"model": state}))
    assert "Missing: norm.running_var" in message
    assert "conv.weight is [8, 1, 3, 3] but needs [8, 3, 3, 3]" in message
    assert "Not in the model: extra.weight" in message


def test_a_class_count_that_was_given_is_not_overruled(saved):
    path = saved(classifier(num_classes=3).state_dict())
    assert loaded(MODEL, checkpoint=path).module.fc.out_features == 3
    assert "fc.bias is [3]" in refusal(loaded, MODEL, checkpoint=path, model_args={"num_classes": 4})


def test_tied_and_lazy_weights(tmp_path):
    def build(first):
        model = nn.Sequential(first, nn.Linear(2, 2), nn.Linear(2, 2))
        model[2].weight = model[1].weight
        return model

    save_model(trained := build(nn.Linear(5, 2)), str(path := tmp_path / "tied"))
    module, _ = fit(build(nn.LazyLinear(2)), read_checkpoint(path), None)
    assert_same_weights(module, trained.state_dict())


def test_files_without_these_weights(saved):
    assert "holds no weights" in refusal(loaded, MODEL, checkpoint=saved({"epoch": 1}))
    assert "It has head.w" in refusal(loaded, MODEL, checkpoint=saved({"head.w": torch.ones(1)}))


@pytest.mark.parametrize("kind", ["zip", "old", "safetensors"])
def test_files_cut_short(saved, kind):
    path = saved(TRAINED, _use_new_zipfile_serialization=kind == "zip")
    if kind == "safetensors":
        save_file(TRAINED, path)
    whole = path.read_bytes()
    for length in (0, 20, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        message = refusal(loaded, MODEL, checkpoint=path)
        assert "cut short" in message or "damaged" in message


def test_the_identity_follows_the_content(saved, tmp_path):
    first = identity(MODEL, checkpoint=(path := saved(TRAINED)))
    assert identity(MODEL, checkpoint=path.rename(tmp_path / "moved")) == first
    assert identity(MODEL, checkpoint=saved(AVERAGED)) != first


def test_a_model_that_a_script_pickled_with_its_own_class(tmp_path):
    (script := tmp_path / "trains_itself.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def __init__(self): super().__init__(3, 2, 1)\n"
        "if __name__ == '__main__':\n"
        "    torch.nn.init.constant_((net := Net()).bias, 7)\n"
        "    torch.save(net, __file__ + '.pt')\n"
    )
    runpy.run_path(str(script), run_name="__main__")
    model = loaded(f"{script}:Net", checkpoint=f"{script}.pt", allow_pickle=True)
    assert model.module.bias.tolist() == [7, 7]
