"""The migration of a stopped run's trained stages and checkpoints, which format 1 named by fingerprints.

Those fingerprints covered every setting and pixel, so they cannot be computed again. Now the name is enough.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from irmanet.config.run_config import RunConfig
from irmanet.fingerprints import fingerprint
from irmanet.runs.folder import RunFolder
from irmanet.tensor_files import read_tensors
from irmanet.training.checkpoints import Checkpoints


def migrate_stages(folder: RunFolder, config: RunConfig, images: int) -> None:
    """Every step can be repeated after a kill."""
    stored = {name: list(folder.stages.glob(f"{name}-*.safetensors")) for name in _trained_stages(config)}
    finished = {name: max(files, key=lambda f: f.stat().st_mtime) for name, files in stored.items() if files}
    checkpoints = Checkpoints(folder.checkpoints, next((name for name in stored if name not in finished), ""))
    for path in checkpoints.whole():
        checkpoint = checkpoints.load_checkpoint(path)
        if (label := checkpoint["irmanet"])["format"] > 1:
            continue
        # A finished stage left its checkpoints behind until the next one replaced them.
        if any(_is_result_of(label["stage"], file, config, images) for file in finished.values()):
            path.unlink()
        else:
            checkpoints.write(checkpoint, path)
    for name, file in finished.items():
        file.replace(folder.trained_stage(name))
    for figures in folder.stages.glob("fold*/metrics-*"):  # Scored again, so that all folds are scored alike.
        figures.unlink()


def _trained_stages(config: RunConfig) -> Iterator[str]:
    """Their names, in the order in which they run."""
    flat, folds = config.flat(), config.split.folds
    if flat["model.method"] == "finetuning":
        has_head = not config.continues and (flat["recipe.head.epochs"] or flat["recipe.head.steps"])
        stages = {"head": has_head, "finetune": config.uses("recipe.lr")}
    elif flat["model.method"] == "autoencoder":
        stages = {"autoencoder": flat["model.reduction"], "mlp": True, "joint": flat["model.fine_tune"]}
    else:
        stages = {}
    prefixes = [""]
    if folds > 1 and not config.continues:
        prefixes = [*(f"fold{number + 1}/" for number in range(folds)), *([""] if config.split.refit else [])]
    return (prefix + name for prefix in prefixes for name, runs in stages.items() if runs)


def _is_result_of(stage: str, file: Path, config: RunConfig, images: int) -> bool:
    """A result was named by its stage's fingerprint, its planned steps and the steps of an epoch."""
    ends = [step for name, step, *_ in read_tensors(file)[1] if name == "train_loss"]
    first, last, length = min(ends, default=1), max(ends, default=1), config.length
    most_rows = images * (1 + config.flat().get("model.augmented_copies", 0))
    epoch_lengths = [first] if first < last else range(first, first + most_rows // 2)
    plans = product({last, length.max_steps or length.max_epochs * first}, epoch_lengths)
    return any(file.stem.endswith(fingerprint(stage, *plan)) for plan in plans)
