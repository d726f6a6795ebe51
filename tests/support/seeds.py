"""Partitions the cases of a randomized test between `make test` and `make test-full`."""

import pytest


def split_cases(cases, default_cases):
    """Return `cases` as pytest parameters, with the `full` marker on those that are not in `default_cases`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in default_cases else pytest.mark.full
        )
        for case in cases
    ]
