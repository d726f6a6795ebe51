"""Fixtures of the training tests."""

import pytest
import torch


@pytest.fixture(autouse=True)
def single_thread():
    """Limit torch to one thread, since the test networks are too small to benefit from more."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
