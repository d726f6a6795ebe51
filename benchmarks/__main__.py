"""Times hybridc against SpikingJelly and snnTorch.

python -m benchmarks DATA [NAME ...]
"""

import json
import platform
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.cases import CASES
from benchmarks.limits import LIMITS
from benchmarks.matrix import run_case
from benchmarks.peers import SETUPS
from hybridc.backends.event.llvm.jit import get_host_target


def iterate_rows(name, measurement):
    """Yield one table row per mode, which compares hybridc on events and on dense tensors with the fastest peer."""
    case, results = CASES[name], measurement["results"]
    for mode in ("train", "infer", "stream"):
        sorted_results = sorted((result for result in results if mode in result), key=lambda result: result[mode])
        if not sorted_results:
            continue
        events, dense, peer = (
            next(result for result in sorted_results if result["setup"] in setups)
            for setups in (["events"], ["dense"], SETUPS)
        )
        times_ms = [f"{1000 * result[mode] / case.batch:.3g}" for result in (events, peer)]
        ratios = [f"{peer[mode] / result[mode]:.1f}" for result in (events, dense)]
        memory = [f"{result['memory']:.0f}" if mode == "train" else "" for result in (events, peer)]
        yield name, f"{measurement['rate']:.2%}", mode, *times_ms, f"{peer['setup']}/{peer['piece']}", *ratios, *memory
        if case.headline:
            emitted_result = next(result for result in sorted_results if result["setup"] == "emitted")
            eager_result = next(
                result for result in sorted_results if result["setup"] in SETUPS and result["setup"] != "sj-compiled"
            )
            times_ms = [f"{1000 * result[mode] / case.batch:.3g}" for result in (emitted_result, eager_result)]
            ratio = f"{eager_result[mode] / emitted_result[mode]:.2f}"
            yield (
                name,
                "",
                f"{mode}, model.py",
                *times_ms,
                f"{eager_result['setup']}/{eager_result['piece']}",
                "",
                ratio,
            )


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="A directory with nmnist/, ncars/ and formats/.")],
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {', '.join([*CASES, *LIMITS])}.")] = None,
    log: Annotated[Path | None, typer.Option(help="Append every measurement to this file, as JSON lines.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"Repeatable. Default: all of {', '.join(SETUPS)}.")] = None,
):
    """Time hybridc against SpikingJelly and snnTorch. The machine should otherwise be idle."""
    if unknown_names := set(names or ()) - {*CASES, *LIMITS}:
        raise typer.BadParameter(f"unknown benchmark {', '.join(unknown_names)}")
    console = Console(width=150)
    console.print(
        f"{platform.system()}, {get_host_target().cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    columns = "case, firing, mode, ms per sample, peer's ms, fastest peer, ratio, ratio (dense), MB, peer's MB"
    table = Table(*columns.split(", "))
    for name in names or [*CASES, *LIMITS]:
        console.print(f"timing {name}")
        measurement = run_case(CASES[name], data, peer or SETUPS) if name in CASES else LIMITS[name](data)
        if log:
            with log.open("a") as file:
                print(json.dumps({name: measurement}), file=file)
        if name in CASES:
            for row in iterate_rows(name, measurement):
                table.add_row(*row)
        else:
            console.print(measurement)
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
