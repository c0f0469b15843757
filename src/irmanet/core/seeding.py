"""Seeding the random number generators."""

import random

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """A user's part may draw from any of them."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
