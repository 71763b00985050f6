"""The modules of scripts/report. They need only the standard library."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
