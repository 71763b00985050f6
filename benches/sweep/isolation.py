"""Runs the frameworks in a subprocess, so that a crash, a hang or a corrupted GPU context fails only one call."""

import faulthandler
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _call_worker_function(
    timeout_seconds: float, function_name: str, *arguments: Any
) -> Any:
    faulthandler.enable()
    # This watchdog needs no GIL, so it also ends a call that is blocked in the driver.
    faulthandler.dump_traceback_later(timeout_seconds, exit=True)
    try:
        return getattr(importlib.import_module("worker"), function_name)(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """Calls the functions of worker.py. With `preload`, it imports them in the background."""

    def __init__(self, preload: bool, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._start_process()
        if preload:
            self._pool.submit(_call_worker_function, timeout_seconds, "__dir__")

    def _start_process(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function_name: str, *arguments: Any) -> Any:
        try:
            return self._pool.submit(
                _call_worker_function, self._timeout_seconds, function_name, *arguments
            ).result()
        except Exception:
            self._pool.shutdown()
            self._start_process()
            raise
