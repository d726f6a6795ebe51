"""Parallel execution of a function, on PyTorch's OpenMP thread pool where it is available.

PyTorch's OpenMP workers spin for milliseconds after each operation of the head. A separate thread pool would compete
with them for cores, which would cost a quarter of the inference time.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_on_threads(thread_count: int, worker: Callable[[], None]) -> None:
    """Call a function once on each of several threads, wait for all of them, and re-raise an exception if any fails.

    Args:
        thread_count: The maximum number of threads, including the calling thread.
        worker: The function to call.
    """
    if thread_count <= 1:
        worker()
    elif _gomp_parallel is None:
        with ThreadPoolExecutor(thread_count - 1) as pool:
            futures = [pool.submit(worker) for _ in range(thread_count - 1)]
            worker()
        for future in futures:
            future.result()
    else:
        errors: list[BaseException] = []

        def run_worker(_: int | None) -> None:
            try:
                worker()
            except BaseException as error:  # including KeyboardInterrupt, which ctypes would print and ignore
                errors.append(error)

        _gomp_parallel(_Callback(run_worker), None, thread_count, 0)
        if errors:
            raise errors[0]
