"""What a run's folder holds: the table of its files, and the fields of its JSON records.

An ensemble's and an evaluation's folder use the same names for the files that they share with a run.
"""

import uuid
from collections.abc import Iterable, Iterator
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from irmanet.core.files import read_json
from irmanet.core.settings import Settings
from irmanet.irma import Scheme

FORMAT, ENSEMBLE_FORMAT, _EVALUATION_FORMAT = 3, 1, 2
# The files that say what kind of folder this is. A claimed folder is about to become a run.
RUN_FILE, ENSEMBLE_FILE, EVALUATION_FILE = "run.json", "ensemble.json", "evaluation.json"
CLAIM_FILE, LOCK_FILE = ".claimed", ".lock"
# An output root is recognised by its MLflow store, or by its record of the runs that a server tracks.
DATABASE, SERVER_RUNS = "mlflow.db", ".server-runs"
MODEL_FILES = ("annotator.json", "weights.safetensors", "MLmodel")
# The files that mark a sweep's folder, and among sweeps a tuning's.
SWEEP_FILE, TUNING_FILE, TUNING_FORMAT = "sweep.json", "search.json", 2
SWEEP_FILES = (".submitit/*/*", ".share-*.lock", ".partial-search.json", ".partial-sweep.json")

_FOLD_MODELS = tuple(f"fold*/{name}" for name in MODEL_FILES)
_START_FILES = (*(f"model/{name}" for name in MODEL_FILES), "last.ckpt")
_STAGE_FILES = ("*-*.safetensors", "fold*/*-*.safetensors")
_SHEETS = ("classes.html", "mistakes.png", "matches.png", "reconstructions.png")
_BATCH = "batch.png"  # The one picture that is drawn during training.
_PICTURE_FILES = (_BATCH, *_SHEETS, *(f"unnamed/{name}" for name in _SHEETS))
_TEST_FILES = (
    *("predictions.csv", "probabilities.csv", "patient_groups.csv", "classes.csv", "classes.html"),
    *("confusion.png", "label_errors.png", "roc_pr.png", "reliability.png", "bland_altman.png"),
)
_OUT_OF_FOLD_FILES = (
    *_TEST_FILES,
    "group_predictions.csv",
    *(f"groups/{name}" for name in _TEST_FILES),
    *(f"pictures/{name}" for name in _PICTURE_FILES),
)


class Phase(Enum):
    """When a run writes a file."""

    SETUP = auto()
    TRAINING = auto()
    RESULT = auto()
    OTHER = auto()


class Upload(Enum):
    """Whether a file may go to an MLflow server, since image ids and paths often hold patients' names."""

    ALWAYS = auto()
    WITH_NAMES = auto()
    WITH_PICTURES = auto()
    NEVER = auto()


class File(StrEnum):
    """A file or subfolder that irmanet writes into a run. Its path is ``run.path / File.METRICS``.

    Attributes:
        inside: For a subfolder, the glob patterns of its files.
    """

    CONFIG = "config.yaml", Phase.SETUP, Upload.WITH_NAMES
    HYDRA = "hydra.json", Phase.SETUP, Upload.NEVER
    ENVIRONMENT = "environment.json", Phase.SETUP, Upload.ALWAYS
    FINGERPRINTS = "fingerprints.json", Phase.SETUP, Upload.NEVER  # Each image's hashes.
    SPLITS = "splits.csv", Phase.SETUP, Upload.NEVER  # Each image's split in each fold.
    SPLIT = "split.csv", Phase.SETUP, Upload.WITH_NAMES  # Each image's split for the final model.

    CHECKPOINTS = "checkpoints", Phase.TRAINING, Upload.NEVER, ("last.ckpt", "previous.ckpt")
    STAGES = "stages", Phase.TRAINING, Upload.NEVER, _STAGE_FILES
    FOLD_MODELS = "folds", Phase.TRAINING, Upload.NEVER, _FOLD_MODELS
    START = "start", Phase.TRAINING, Upload.NEVER, _START_FILES  # The finished run that this run extends.
    CURVES = "curves.csv", Phase.TRAINING, Upload.NEVER

    METRICS = "metrics.json", Phase.RESULT, Upload.ALWAYS  # Written last: it marks a run as finished.
    PREDICTIONS = "predictions.csv", Phase.RESULT, Upload.WITH_NAMES
    PROBABILITIES = "probabilities.csv", Phase.RESULT, Upload.WITH_NAMES
    VALIDATION = "validation.csv", Phase.RESULT, Upload.WITH_NAMES
    MATCHES = "matches.csv", Phase.RESULT, Upload.WITH_NAMES
    PATIENT_GROUPS = "patient_groups.csv", Phase.RESULT, Upload.NEVER
    CLASSES = "classes.csv", Phase.RESULT, Upload.ALWAYS
    CLASS_PAGE = "classes.html", Phase.RESULT, Upload.ALWAYS
    CONFUSION = "confusion.png", Phase.RESULT, Upload.ALWAYS
    LABEL_ERRORS = "label_errors.png", Phase.RESULT, Upload.ALWAYS
    ROC_PR = "roc_pr.png", Phase.RESULT, Upload.ALWAYS
    RELIABILITY = "reliability.png", Phase.RESULT, Upload.ALWAYS
    LR_FIND = "lr_find.png", Phase.RESULT, Upload.ALWAYS
    FOLD_METRICS = "folds.csv", Phase.RESULT, Upload.ALWAYS
    BLAND_ALTMAN = "bland_altman.png", Phase.RESULT, Upload.ALWAYS
    GROUP_PREDICTIONS = "group_predictions.csv", Phase.RESULT, Upload.WITH_NAMES
    OUT_OF_FOLD_TABLE = "out_of_fold.csv", Phase.RESULT, Upload.WITH_NAMES
    # These two hold a test's files once more, each of which has the rule of its namesake above.
    GROUPS = "groups", Phase.RESULT, Upload.NEVER, _TEST_FILES
    OUT_OF_FOLD = "out_of_fold", Phase.RESULT, Upload.NEVER, _OUT_OF_FOLD_FILES
    MODEL = "model", Phase.RESULT, Upload.ALWAYS, MODEL_FILES
    INDEX = "index", Phase.RESULT, Upload.NEVER, ("index.safetensors", "seen.json", "seen.bin")
    PICTURES = "pictures", Phase.RESULT, Upload.WITH_PICTURES, _PICTURE_FILES  # All that shows a radiograph.

    SKIPPED = "skipped.csv", Phase.OTHER, Upload.WITH_NAMES
    TRACEBACK = "traceback.txt", Phase.OTHER, Upload.WITH_NAMES
    LOG = "job.log", Phase.OTHER, Upload.NEVER

    phase: Phase
    upload: Upload
    inside: tuple[str, ...]

    def __new__(cls, name: str, phase: Phase, upload: Upload, inside: tuple[str, ...] = ()) -> Self:
        file = str.__new__(cls, name)
        file._value_, file.phase, file.upload, file.inside = name, phase, upload, inside
        return file


def patterns(files: Iterable[File]) -> tuple[str, ...]:
    """Return the glob patterns of these files, and of the files in these subfolders."""
    return tuple(
        pattern for file in files for pattern in [f"{file}/{name}" for name in file.inside] or [file.value]
    )


RUN_FILES = patterns(File)
TRAINING_FILES = patterns(file for file in File if file.phase is Phase.TRAINING)
# A folder that holds one of these cannot become a run. A job's log may precede the run, and is appended to.
RESERVED_NAMES = tuple(file.value for file in File if file is not File.LOG)
BATCH_PICTURE = f"{File.PICTURES}/{_BATCH}"
_PICTURES_WITHOUT_NAMES = (f"{File.PICTURES}/unnamed", f"{File.PICTURES}/reconstructions.png", BATCH_PICTURE)
# A run renames its unreadable checkpoints to these names.
DAMAGED_CHECKPOINTS = (f"{File.CHECKPOINTS}/last.damaged", f"{File.CHECKPOINTS}/previous.damaged")


def uploads(names: bool, pictures: bool) -> list[str]:
    """List the files and folders that may go to MLflow, given whether image names and pictures may."""
    allowed = (Upload.ALWAYS, Upload.WITH_NAMES) if names else (Upload.ALWAYS,)
    results = [file.value for file in File if file.upload in allowed]
    drawn = [File.PICTURES.value] if names else _PICTURES_WITHOUT_NAMES
    files = [*results, *(drawn if pictures else ())]
    folders = (File.GROUPS, File.OUT_OF_FOLD, f"{File.OUT_OF_FOLD}/{File.GROUPS}")
    return [*files, *(f"{folder}/{name}" for folder in folders for name in files if name != File.MODEL)]


def matching(folder: Path, globs: Iterable[str]) -> list[Path]:
    """List the files that match, in the patterns' order, except links and files behind a link."""
    folder = folder.resolve()
    found = (path for pattern in globs for path in folder.glob(pattern))
    return [path for path in dict.fromkeys(found) if path.resolve() == path and path.is_file()]


def leftovers(folder: Path, globs: Iterable[str]) -> list[Path]:
    """List damaged checkpoints, and the files with these names that a kill left half written."""
    return matching(folder, [*DAMAGED_CHECKPOINTS, *(name for glob in globs for name in _temporary(glob))])


def _temporary(pattern: str) -> Iterator[str]:
    """Yield the temporary names under which a kill may leave a file or its folder."""
    path = Path(pattern)
    yield str(path.with_name(f".partial-{path.name}"))
    if path.parent.name:
        partial = path.parent.with_name(f".partial-{path.parent.name}")
        yield from (str(partial / path.name), str(partial / f".partial-{path.name}"))


Status = Literal["SCHEDULED", "RUNNING", "KILLED", "FAILED", "PRUNED", "FINISHED"]


class DataSummary(Settings):
    """What a run was trained and tested on.

    Attributes:
        test_set: Equal for runs that are scored on the same images and labels.
        official: Whether the split is all of ImageCLEF 2009's, so that published figures compare.
    """

    name: str
    fingerprint: str
    test_set: str
    official: bool
    images: int
    left_out: int


class RunState(Settings):
    """``run.json``.

    Attributes:
        job: The fingerprint of the config that the run was launched with.
        choices: The option of each config group that the run uses.
        swept: The run's value of each key that its sweep varied.
        to_output_root: The relative path from the run's folder, in case both are moved together.
        device: ``cpu`` or ``cuda``, as last used. None before the run starts, and before format 3.
        gpu: The card's name.
        precision: The precision that training last used.
        earlier_hardware: Each other ``hardware`` that the run was on before it was resumed.
        server: The MLflow tracking URI, unless the embedded store is used.
        published: The status that MLflow is known to show.
    """

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    name: str
    job: str
    choices: dict[str, str]
    swept: dict[str, str] = Field(default_factory=dict)
    sweep: str | None = None
    to_output_root: str
    data: DataSummary
    status: Status = "SCHEDULED"
    error: str | None = None
    started: int | None = None
    ended: int | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    device: str | None = None
    gpu: str | None = None
    precision: str | None = None
    earlier_hardware: list[str] = Field(default_factory=list)
    server: str | None = None
    mlflow_run_id: str | None = None
    published: Status | None = None

    @property
    def hardware(self) -> str | None:
        """The device and the precision in words, such as ``cuda (NVIDIA H100) in bf16-mixed``."""
        card = f" ({self.gpu})" if self.gpu else ""
        return self.device and f"{self.device}{card} in {self.precision}"


class Training(Settings):
    """The run that trained an evaluated model, with its validation metrics."""

    state: RunState
    config: dict[str, Any]
    metrics: dict[str, float]


class Evaluation(Settings):
    """``evaluation.json``.

    Attributes:
        test_set: Equal for evaluations that scored the same images under the same labels.
        training: None for an ensemble, a fold's model, or a model without its run.
    """

    format: int = _EVALUATION_FORMAT
    data: str
    test_set: str
    scheme: Scheme
    decode: str
    training: Training | None

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**read_json(folder / EVALUATION_FILE, _EVALUATION_FORMAT))
