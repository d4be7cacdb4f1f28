"""examples/indexed-job.yaml on a real node."""

import json
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from tests.kubernetes.namespace import eventually
from tests.support import REPOSITORY

pytestmark = pytest.mark.cluster

EXAMPLE = REPOSITORY / "examples" / "indexed-job.yaml"


@pytest.fixture
def volumes(throwaway, namespace):
    """A folder of the node behind each of the example's claims."""
    with tempfile.TemporaryDirectory() as top:
        for claim in ("pictures", "answers"):
            (folder := Path(top, claim)).mkdir()
            folder.chmod(0o777)
            name, size = f"{namespace.name}-{claim}", {"storage": "1Gi"}
            both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
            for kind, called, spec in (
                ("PersistentVolume", name, {"capacity": size, "hostPath": {"path": str(folder)}}),
                ("PersistentVolumeClaim", claim, {"volumeName": name, "resources": {"requests": size}}),
            ):
                item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": called}, "spec": both | spec}
                namespace.kubectl("create", "--filename=-", stdin=json.dumps(item))
        yield Path(top, "pictures"), Path(top, "answers")


def test_every_picture_is_answered_exactly_once(namespace, volumes, tiny):
    pictures, answers = volumes
    names = [f"day {number % 3}/{number}.PNG" for number in range(40)]
    for number, name in enumerate(names):
        (pictures / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 30), (6 * number, 90, 255 - 6 * number)).save(pictures / name)
        (pictures / name).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    (pictures / "damaged.jpg").write_text("no picture")

    text = EXAMPLE.read_text().replace("registry.example.com/team/model:tag", tiny)
    namespace.kubectl("apply", "--filename=-", stdin=text)

    def ended():
        status = namespace.get("job", "predict")["status"]
        return {"Complete", "Failed"} & {item["type"] for item in status.get("conditions", [])} and status

    status = eventually(ended)
    logs = namespace.kubectl("logs", "--selector=batch.kubernetes.io/job-name=predict", "--tail=-1")
    shards = {
        file.stem: [json.loads(line) for line in file.read_text().splitlines()] for file in answers.iterdir()
    }
    assert sorted(shards) == ["0", "1", "2", "3"] and all(shards.values()), logs
    answered = [line["picture"] for lines in shards.values() for line in lines if line.get("predictions")]
    assert sorted(answered) == sorted(f"/pictures/{name}" for name in names), logs
    # The damaged file fails its own shard, which answers the rest and is not tried again.
    failed = [(index, line["picture"]) for index in shards for line in shards[index] if "error" in line]
    assert failed == [(status["failedIndexes"], "/pictures/damaged.jpg")]
    assert (status["succeeded"], status["failed"]) == (3, 1)
    assert all(f"Shard {index} of 4: " in logs for index in shards)
