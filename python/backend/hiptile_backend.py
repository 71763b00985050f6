"""maturin's build backend, with the features of the GPU toolchains that are installed."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_Settings = Mapping[str, Any] | None
_FEATURE_FLAGS = ("--features", "-F", "--all-features", "--no-default-features")


def build_wheel(
    wheel_directory: str,
    config_settings: _Settings = None,
    metadata_directory: str | None = None,
) -> str:
    settings = _configure(config_settings)
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def build_editable(
    wheel_directory: str,
    config_settings: _Settings = None,
    metadata_directory: str | None = None,
) -> str:
    settings = _configure(config_settings)
    return str(maturin.build_editable(wheel_directory, settings, metadata_directory))


def _configure(settings: _Settings) -> _Settings:
    # In AMD's Python packages `hipconfig` is a Python script. pip's build isolation sets these
    # variables, which hide the package that it imports.
    for name in ("PYTHONPATH", "PYTHONNOUSERSITE"):
        os.environ.pop(name, None)
    arguments = maturin.get_maturin_pep517_args(settings)
    if any(argument.startswith(_FEATURE_FLAGS) for argument in arguments):
        return settings
    features = _find_features()
    flags = ["--features", features] if features else []
    return {**(settings or {}), "maturin.build-args": [*flags, *arguments]}


def _find_features() -> str:
    root = Path(__file__).parents[2]
    source = root / "src/build/find_toolchains.rs"
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "find_toolchains")
        environment = {**os.environ, "CARGO_MANIFEST_DIR": str(root)}
        subprocess.run(
            ["rustc", "--edition=2024", source, "-o", program],
            env=environment,
            check=True,
        )
        result = subprocess.run([program], capture_output=True, text=True, check=False)
    sys.stderr.write(result.stderr)
    result.check_returncode()
    # Without `-v`, pip discards the output of a build that succeeds.
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        terminal.write("\n" + result.stderr)
    return result.stdout.splitlines()[-1]
