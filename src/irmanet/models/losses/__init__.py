"""Losses for one label an image, and for several."""
