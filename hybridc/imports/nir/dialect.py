"""Infers the time step and the library conventions with which a NIR file was exported."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import nir
import numpy as np

from hybridc.imports.nir.file import NirImportError

# The time step that each library's exporter uses by default to compute its time constants.
DEFAULT_TIME_STEPS = {"snntorch": 1e-4, "spikingjelly": 1e-4, "norse": 1e-3, "sinabs": 1.0}
NORSE_1_1_TIME_STEP = 1e-6  # Norse 1.1 additionally multiplies the time constants by its time step of 1 ms
MAX_TAU_STEPS_FOR_DETECTION = 64  # upper bound on every time constant, in steps, when the library is inferred
MAX_SHORTEST_TAU_STEPS = 1000  # upper bound on the shortest time constant, in steps, when the library is specified
# NIR defines no semantics for metadata, so a key that matches describes dynamics that the node's fields omit.
DYNAMICS_KEY_PATTERN = re.compile(
    r"(^|_)(reset|refractory|refrac|t_ref|v_init|v_min|min_v_mem|norm_input)($|_)", re.IGNORECASE
)


@dataclass(frozen=True)
class Dialect:
    """The conventions for interpreting a NIR file.

    Attributes:
        step: Duration of one time step, in the unit of the file's time constants.
        library: The exporting library, or None if it is unknown.
    """

    step: float
    library: str | None = None


def infer_dialect(
    nodes: Sequence[nir.NIRNode], metadata: Mapping[str, str | float], library: str | None, time_step: float | None
) -> Dialect:
    """Determine the dialect of a file. Few files store their time step, so it is inferred where that is unambiguous.

    Args:
        nodes: All nodes of the file, including those of subgraphs.
        metadata: Metadata of the top-level graph.
        library: The exporting library, if the user specified it.
        time_step: The time step, if the user specified it.

    Raises:
        NirImportError: If the time step is invalid or ambiguous.
    """
    library = library or ("sinabs" if metadata.get("neurons") == "sinabs" else None)
    if (explicit_step := time_step or metadata.get("dt")) is not None:
        if not 0 < float(explicit_step) < np.inf:
            cause = f"invalid time step {explicit_step}; expected a positive finite number"
            raise NirImportError(cause, "Pass --step in seconds.")
        return Dialect(float(explicit_step), library)
    if library == "sinabs":
        return Dialect(DEFAULT_TIME_STEPS[library], library)
    implied_steps, taus = _collect_steps_and_time_constants(nodes)
    if (
        library != "norse"
        and implied_steps
        and min(implied_steps) > 0
        and np.allclose(implied_steps, implied_steps[0], rtol=1e-4, atol=0)
    ):
        return Dialect(float(f"{implied_steps[0]:.5g}"), library)
    if library:
        return Dialect(_get_default_time_step(library, taus), library)
    if not implied_steps and not taus and not any(isinstance(node, nir.Delay) for node in nodes):
        return Dialect(1.0)
    if taus and not implied_steps and (dialect := _detect_library(taus)):
        return dialect
    libraries = ", ".join(DEFAULT_TIME_STEPS)
    remedy = f"Pass the exporting library with --from ({libraries}), or the time step in seconds with --step."
    raise NirImportError("the file does not specify its time step", remedy)


def check_metadata(graph: nir.NIRGraph, time_step: float, prefix: str = "") -> None:
    """Reject a node or subgraph whose metadata has a conflicting `dt` or a key that changes its dynamics.

    Args:
        graph: The graph to check recursively.
        time_step: The expected value of each `dt`.
        prefix: Dotted path of `graph`, with a trailing dot, for error messages.
    """
    for name, node in graph.nodes.items():
        for key, value in (getattr(node, "metadata", None) or {}).items():
            if DYNAMICS_KEY_PATTERN.search(key) or (
                key == "dt" and not np.allclose(value, time_step, rtol=1e-4, atol=0)
            ):
                cause = f"node {prefix + name!r} has unsupported metadata {key} = {str(value)[:40]}"
                remedy = f"Pass --step {value}." if key == "dt" else "Express it in the node's fields, and remove it."
                raise NirImportError(cause, remedy)
        if isinstance(node, nir.NIRGraph):
            check_metadata(node, time_step, f"{prefix}{name}.")


def _collect_steps_and_time_constants(nodes: Sequence[nir.NIRNode]) -> tuple[list[float], list[np.ndarray]]:
    """Return the time steps implied by neurons whose `r` is not 1, and the membrane time constants of the others."""
    implied_steps, taus = [], []
    for node in nodes:
        if (resistance := getattr(node, "r", None)) is None:
            continue
        tau = getattr(node, "tau", getattr(node, "tau_mem", None))
        # Exporters set r = tau / dt, or 1 / dt for an integrator, so that an Euler step adds the input unscaled.
        if not np.allclose(resistance, 1):
            implied_steps += np.ravel((1 if tau is None else tau) / resistance).tolist()
        elif tau is not None:
            taus.append(np.asarray(tau))
    return implied_steps, taus


def _detect_library(taus: Sequence[np.ndarray]) -> Dialect | None:
    """Return the dialect of the exporter that the dtype and magnitude of the time constants `taus` indicate."""
    candidates = (
        ("spikingjelly", DEFAULT_TIME_STEPS["spikingjelly"], np.float64),
        ("norse", NORSE_1_1_TIME_STEP, np.float32),
    )
    for library, dt, dtype in candidates:
        if all(
            tau.dtype == dtype and 1 <= tau.min() / dt <= tau.max() / dt <= MAX_TAU_STEPS_FOR_DETECTION for tau in taus
        ):
            return Dialect(dt, library)
    return None


def _get_default_time_step(library: str, taus: Sequence[np.ndarray]) -> float:
    """Return the default time step of `library`, after checking it against the time constants `taus`."""
    time_step = DEFAULT_TIME_STEPS[library]
    shortest_tau = min((float(tau.min()) for tau in taus), default=time_step)
    if library == "norse" and shortest_tau < time_step * (1 - 1e-6):
        return NORSE_1_1_TIME_STEP
    if shortest_tau > MAX_SHORTEST_TAU_STEPS * time_step:
        cause = (
            f"the shortest time constant, {shortest_tau:g} s, is {shortest_tau / time_step:.0f} default time steps "
            f"of {library}; expected at most {MAX_SHORTEST_TAU_STEPS}"
        )
        raise NirImportError(cause, f"Pass the time step of the export, as in --step {time_step:g}.")
    return time_step
