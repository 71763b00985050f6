"""Arrays of a library without built-in hooks, allocated on an AMD GPU by direct HIP calls.

The `rocm` tests run where a build with that feature finds a GPU, as under `scripts/emulate`.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import time
import weakref
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import hiptile
import numpy as np
import pytest
from attention import Batch
from hiptile import _core, _frameworks

CUDA, METAL, ROCM = 2, 8, 10
BATCH = Batch([(5, 5), (3, 0), (20, 77), (1, 700)])


def list_hip_runtimes(maps):
    lines = (line for line in maps.splitlines() if "libamdhip64" in line)
    return {line.split(maxsplit=5)[5] for line in lines}


def get_device_error(backend):
    """Loads the runtime of `backend`. Returns why it has no GPU, or an empty string."""
    try:
        hiptile.check_errors(f"{backend}:0")
    except RuntimeError as error:
        return str(error)
    return ""


HAS_GPU = not get_device_error("rocm")
HIP_LIBRARY_PATH = min(
    list_hip_runtimes(Path("/proc/self/maps").read_text()), default=None
)
HIP = ctypes.CDLL(None if "HIPTILE_EMULATOR_ARCH" in os.environ else HIP_LIBRARY_PATH)
needs_rocm = pytest.mark.skipif(not HAS_GPU, reason="needs a ROCm build and an AMD GPU")


def get_dltensor_address(capsule):
    function_type = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    return function_type(("PyCapsule_GetPointer", ctypes.pythonapi))(
        capsule, b"dltensor"
    )


class ForeignArray:
    """A NumPy array's layout, at an address on a device."""

    def __init__(self, like, device_type, address):
        self.like, self.device_type, self.address = like, device_type, address

    def __dlpack__(self):
        capsule = self.like.__dlpack__()
        tensor = get_dltensor_address(capsule)
        c_void_p.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = self.device_type
        return capsule


def call_hip(name, *arguments):
    assert getattr(HIP, name)(*arguments) == 0, name


class ForeignHooks(_frameworks.FrameworkHooks):
    """The hooks of `ForeignArray`s on the GPU."""

    def __init__(self):
        self.create_stream()

    def create_stream(self):
        self.current_stream = c_void_p()
        call_hip("hipStreamCreateWithFlags", byref(self.current_stream), 1)

    def get_current_stream(self, device):
        return self.current_stream.value

    def allocate_array(self, like, shape, dtype):
        return self.upload(
            np.full(shape, np.nan, np.float32 if dtype else like.like.dtype)
        )

    def upload(self, array):
        address, host = c_void_p(), c_void_p(array.ctypes.data)
        call_hip("hipMalloc", byref(address), c_size_t(array.nbytes))
        call_hip(
            "hipMemcpyHtoDAsync",
            address,
            host,
            c_size_t(array.nbytes),
            self.current_stream,
        )
        return ForeignArray(array, ROCM, address.value)

    def download(self, array):
        host = np.empty_like(array.like)
        addresses = c_void_p(host.ctypes.data), c_void_p(array.address)
        call_hip(
            "hipMemcpyDtoHAsync", *addresses, c_size_t(host.nbytes), self.current_stream
        )
        call_hip("hipStreamSynchronize", self.current_stream)
        return host


@needs_rocm
def test_rocm_on_foreign_pointers_and_streams(monkeypatch):
    hooks = ForeignHooks()
    framework = _core.Framework(ForeignArray, hooks, None)
    monkeypatch.setitem(_frameworks.FRAMEWORKS_BY_TYPE, ForeignArray, framework)
    qkv = BATCH.get_qkv(lambda array: hooks.upload(array.astype(np.float16)))
    results = hiptile.prefill(
        *qkv, *BATCH.get_indices(hooks.upload), causal=True, return_lse=True
    )
    BATCH.check(*map(hooks.download, results), causal=True)

    plan = hiptile.PrefillPlan(*qkv, *BATCH.get_indices())
    call_hip("hipStreamDestroy", hooks.current_stream)
    hooks.create_stream()
    BATCH.check(hooks.download(plan.run(*qkv)))


@needs_rocm
@pytest.mark.parametrize("is_graph_managed", [False, True])
def test_rocm_on_foreign_pointers_with_an_allocator(monkeypatch, is_graph_managed):
    class AllocatingHooks(ForeignHooks):
        has_allocator = True
        owners, exception, is_out_of_memory = weakref.WeakSet(), None, False
        graph_resources = [] if is_graph_managed else None

        def allocate_workspace(self, device, size):
            if self.exception:
                raise self.exception
            if self.is_out_of_memory:
                return None
            owner = self.upload(np.empty(size, np.uint8))
            self.owners.add(owner)
            return owner.address, owner

        def get_graph_resources(self, device):
            return self.graph_resources

    hooks = AllocatingHooks()
    monkeypatch.setitem(
        _frameworks.FRAMEWORKS_BY_TYPE,
        ForeignArray,
        _core.Framework(ForeignArray, hooks, None),
    )
    qkv = BATCH.get_qkv(lambda array: hooks.upload(array.astype(np.float16)))

    def create_plan():
        return hiptile.PrefillPlan(
            *qkv, *BATCH.get_indices(), capacity=(64, 4, 5 << 20)
        )

    plan, graph = create_plan(), c_void_p()
    BATCH.check(hooks.download(plan.run(*qkv)))
    assert len(hooks.owners) == 1
    del plan
    assert not hooks.owners

    plan, out = create_plan(), hooks.allocate_array(qkv[0], BATCH.q.shape, None)
    monkeypatch.setattr(hooks, "record_stream", lambda arrays, device: True)
    call_hip("hipStreamBeginCapture", hooks.current_stream, 0)
    plan.run(*qkv, out=out)
    del plan
    call_hip("hipStreamEndCapture", hooks.current_stream, byref(graph))
    assert len(hooks.owners) == 1
    call_hip("hipGraphDestroy", graph)
    if is_graph_managed:
        assert len(hooks.owners) == 1
        hooks.graph_resources.pop()
    deadline = time.monotonic() + 60
    while hooks.owners:
        assert time.monotonic() < deadline, "the graph's memory was not released"
        time.sleep(0.001)

    hooks.is_out_of_memory = True
    with pytest.raises(MemoryError, match="could not allocate"):
        create_plan()
    hooks.exception = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        create_plan()


@needs_rocm
def test_rocm_on_foreign_pointers_with_strides_divided_as_unsigned(monkeypatch):
    class ReversedArray(ForeignArray):
        def __dlpack__(self):
            capsule = super().__dlpack__()
            strides = c_void_p.from_address(get_dltensor_address(capsule) + 32).value
            ctypes.c_int64.from_address(strides).value = (2**64 - 4) // 4
            return capsule

    hooks = ForeignHooks()
    for array_type in ForeignArray, ReversedArray:
        monkeypatch.setitem(
            _frameworks.FRAMEWORKS_BY_TYPE,
            array_type,
            _core.Framework(array_type, hooks, None),
        )
    x = hooks.upload(np.arange(5, dtype=np.float32))
    reversed_array = ReversedArray(x.like[::-1], ROCM, x.address + 16)
    assert hooks.download(hiptile.copy(reversed_array)).tolist() == [4, 3, 2, 1, 0]


@pytest.mark.skipif(not HIP_LIBRARY_PATH, reason="needs a ROCm build and a HIP runtime")
def test_a_rocm_build_uses_only_the_runtime_that_a_framework_loads(tmp_path):
    assert not list(Path(hiptile.__file__).parents[1].glob("hiptile*/**/libamdhip64*"))
    wheel_runtime = shutil.copy(HIP_LIBRARY_PATH, tmp_path / "libamdhip64.so")
    script = f"""
import contextlib, ctypes, hiptile
ctypes.CDLL({str(wheel_runtime)!r}, ctypes.RTLD_LOCAL)
with contextlib.suppress(RuntimeError):
    hiptile.check_errors("rocm:0")
print(open("/proc/self/maps").read())
"""
    maps = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert list_hip_runtimes(maps) == {str(wheel_runtime)}


def test_import_needs_no_library_path_and_loads_no_hip_runtime(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    script = "import hiptile; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert _core.__file__ in maps and not list_hip_runtimes(maps)


def test_an_export_that_is_a_copy_can_be_read_but_not_written():
    class CopyingArray:
        def __dlpack__(self, max_version):
            return x.__dlpack__(max_version=max_version, copy=True)

    x = np.arange(3, dtype=np.float32)
    assert hiptile.add(x, CopyingArray()).tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="`out` cannot be written.*exports a copy"):
        hiptile.neg(x, out=CopyingArray())


@pytest.mark.parametrize(("device_type", "feature"), [(CUDA, "cuda"), (ROCM, "rocm")])
def test_a_disabled_back_end_reports_the_install_command(device_type, feature):
    if f"--features {feature}" not in get_device_error(feature):
        pytest.skip(f"needs a build without the feature {feature}")
    with pytest.raises(
        RuntimeError, match=f"`q` is on {feature}:0.*pip install .*--features {feature}"
    ):
        hiptile.prefill(
            ForeignArray(BATCH.q, device_type, 4096),
            BATCH.k,
            BATCH.v,
            *BATCH.get_indices(),
        )


def test_an_unsupported_device_type_is_rejected():
    with pytest.raises(ValueError, match="`k_cache` is on DLPack device type 8"):
        hiptile.prefill(
            BATCH.q, ForeignArray(BATCH.k, METAL, 4096), BATCH.v, *BATCH.get_indices()
        )


@pytest.mark.parametrize(("feature", "prefix"), [("cuda", "sm_"), ("rocm", "gfx")])
def test_arch_list_has_the_targets_of_the_enabled_back_ends(feature, prefix):
    is_enabled = f"--features {feature}" not in get_device_error(feature)
    archs = hiptile.get_arch_list()
    assert any(arch.startswith(prefix) for arch in archs) == is_enabled


def test_an_array_without_a_namespace_needs_out():
    q = ForeignArray(BATCH.q, 1, BATCH.q.ctypes.data)
    with pytest.raises(TypeError, match="pass `out`"):
        hiptile.prefill(q, BATCH.k, BATCH.v, *BATCH.get_indices())
    BATCH.check(
        hiptile.prefill(
            q, BATCH.k, BATCH.v, *BATCH.get_indices(), out=np.empty_like(BATCH.q)
        )
    )
