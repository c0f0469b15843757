"""What one test leaves in its folder: tables, pictures and the page of classes."""

from irmanet.evaluation.report.writer import PICTURES, UNNAMED, Findings, draw_reconstructions

__all__ = ["PICTURES", "UNNAMED", "Findings", "draw_reconstructions"]
