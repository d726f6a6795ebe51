"""Times the triton backend against SpikingJelly's fused kernels and torch.compile.

python -m benchmarks.gpu DATA [CASE...]
"""

import gc
import sys
from pathlib import Path

import torch

import hybridc
from benchmarks.cases import GPU_CASES
from benchmarks.peers import GPU_SETUPS, Peer
from benchmarks.timing import build_inference_step, build_training_step, measure_best_seconds

HYBRIDC_SETUPS = ("events", "dense")


def measure_setup(case, weights, events, setup):
    """Return milliseconds per batch, and peak MB excluding model and input. Only `events` includes the host copy."""
    torch.compiler.reset()
    model = hybridc.compile(case.build_spec(), backend="triton" if setup in HYBRIDC_SETUPS else "torch").cuda()
    model.load_state_dict(weights)
    backbone = model.backbone if setup in HYBRIDC_SETUPS else Peer(model, setup, case.batch)
    x = events if setup == "events" else events.to_dense().cuda()

    def measure_ms(function):
        return 1000 * measure_best_seconds(lambda: (function(), torch.cuda.synchronize()))

    gc.collect()
    torch.cuda.empty_cache()
    idle_bytes, step = torch.cuda.memory_allocated(), build_training_step(model, backbone, x)
    train_ms = measure_ms(step)
    torch.cuda.reset_peak_memory_stats()  # after the warm-up, since cuDNN's autotuner uses all free memory
    step()
    graph_segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    graph_pool_bytes = sum(segment["total_size"] - segment["allocated_size"] for segment in graph_segments)
    memory_mb = (torch.cuda.max_memory_allocated() + graph_pool_bytes - idle_bytes) / 2**20
    return {"train": train_ms, "infer": measure_ms(build_inference_step(model, backbone, x)), "memory": memory_mb}


def compare_setups(name, data_directory):
    """Yield one line of results for each setup of the case `name`, and then the ratios."""
    model, events = GPU_CASES[name].build_model_and_input(data_directory)
    results = {}
    for setup in (*HYBRIDC_SETUPS, *GPU_SETUPS):
        try:
            results[setup] = measure_setup(GPU_CASES[name], model.state_dict(), events, setup)
        except torch.OutOfMemoryError:
            yield f"{name:9} {setup:18} is out of GPU memory"
            continue
        line = "train {train:8.2f} ms  infer {infer:8.2f} ms  memory {memory:7.0f} MB".format(**results[setup])
        yield f"{name:9} {setup:18} {line}"
    hybridc_result, peers = results["events"], [results[setup] for setup in GPU_SETUPS if setup in results]
    if peers:
        ratios = [
            f"{metric} {min(peer[metric] for peer in peers) / hybridc_result[metric]:.2f}x" for metric in hybridc_result
        ]
        yield f"{name:9} against the best peer in each: {', '.join(ratios)}"


if __name__ == "__main__":
    if not torch.cuda.is_available() or len(sys.argv) < 2:
        sys.exit("This benchmark requires a CUDA device, and a DATA directory that contains nmnist/ and formats/.")
    # The peers keep cuDNN's default of TF32, which is faster and less precise than hybridc's default.
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in sys.argv[2:] or GPU_CASES:
        for line in compare_setups(name, Path(sys.argv[1])):
            print(line, flush=True)
