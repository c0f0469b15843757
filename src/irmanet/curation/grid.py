"""A map of an archive: a sample of its images on a grid, with similar ones near each other."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.manifold import TSNE
from torch import Tensor

from irmanet.curation.embeddings import reduced, sample

_MOST_IMAGES, _ASPECT = 486, 1.5  # 27 by 18.


def grid_of(overviews: Tensor) -> np.ndarray:
    """Rows of positions, with -1 in the cells that are left over."""
    chosen = sample(np.arange(len(overviews)), _MOST_IMAGES)
    columns = math.ceil(math.sqrt(_ASPECT * len(chosen)))
    grid = np.full((math.ceil(len(chosen) / columns), columns), -1)
    layout = TSNE(perplexity=min(30, len(chosen) / 4), init="random", max_iter=500, random_state=0)
    places = rankdata(layout.fit_transform(reduced(overviews[chosen]).numpy()), axis=0) / len(chosen)
    cells = np.indices(grid.shape).reshape(2, -1).T + 0.5
    images, taken = linear_sum_assignment(cdist(places * grid.shape, cells, "sqeuclidean"))
    grid.flat[taken] = chosen[images]
    return grid
