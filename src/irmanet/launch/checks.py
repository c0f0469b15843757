"""Names that have moved."""
# ruff: noqa

from irmanet.launch.preflight import check_new_job
