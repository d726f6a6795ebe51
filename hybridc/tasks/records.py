"""Type aliases for JSON objects whose keys depend on the task."""

from collections.abc import Mapping
from typing import Any

JsonObject = dict[str, Any]
Metrics = Mapping[str, Any]
"""The metrics of a split, or another section of metrics.json."""
