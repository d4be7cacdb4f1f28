"""Writing `torchcrate.lock`."""

from collections.abc import Sequence

from torchcrate.builder import ownership, progress
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.image import build
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.lockfile import Lock, base_key
from torchcrate.builder.image.wheels import requirements, resolution, user_packages
from torchcrate.builder.settings import Settings
from torchcrate.builder.sources import hub
from torchcrate.builder.workflows.export import inputs_of, user_packages_for
from torchcrate.builder.workflows.image import check_image_settings


def lock(variants: Sequence[Settings]) -> Lock:
    """Add what these variants need to the lock file. Their old pins stay, unless REFRESH is set."""
    path, refresh = variants[0].output.lock_file, variants[0].image.refresh
    for settings in variants:
        inputs = {name: file for name, file in inputs_of(settings).items() if name != "LOCK_FILE"}
        ownership.refuse_inputs([path], inputs, "LOCK_FILE")
    old = Lock.read(path) or Lock()
    new = Lock() if refresh else old
    if refresh:
        hub.forget_revisions()
    for settings in variants:
        check_image_settings(settings)
        folder = export_model(settings.model, new.weights, user_packages_for(settings, new)).folder
        new.weights.update(hub.pin_of(folder.info.weights.source))
        engine = connect()
        image = build.under_lock(folder, settings.image, old)
        key = base_key(image.base)
        if key not in new.bases:
            selection.look_up_again(engine, image.base)
        new.bases[key] = choice = selection.choose(engine, image.base, new.bases.get(key), refresh)
        if not choice.digest:
            progress.warn(
                "The base %s is in no registry: other machines can check it, but not fetch it. "
                "To share it, push it and set BASE_IMAGE.",
                choice.name,
            )
        stage = build.base_stage(engine, build.render(folder, image, choice, engine), image)
        needs = build.needs_of(folder, image, stage.python)
        if (runtime := str(needs.runtime)) not in new.runtimes:
            new.runtimes[runtime] = resolution.resolve(needs.runtime, refresh)
        if str(needs) not in new.runtimes:
            with requirements.blamed(settings.model.requirements):
                new.runtimes[str(needs)] = user_packages.with_runtime(needs, new.runtimes[runtime], refresh)
    merged = Lock(old.bases | new.bases, old.runtimes | new.runtimes, old.weights | new.weights)
    merged.write(path)
    return merged
