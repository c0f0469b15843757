"""The MLflow mirror of runs: tracking, artifacts, the embedded store and the UI."""

from irmanet.core import environment

# MLflow reads some of these as it loads, so they are set before any module here imports it.
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # Nothing leaves the machine unasked.
    # A server that is down costs seconds instead of the minutes of MLflow's usual retries.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # MLflow logs pages of SQL with errors that it also raises.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
environment.set_defaults(MLFLOW_ENVIRONMENT)
