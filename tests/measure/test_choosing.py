import json
import shlex

import pytest

from torchcrate.builder.errors import StepError
from torchcrate.builder.measure import axes, tune, tune_output
from torchcrate.builder.measure.timing import Timing
from torchcrate.builder.measure.tune import Trial, Tuning
from torchcrate.builder.settings.resolve import resolve
from torchcrate.builder.workflows import report


def trial(batch_size, seconds, format="torchscript"):
    return Trial(format, "fp32", batch_size, Timing.of([seconds], batch_size))


TRIALS = [
    trial(1, 0.010),
    trial(8, 0.040),
    trial(16, 0.100),
    trial(64, 0.200),
    Trial("onnx", "bf16", 1, None, "no"),
]


@pytest.mark.parametrize(("limit_ms", "batch_size"), [(10, 1), (39, 1), (150, 8), (1000, 64)])
def test_the_highest_throughput_within_the_limit_wins(limit_ms, batch_size):
    trials, (best, _) = tune.choose(TRIALS, limit_ms, lambda trial: None)
    assert best.batch_size == batch_size
    for marked in trials[:4]:
        assert (marked.dropped == "over the latency limit") == (marked.timing.p99_ms > limit_ms)


def test_a_winner_that_fails_its_own_export_gives_way_to_the_next():
    def verify(trial):
        if trial.batch_size == 64:
            raise StepError("The saved file differs.")

    trials, (best, _) = tune.choose(TRIALS, 1000, verify)
    assert (best.batch_size, trials[3].dropped) == (8, "The saved file differs.")


def test_when_nothing_fits_the_lowest_latency_is_named():
    trials, winner = tune.choose(TRIALS, 5, lambda trial: None)
    assert winner is None
    assert "the lowest p99 is 10.00 ms" in tune.nothing_fits(Tuning("m", "224", "cpu", 5, trials)).problem


def test_a_value_in_the_file_limits_no_sweep_but_a_list_or_a_typed_value_does(tmp_path):
    file = tmp_path / "torchcrate.yaml"
    file.write_text("model: resnet18,resnet50\nbatch_size: 8\nprecision: [fp32, bf16]\n")
    variants = resolve(["model"], {"format": "export"}, {}, file)
    assert axes.chosen(variants, "batch_size") == ()
    assert axes.chosen(variants, "precision") == ("fp32", "bf16")
    assert axes.chosen(variants, "format") == ("export",)
    assert [v.model.model for v in axes.apart_from(variants, "precision")] == ["resnet18", "resnet50"]


def test_the_make_line_repeats_what_was_typed_and_replaces_the_swept_lists():
    flags = {"model": "my nets/a.py:make", "batch_size": "1,8"}
    line = report.make_command(
        "image", report.typed_values(resolve(["model"], flags, {}, None)[0], batch_size="8")
    )
    assert shlex.split(line) == ["make", "image", "MODEL=my nets/a.py:make", "BATCH_SIZE=8"]


def test_without_matplotlib_the_json_is_written_and_no_old_plot_stays(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tune_output.importlib.util, "find_spec", lambda name: None)
    folder = tmp_path / "m_tune_224"
    folder.mkdir()
    (folder / "tune.png").touch()
    earlier = {"max_latency_ms": 50, "trials": [], "json": "tune.json", "plot": "tune.png"}
    (folder / "tune.json").write_text(json.dumps(earlier))
    details = tune_output.write(Tuning("m", "224", "cpu", 50, TRIALS), tmp_path)
    assert json.loads((folder / "tune.json").read_text()) == details
    assert details["plot"] is None
    assert "torchcrate[plot]" in caplog.text
