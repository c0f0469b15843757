"""The life of a run and a sweep: config, folder, checkpoints, resuming and MLflow."""

import os

# Set before these libraries load. Nothing leaves the machine unasked, and a server that is down
# costs seconds instead of the minutes of MLflow's usual retries.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # It logs pages of SQL with errors that it also raises.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch takes large tensors in huge pages, and so with far fewer faults.
}.items():
    os.environ.setdefault(_name, _value)
