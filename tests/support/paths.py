"""Locations in the repository."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
