"""The run directory format. Importing this package does not import torch."""

from hybridc.runs.output import get_default_output_directory, lock_output_directory
from hybridc.runs.records import Origin
from hybridc.runs.run import Run, load

__all__ = ["Origin", "Run", "get_default_output_directory", "load", "lock_output_directory"]
