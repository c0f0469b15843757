"""Seeding the random number generators."""

import random

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Seed torch, NumPy and ``random``, since a user's plugin may draw from any of them."""
    # Not torch.manual_seed, which takes milliseconds to format a traceback for each unused kind of device.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized() or torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)
