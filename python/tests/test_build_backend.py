"""The features that `pip install` passes to maturin."""

import importlib
import os
import sys
from pathlib import Path

import maturin
import pytest


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def get_build_arguments(monkeypatch, tmp_path):
    """Returns a function from pip's settings to maturin's arguments, with mocks of both toolchains."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "backend")
    backend = importlib.import_module("hiptile_backend")
    monkeypatch.setattr(
        maturin,
        "build_wheel",
        lambda _, settings, __: " ".join(maturin.get_maturin_pep517_args(settings)),
    )

    sdk = tmp_path / "sdk"
    write_script(sdk / "include/hip/hip_runtime_api.h", "")
    write_script(
        sdk / "lib/llvm/bin/clang",
        "#!/bin/sh\nprintf '\\177ELF\\nAMD clang version 20.0.0git'",
    )
    write_script(
        sdk / "bin/hipconfig", f"#!{sys.executable}\nimport shlex\nprint({str(sdk)!r})"
    )
    # Like pip's build isolation, this makes an import of `hipconfig` fail.
    write_script(tmp_path / "isolation/shlex.py", "raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "isolation"))
    monkeypatch.setenv("PATH", str(sdk / "bin"), prepend=os.pathsep)
    monkeypatch.setenv(
        "HIPTILE_NVCC", write_script(tmp_path / "nvcc", "#!/bin/sh\necho release 13.0")
    )
    for name in list(os.environ):
        if name.startswith(
            ("HIPTILE_CLANG", "HIPTILE_ARCHS", "MATURIN_", "PYTHONNOUSERSITE")
        ):
            monkeypatch.delenv(name)
    return lambda settings: backend.build_wheel("", settings)


def test_both_toolchains_are_found_and_reported(get_build_arguments, tmp_path, capsys):
    assert (
        get_build_arguments({"build-args": "--locked"})
        == "--features rocm,cuda --locked"
    )
    report = capsys.readouterr().err
    assert (
        f"gfx12-generic: {tmp_path}/sdk/lib/llvm/bin/clang: AMD clang version 20.0.0git"
        in report
    )
    assert f"sm_90a: {tmp_path}/nvcc: release 13.0" in report


def test_unusable_toolchains_are_reported_and_left_out(
    get_build_arguments, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(
        "HIPTILE_CLANG",
        write_script(tmp_path / "old", "#!/bin/sh\necho clang version 19.1.7"),
    )
    monkeypatch.setenv("HIPTILE_NVCC", str(tmp_path / "missing"))
    assert get_build_arguments(None) == ""
    report = capsys.readouterr().err
    assert "without rocm" in report and "clang 19.1.7 is older than 20" in report
    assert "without cuda" in report and f"{tmp_path}/missing" in report


@pytest.mark.parametrize(
    "arguments",
    ["--features rocm", "--features=cuda", "-F cuda", "--no-default-features"],
)
def test_explicit_features_are_unchanged(get_build_arguments, arguments):
    assert get_build_arguments({"build-args": arguments}) == arguments
