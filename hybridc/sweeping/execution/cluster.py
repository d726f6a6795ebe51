"""Starting a local Ray instance, or connecting to an existing cluster.

By default Ray listens on the network and queries cloud metadata addresses, even with usage statistics disabled.
The instance started here uses only the loopback interface, and requires a token from other local processes.
"""

import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hybridc.errors import Diagnostic, InputError
from hybridc.files import get_cache_directory
from hybridc.sweeping.execution.resources import count_usable_cores

OBJECT_STORE_BYTES = 100 * 2**20  # the object store transfers only weights
MAX_TEMP_PATH_LENGTH = 30  # Ray appends about 70 characters, and a socket path is limited to 103

LOCAL_ADDRESSES = (None, "local")
SESSION_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # callbacks write to relative paths, and Tune's trial directory is temporary
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
}


@cache
def get_loopback_environment() -> dict[str, str]:
    """Return the environment variables that restrict Ray to loopback. They must be set before Ray is imported.

    The result is cached because Ray reads the token once per process.
    """
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    if os.name == "posix" and len(tempfile.gettempdir()) > MAX_TEMP_PATH_LENGTH and "RAY_TMPDIR" not in os.environ:
        variables["RAY_TMPDIR"] = "/tmp"
    return variables


def create_private_home(directory: Path) -> dict[str, str]:
    """Make `directory` the home directory of Ray's processes, and return their environment variables.

    A cluster configuration file in the home directory disables Ray's cloud metadata requests.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(directory),
        "USERPROFILE": str(directory),
        "HYBRIDC_CACHE": str(get_cache_directory("").absolute()),
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": os.environ.get("TRITON_HOME", str(Path.home())),  # so that the kernel cache persists
    }


def get_gpu_environment(device: str, address: str | None) -> dict[str, str]:
    """Return the environment variables that restrict Ray to GPU N if `device` is cuda:N.

    A worker always addresses its assigned GPU as `cuda`.

    Args:
        device: The value of `train.device`.
        address: The address of a Ray cluster, or one of `LOCAL_ADDRESSES`.

    Raises:
        InputError: If cuda:N is requested on a cluster, or CUDA_VISIBLE_DEVICES has no entry N.
    """
    index = device.partition(":")[2]
    if not index:
        return {}
    if address not in LOCAL_ADDRESSES:
        cause = f"train.device is {device}, but the cluster at {address} assigns the GPUs"
        raise InputError(Diagnostic(cause, "Set train.device to cuda."))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return {"CUDA_VISIBLE_DEVICES": index}
    visible_devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if int(index) >= len(visible_devices):
        cause = f"train.device is {device}, but CUDA_VISIBLE_DEVICES lists only {len(visible_devices)} GPUs"
        raise InputError(Diagnostic(cause, "Set train.device to cuda."))
    return {"CUDA_VISIBLE_DEVICES": visible_devices[int(index)]}


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` for the duration of the context."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def open_ray_session(address: str | None, device: str) -> Iterator[Path]:
    """Start Ray or connect to a cluster, for the duration of the context.

    Args:
        address: The address of a Ray cluster, or one of `LOCAL_ADDRESSES` to start a local instance.
        device: The value of `train.device`.

    Yields:
        A temporary directory, which is removed on exit.
    """
    is_local, gpu_environment = address in LOCAL_ADDRESSES, get_gpu_environment(device, address)
    with (
        override_environment(SESSION_ENVIRONMENT | (get_loopback_environment() if is_local else {})),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        import ray

        if ray.is_initialized():
            remedy = "Call ray.shutdown() first, and pass `address` to use that cluster."
            raise InputError(Diagnostic("this process is already connected to Ray", remedy))
        session_directory = None
        try:
            if is_local:
                session_directory = _start_local_ray(Path(temporary_directory), gpu_environment)
            else:
                _connect_to_cluster(str(address))
            yield Path(temporary_directory)
        finally:
            ray.shutdown(wait_for_processes=True)
            if session_directory:
                shutil.rmtree(session_directory, ignore_errors=True)


def _start_local_ray(home_directory: Path, gpu_environment: Mapping[str, str]) -> str:
    """Start Ray on loopback, and return its session directory."""
    import ray
    from ray._private import ray_constants, utils

    ray_constants.ENABLE_RAY_CLUSTER = False  # the environment variable has no effect if Ray is already imported
    core_count = min(count_usable_cores(), int(utils.get_num_cpus(override_docker_cpu_warning=True))) or 1
    try:
        with override_environment({**create_private_home(home_directory), **gpu_environment}):
            context: Any = ray.init(  # Ray annotates it with a base class that has no indexing.
                address="local",
                num_cpus=core_count,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.CRITICAL,
                log_to_driver=False,
            )
    except Exception as error:  # Ray raises a plain Exception if its processes take over 30 s to start
        remedy = "If the machine is overloaded, repeat the command with --resume when the load is lower."
        raise InputError(Diagnostic(f"Ray failed to start: {error}", remedy)) from None
    return context["session_dir"]


def _connect_to_cluster(address: str) -> None:
    import ray

    if "://" in address:
        remedy = "Run hybridc on a node of the cluster, with --address auto or the head's HOST:PORT."
        raise InputError(Diagnostic(f"{address} is not the address of a Ray head node", remedy))
    try:
        ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        remedy = "Check it with `ray status`, or omit --address to run on this machine."
        raise InputError(Diagnostic(f"cannot connect to Ray at {address}: {error}", remedy)) from None
