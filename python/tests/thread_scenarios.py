"""Scenarios of test_threads.py that change process-wide state. Usage: thread_scenarios.py NAME."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import hiptile
import numpy as np

TIMEOUT_SECONDS = 120
# With broadcast operands, a call on this many keys takes hours and no memory.
LONG_KEY_COUNT = 2**29


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.005)


def count_threads():
    return len(list(Path("/proc/self/task").iterdir()))


def make_plan(query_count, key_count, head_count=1):
    """A plan and its operands, whose result is 3 everywhere."""
    q = np.zeros((query_count, head_count, 64), np.float32)
    kv = np.broadcast_to(np.full(64, 3, np.float32), (key_count, head_count, 64))
    table = hiptile.PageTable.ragged(np.array([0, key_count]))
    return hiptile.PrefillPlan(q, kv, kv, np.array([0, query_count]), table), (
        q,
        kv,
        kv,
    )


def make_long_plan():
    """As `make_plan`, on one page that the table lists repeatedly."""
    q = np.zeros((384, 16, 64), np.float32)
    kv = np.broadcast_to(np.full(64, 3, np.float32), (1, 2**20, 16, 64))
    page_ids = np.zeros((1, LONG_KEY_COUNT // 2**20), np.int32)
    table = hiptile.PageTable.blocks(page_ids, np.array([LONG_KEY_COUNT]))
    return hiptile.PrefillPlan(q, kv, kv, np.array([0, 384]), table), (q, kv, kv)


def assert_plan_is_usable(plan, qkv):
    table = hiptile.PageTable.blocks(np.array([[0]]), np.array([100]))
    plan.update(np.array([0, 384]), table)
    np.testing.assert_allclose(plan.run(*qkv), 3, rtol=1e-5)


def run_parallel_calls():
    plan, qkv = make_plan(256, 512, 4)
    np.testing.assert_allclose(plan.run(*qkv), 3, rtol=1e-5)
    assert hiptile.sum(np.ones(2**21, np.int32)) == 2**21


def run_in_child(function):
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(TIMEOUT_SECONDS)
            function()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def assert_runs_on_three_threads():
    run_parallel_calls()
    assert count_threads() == 3


def start_long_call(plan, qkv):
    """Returns once the call has started the two helper threads."""
    hiptile.set_num_threads(3)
    expected_count = count_threads() + 3
    threading.Thread(target=plan.run, args=qkv, daemon=True).start()
    wait_until(lambda: count_threads() == expected_count)


@contextlib.contextmanager
def handle_timer_signal(handler):
    """Calls `handler` after 50 ms of the process's CPU time."""
    signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def assert_interrupted(function, *arguments, **options):
    try:
        with handle_timer_signal(lambda *_: signal.raise_signal(signal.SIGINT)):
            function(*arguments, **options)
    except KeyboardInterrupt:
        return
    raise AssertionError("the call was not interrupted")


def check_fork_after_small_and_parallel_calls():
    def run_child_and_grandchild():
        assert_runs_on_three_threads()
        run_in_child(assert_runs_on_three_threads)

    hiptile.set_num_threads(3)
    plan, qkv = make_plan(4, 4)
    plan.run(*qkv)
    run_in_child(assert_runs_on_three_threads)
    run_parallel_calls()
    run_in_child(run_child_and_grandchild)


def check_fork_while_another_thread_runs_the_plan():
    def run_child():
        assert_plan_is_usable(plan, qkv)
        assert_runs_on_three_threads()
        hiptile.check_errors()

    plan, qkv = make_long_plan()
    start_long_call(plan, qkv)
    run_in_child(run_child)


def check_short_call_finishes_before_long_call():
    start_long_call(*make_long_plan())
    run_parallel_calls()


def check_failed_thread_creation():
    hiptile.set_num_threads(1)
    run_parallel_calls()
    plan, qkv = make_plan(256, 512, 4)
    out, initial_count = np.zeros_like(qkv[0]), count_threads()
    hiptile.set_num_threads(3)
    # A thread's stack of 2 MiB does not fit under this limit.
    mapped_bytes = (
        int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    )
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 2**20, limits[1]))
    for _ in range(2):
        plan.run(*qkv, out=out)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert count_threads() == initial_count
    np.testing.assert_allclose(out, 3, rtol=1e-5)
    run_parallel_calls()
    assert count_threads() == initial_count + 2


def check_thread_count_limits_threads_and_changes_no_bit():
    rng, initial_count = np.random.default_rng(0), count_threads()
    # One query on many keys is split along the keys.
    q, kv = (rng.standard_normal((length, 1, 64), np.float32) for length in (1, 20000))
    table, results = hiptile.PageTable.ragged(np.array([0, 20000])), set()
    for count in 1, 5, 2, 1:
        hiptile.set_num_threads(count)
        assert hiptile.get_num_threads() == count
        results.add(hiptile.prefill(q, kv, kv, np.array([0, 1]), table).tobytes())
        run_parallel_calls()
        wait_until(lambda count=count: count_threads() == initial_count + count - 1)
    assert len(results) == 1


def check_interrupt_ends_attention():
    for count in 1, 3:
        hiptile.set_num_threads(count)
        plan, qkv = make_long_plan()
        assert_interrupted(plan.run, *qkv)
        assert_plan_is_usable(plan, qkv)


def check_interrupt_ends_view_operations():
    for count in 1, 3:
        hiptile.set_num_threads(count)
        for shape, axis in ((2**46,), None), ((2**16, 2**30), 1), ((2**34, 2**12), 0):
            assert_interrupted(hiptile.sum, np.broadcast_to(np.float64(1), shape), axis)
        # These take seconds, and touch only the start of `out`.
        for function, shape, options in (
            (hiptile.gelu, (2**28,), {}),
            (hiptile.logcumsumexp, (2**28,), {"axis": 0}),
            (hiptile.logcumsumexp, (16, 2**24), {"axis": 1}),
        ):
            out = np.zeros(shape, np.float64)
            assert_interrupted(
                function, np.broadcast_to(np.float64(1), shape), out=out, **options
            )
            assert out.flat[0] != 0 and out.flat[-1] == 0
        run_parallel_calls()


def check_signal_handler_can_return_and_call_the_library():
    def handle_first_signal(*_):
        run_parallel_calls()
        try:
            plan.run(*qkv)
        except ValueError as error:
            messages.append(str(error))
        signal.signal(signal.SIGVTALRM, handle_second_signal)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)

    def handle_second_signal(*_):
        raise TimeoutError("second signal")

    hiptile.set_num_threads(2)
    (plan, qkv), messages = make_long_plan(), []
    try:
        with handle_timer_signal(handle_first_signal):
            plan.run(*qkv)
    except TimeoutError as error:
        messages.append(str(error))
    assert len(messages) == 2 and "`plan` is running on this thread" in messages[0]
    assert_plan_is_usable(plan, qkv)


if __name__ == "__main__":
    # A shell ignores SIGINT in its background jobs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]]()
    # Finalization would free the operands of a daemon thread's call.
    os._exit(0)
