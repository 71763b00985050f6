"""The machine's GPUs, and the versions of its software."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import runpy
import subprocess
from pathlib import Path
from typing import Any

from . import REPOSITORY_ROOT

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
SPECIFIC_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
VERSION_TIMEOUT_SECONDS = 30
NOT_FOUND = "not found"


def list_gpu_archs(nodes_directory: Path = KFD_NODES) -> list[str]:
    """The architectures in the driver's topology, which needs no ROCm tool."""
    archs = set()
    for path in nodes_directory.glob("*/properties"):
        # A CPU node has the version 0. In a container, other GPUs' nodes are unreadable.
        if match := re.search(r"gfx_target_version ([1-9]\d*)", _read_file(path)):
            version = int(match[1])
            archs.add(f"gfx{version // 10000}{version // 100 % 100}{version % 100:x}")
    return sorted(archs)


def select_targets(gpu_archs: list[str]) -> str:
    """The value of `HIPTILE_ARCHS`. It is empty, which builds all targets, if no GPU is supported."""
    targets = set()
    for arch in gpu_archs:
        if arch in SPECIFIC_TARGETS:
            targets.add(arch)
        elif re.fullmatch(r"gfx1[12]..", arch):
            targets.add(f"{arch[:5]}-generic")
    return ",".join(sorted(targets))


def read_torch_versions() -> dict[str, Any]:
    """The variables of `torch.version`, or none. Importing torch could crash this process."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return {}
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))


def read_clang_versions(program: Path) -> str:
    """The compilers of the kernels in `program`, from the code objects' `.comment` sections."""
    contents = program.read_bytes()
    # The vendor's name precedes the match in its C string.
    versions = [
        contents[contents.rfind(b"\0", 0, match.start()) + 1 : match.end()]
        for match in re.finditer(rb"clang version \d[ -~]*", contents)
    ]
    return b"; ".join(sorted(set(versions))).decode(errors="replace") or NOT_FOUND


def collect_versions() -> dict[str, str]:
    torch = read_torch_versions()
    rocm_root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    versions = {
        "Commit": _read_output("git", "describe", "--always", "--dirty", "--exclude=*"),
        "GPU": "",
        "GPU architectures": ", ".join(list_gpu_archs()),
        "ROCm": _read_file(rocm_root / ".info/version"),
        "HIP": _read_output("hipconfig", "--version"),
        "amdgpu": _read_file(Path("/sys/module/amdgpu/version")),
        "System": platform.platform(),
        "clang": "",
        "Rust": _read_output("rustc", "--version"),
        "Python": platform.python_version(),
        "torch": torch and f"{torch['__version__']}, HIP {torch.get('hip')}",
        "aiter": _read_aiter_version(),
    }
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        versions["HSA_OVERRIDE_GFX_VERSION"] = override
    return {name: str(version or NOT_FOUND) for name, version in versions.items()}


def _read_aiter_version() -> str:
    # The distribution was called `aiter` before `amd-aiter`.
    for name in ("amd-aiter", "aiter"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return "unknown version" if importlib.util.find_spec("aiter") else ""


def _read_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_output(*command: str) -> str:
    try:
        return subprocess.check_output(
            command,
            cwd=REPOSITORY_ROOT,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=VERSION_TIMEOUT_SECONDS,
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
