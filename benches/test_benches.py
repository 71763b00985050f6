"""The sweep and the chart, run as a user runs them. scripts/test sets the paths of the programs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHES_DIRECTORY = Path(__file__).parent


def get_path_or_skip(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def run_chart(table, output_directory):
    command = [
        get_path_or_skip("HIPTILE_PYTHON"),
        BENCHES_DIRECTORY / "chart.py",
        table,
        "--out",
        output_directory,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_binding_and_peer_matches_the_reference(tmp_path, monkeypatch):
    # PyTorch's threads spin, which is slow while other tests run.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    binding_arguments = ["--command", get_path_or_skip("HIPTILE_COMMAND")]
    binding_arguments += ["--library", get_path_or_skip("HIPTILE_LIBRARY")]
    row_arguments = ["--size", "tiny", "--count", "10", "--out", tmp_path]
    command = [
        sys.executable,
        "-B",
        BENCHES_DIRECTORY / "sweep",
        *binding_arguments,
        *row_arguments,
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    assert "scaling-decode-pool-x10" in process.stdout
    for family, peer in [("prefill", "sdpa"), ("views", "torch")]:
        lines = (tmp_path / f"{family}-results.jsonl").read_text().splitlines()
        results = [json.loads(line)["measurements"] for line in lines[:10]]
        assert sum(peer in measurements for measurements in results) >= 8
        for measurements in results:
            assert measurements.keys() >= {"rust", "c", "python"}
            assert all(
                measurement["run_us"] > 0 and not measurement["error"]
                for measurement in measurements.values()
            )


def test_the_checks_reject_errors_just_above_the_documented_tolerances(monkeypatch):
    monkeypatch.syspath_prepend(BENCHES_DIRECTORY / "sweep")
    from batch import Batch
    from views import ViewWorkload

    shape = {"q_heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 4}
    for dtype, tolerance in [("bf16", 4e-3), ("f16", 6e-4), ("e4m3fn", 4e-2)]:
        batch = Batch({**shape, "seqs": [[1, 1, 1]], "dtype": dtype}, "cpu")
        expected = batch.v[0, :1].double().expand(1, 2, 64)
        assert not batch.check(expected * (1 + 0.9 * tolerance))
        assert batch.check(expected * (1 + 1.1 * tolerance))

    inputs = [{"lengths": [1000], "strides": [1]}]
    workload = ViewWorkload({"op": "exp", "dtype": "f32", "inputs": inputs}, "cpu")
    out = workload.expected.float()
    assert not workload.check(out)
    out[7] *= 1 + 5e-6
    assert workload.check(out)

    workload = ViewWorkload({"op": "sum", "dtype": "f32", "inputs": inputs}, "cpu")
    tolerance = 1e-5 * workload.tensors[0].abs().sum()
    assert not workload.check((workload.expected + 0.9 * tolerance).float())
    assert workload.check((workload.expected + 1.1 * tolerance).float())


def test_a_chart_keeps_labels_as_text(tmp_path):
    label = "<script>$x$ & y</script>"
    table = tmp_path / "times.csv"
    table.write_text(f"\ufeffTitle,hiptile,peer\r\n{label}, 2, 1\r\nalone,3,\r\n\r\n")
    assert run_chart(table, tmp_path).returncode == 0
    assert label in ElementTree.parse(tmp_path / "times.svg").getroot().itertext()

    table.write_text("Title,hiptile,peer\nshort,2\n")
    assert "'short' has 2 cells, not 3" in run_chart(table, tmp_path).stderr
