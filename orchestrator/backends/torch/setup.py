"""Sets PyTorch's global state: its seed and its number of threads."""

import torch

from orchestrator.core.processes import own_threads


def seed_library(seed: int) -> None:
    torch.manual_seed(seed)


def bound_threads(count: int | None = None) -> None:
    """Sets PyTorch's number of threads, by default to this worker's share.

    A training script that is imported for its model may have asked for every core.
    """
    count = count or own_threads()
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
