"""Names that have moved."""
# ruff: noqa

from irmanet.runs.folder import delete, files_of_ensemble, freed_by, remove_if_empty
from irmanet.runs.layout import MODEL_FILES, RUN_FILES, SWEEP_FILES, TRAINING_FILES, leftovers, matching
from irmanet.runs.migration import is_older

JOB_LOG = "job.log"
