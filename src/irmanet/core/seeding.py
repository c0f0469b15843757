"""Seeding the random number generators."""

import random

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Seed torch, NumPy and ``random``, since a user's plugin may draw from any of them."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
