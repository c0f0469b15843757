"""The test report: the tables, pictures and page of classes in a test's folder."""

from irmanet.evaluation.report.writer import PICTURES, UNNAMED, Findings, draw_reconstructions

__all__ = ["PICTURES", "UNNAMED", "Findings", "draw_reconstructions"]
