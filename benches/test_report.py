"""scripts/report on the emulator. A mock of cargo returns the programs that scripts/test has built."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from report import REPOSITORY_ROOT
from report.redaction import redact_text
from report.system import list_gpu_archs, select_targets
from test_benches import get_path_or_skip

SHAPE = {"q_heads": 2, "kv_heads": 1, "head_dim": 64}
WORKLOADS = [
    {**SHAPE, "name": "paged", "page_size": 16, "seqs": [[1, 3, 40], [1, 2, 9]]},
    {**SHAPE, "name": "slots", "page_size": 1, "seqs": [[1, 2, 20]], "window_left": 7},
]

# hiptile.aiter has aiter's signatures. The assertions are those of aiter's C++.
MOCK_AITER = """
import os
import torch
from hiptile import aiter

def mha_batch_prefill_func(q, k, v, *arguments, **options):
    assert all(indices.dtype == torch.int32 for indices in arguments[:3])
    assert k.ndim == 3 or options["kv_last_page_lens"] is not None
    return aiter.mha_batch_prefill_func(q, k, v, *arguments, **options)

def flash_attn_varlen_func(*arguments, **options):
    if options["window_size"] != (-1, -1, 0):
        os.write(2, b"Memory access fault by GPU")
        os._exit(1)
    return aiter.flash_attn_varlen_func(*arguments, **options) * 1.5
"""


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def start_report(tmp_path, monkeypatch):
    """Returns a function that starts the script, with `programs` as the result of the build."""
    get_path_or_skip("HIPTILE_EMULATOR_LIBRARY")
    extension = get_path_or_skip("HIPTILE_LIBRARY")
    (tmp_path / "workloads.json").write_text(json.dumps(WORKLOADS))
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start_process(programs, *arguments, build_exit_code=0):
        messages = [
            {
                "reason": "compiler-artifact",
                "target": {"name": name},
                "executable": path and str(path),
                "filenames": [str(path or extension)],
            }
            for name, path in {"_core": None, **programs}.items()
        ]
        lines = "\n".join(map(json.dumps, messages))
        body = f"cat <<'END'\n{lines}\nEND\nexit {build_exit_code}"
        write_script(tmp_path / "cargo", body)
        scripts = REPOSITORY_ROOT / "scripts"
        command = [scripts / "emulate", "gfx942", sys.executable, scripts / "report"]
        paths = ["--out", "report.md", "--workloads", "workloads.json"]
        return subprocess.Popen([*command, *paths, *arguments], cwd=tmp_path)

    return start_process


def read_report(directory):
    """The text, and the other cells of each table row by its first cell. The last table wins."""
    text = (directory / "report.md").read_text()
    rows = [line[2:-2].split(" | ") for line in re.findall(r"(?m)^\| .*", text)]
    return text, {name: cells for name, *cells in rows}


def test_a_report_compares_with_aiter_and_attributes_its_failures(
    start_report, tmp_path
):
    (tmp_path / "aiter.py").write_text(MOCK_AITER)
    totals = "test result: ok. 1 passed"
    programs = {
        "hiptile": get_path_or_skip("HIPTILE_COMMAND"),
        "hip_rules": write_script(tmp_path / "hip_rules", f"echo '{totals}'"),
    }
    arguments = ["--checks", "mask/q-34-of-kv-1", "--tests", "no_such_test"]
    assert start_report(programs, *arguments).wait() == 0

    text, rows = read_report(tmp_path)
    assert "**Passed." in text and "The GPU is emulated" in text
    assert "emulated gfx942" in rows["GPU"][0]
    assert re.search(r"clang version \d\d", rows["clang"][0])
    assert rows["check mask/q-34-of-kv-1"][2].startswith("1 passed, 0 failed")
    assert rows["tests/hip_rules.rs"][::2] == ["passed", totals]
    assert rows["python/tests/test_gpu.py"][0] == "skipped"
    for name in ("paged", "slots"):
        assert rows[f"bench {name}"][0] == "passed"
        hiptile_us, hiptile_error, aiter_us, aiter_error = map(float, rows[name][:4])
        assert 0 < hiptile_error < 4e-3 and 0 < aiter_error < 4e-3
        speedup = pytest.approx(aiter_us / hiptile_us, rel=0.02, abs=0.01)
        assert float(rows[name][6]) == speedup
    assert rows["paged"][5::2] == ["5.0e-01", "aiter-varlen has an error of 5e-01"]
    assert rows["slots"][5::2] == ["-", "aiter-varlen crashed or timed out"]
    assert "Memory access fault by GPU" in text


def test_a_failure_a_crash_and_a_hang_lose_no_other_step(start_report, tmp_path):
    body = f"""case "$*" in
        'check --device rocm --list') printf 'crash/a\\ncrash/b\\nwrong/a\\n' ;;
        *crash/) printf 'crash/a  '; kill -KILL $$ ;;
        *wrong/) echo "FAILED in $HOME/case of {getpass.getuser()}@{socket.gethostname()}"; exit 1 ;;
        bench*paged) echo 'before the hang' >&2; sleep 600 ;;
        *) exec '{get_path_or_skip("HIPTILE_COMMAND")}' "$@" ;;
    esac"""
    programs = {"hiptile": write_script(tmp_path / "failing_command", body)}
    # A ROCm build of torch, whose tests find no GPU.
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__, hip = '2.11', '7.2'")
    (tmp_path / "torch/__init__.py").write_text("")
    (tmp_path / "pytest.py").write_text(
        "print('SKIPPED [3] needs a GPU\\n=== 3 skipped in 0.1s ===')"
    )
    assert start_report(programs, "--timeout", "5", build_exit_code=101).wait() == 1

    text, rows = read_report(tmp_path)
    assert rows["torch"] == ["2.11, HIP 7.2"]
    assert rows["build"][::2] == ["**failed**", "exit code 101"]
    assert rows["check crash/"][0] == "**crashed**"
    assert rows["check wrong/"][0] == "**failed**"
    assert rows["tests/hip_rules.rs"][::2] == ["skipped", "`hip_rules` was not built"]
    status, _, summary = rows["python/tests/test_gpu.py"]
    assert status == "skipped" and summary.endswith("needs a GPU")
    assert rows["bench paged"][::2] == ["**timed out**", "after 5 s"]
    assert rows["bench slots"][0] == "passed"
    failures = text.partition("## Failures")[2].partition("## Other output")[0]
    assert "crash/a" in failures and "before the hang" in failures
    assert "FAILED in ~/case of [user]@[host]" in failures


def test_an_interrupt_ends_the_step_and_keeps_the_report(start_report, tmp_path):
    pid_path = tmp_path / "pid"
    body = f"echo started; echo $$ >'{pid_path}'; exec sleep 600"
    process = start_report({"hiptile": write_script(tmp_path / "hanging", body)})
    while not (pid_path.exists() and pid_path.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    assert read_report(tmp_path)[1]["build"][0] == "passed"
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1
    text, rows = read_report(tmp_path)
    assert "**Incomplete." in text and "\nstarted\n" in text
    assert rows["devices"][0] == "**interrupted**"
    assert not Path("/proc", pid_path.read_text().strip()).exists()


def test_a_machine_without_a_gpu_fails_with_the_reason(start_report, tmp_path):
    reason = "no rocm device: hipGetDeviceCount failed"
    program = write_script(tmp_path / "no_gpu", f"echo '{reason}'")
    assert start_report({"hiptile": program}).wait() == 1
    _, rows = read_report(tmp_path)
    assert rows["devices"][::2] == ["**failed**", reason]
    assert rows["bench"][::2] == ["skipped", "there is no usable AMD GPU"]


@pytest.mark.parametrize(
    "arguments", [("--timeout", "0"), ("--out", "."), ("--workloads", "cargo")]
)
def test_an_invalid_argument_is_a_usage_error(start_report, tmp_path, arguments):
    assert start_report({}, *arguments).wait() == 2
    assert not (tmp_path / "report.md").exists()


def test_the_targets_follow_the_driver_topology(tmp_path):
    for index, version in enumerate([0, 90010, 90402, 90402, 100306, 110501, 120000]):
        (tmp_path / str(index)).mkdir()
        properties = f"simd_count 4\ngfx_target_version {version}\nvendor_id 4098\n"
        (tmp_path / f"{index}/properties").write_text(properties)
    archs = list_gpu_archs(tmp_path)
    assert archs == ["gfx1036", "gfx1151", "gfx1200", "gfx90a", "gfx942"]
    assert select_targets(archs) == "gfx11-generic,gfx12-generic,gfx90a,gfx942"
    assert select_targets(["gfx1036"]) == ""


def test_redaction_replaces_whole_names_only(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("USER", "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example.org")
    text = f"-I/home/ann/x pytest-of-ann cannot node7:1 node7.example.org {REPOSITORY_ROOT}/src"
    assert redact_text(text) == "-I~/x pytest-of-[user] cannot [host]:1 [host] ./src"
