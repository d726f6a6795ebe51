"""The model in external training code: gradient accumulation, DataLoader and DistributedDataParallel."""

import os
import sys
from functools import partial
from itertools import product

import psutil
import pytest
import torch
from torch import distributed, multiprocessing
from torch.nn import functional
from torch.utils.data import DataLoader

import hybridc
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.training import Trainer
from support.engine_checks import make_random_input
from support.tiny_training import TINY_SPEC, make_samples

# Without batch norm or dropout, the gradients of micro-batches sum to the gradient of the full batch.
SPEC = TINY_SPEC | {"head": {"stacks": []}}


def build_model_and_batch():
    torch.manual_seed(0)
    model = hybridc.compile(SPEC)
    return model, make_random_input(model, 0, batch_size=4), torch.tensor([0, 1, 1, 0])


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def compute_loss(model, x, labels, *, with_rollout):
    if not with_rollout:
        return functional.cross_entropy(model(x), labels)
    logits, rollout = model(x, return_rollout=True)
    return functional.cross_entropy(logits, labels) + 1e-3 * rollout.spikes.mean()


def compute_full_batch_gradients(*, with_rollout=False):
    model, x, labels = build_model_and_batch()
    compute_loss(model, x, labels, with_rollout=with_rollout).backward()
    return get_gradients(model)


def test_gradients_accumulate_and_no_grad_builds_no_graph():
    model, x, labels = build_model_and_batch()
    for batch_slice in (slice(2), slice(2, 4)):
        (functional.cross_entropy(model(x[batch_slice]), labels[batch_slice]) / 2).backward()
        with torch.no_grad():
            assert model(x).grad_fn is None
    torch.testing.assert_close(get_gradients(model), compute_full_batch_gradients(), atol=1e-4, rtol=1e-4)


def test_dtype_round_trip_preserves_outputs():
    model, x, _ = build_model_and_batch()
    expected, _ = model(x), model.step(x)
    torch.testing.assert_close(model.to(torch.float64)(x).float(), expected)
    assert torch.equal(model.to("cpu", torch.float32)(x), expected) and model.backend == "event"


def collate_samples(spec, samples):
    events, labels = zip(*samples, strict=True)
    return hybridc.EventBatch.from_events(events, spec), torch.tensor(labels)


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_data_loader_workers_return_event_batches():
    model, x, _ = build_model_and_batch()
    model(x)  # starts the engine's threads before the workers are forked
    expected, actual = (
        [
            model(x)
            for x, _ in DataLoader(
                make_samples(8), 4, collate_fn=partial(collate_samples, model.spec), num_workers=worker_count
            )
        ]
        for worker_count in (0, 2)
    )
    assert len(expected) == 2 and all(map(torch.equal, expected, actual))


def run_ddp_worker(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=2)
    model, x, labels = build_model_and_batch()
    ddp_model = torch.nn.parallel.DistributedDataParallel(model)
    for with_rollout in (True, False):
        model.zero_grad()
        compute_loss(ddp_model, x[rank::2], labels[rank::2], with_rollout=with_rollout).backward()
        torch.save(get_gradients(model), directory / f"{rank}-{with_rollout}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="uses the Linux name of the loopback interface")
@pytest.mark.slow
def test_distributed_data_parallel_matches_full_batch(tmp_path, root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    multiprocessing.spawn(run_ddp_worker, (tmp_path,), nprocs=2)
    for rank, with_rollout in product(range(2), (True, False)):
        reduced_gradients = torch.load(tmp_path / f"{rank}-{with_rollout}.pt")
        torch.testing.assert_close(
            reduced_gradients, compute_full_batch_gradients(with_rollout=with_rollout), atol=1e-4, rtol=1e-4
        )


def test_forward_optionally_returns_rollout_and_all_outputs():
    model = hybridc.compile(SPEC, {"outputs.count": 3}, backend="torch")
    x = make_random_input(model, 0, batch_size=4)
    expected = model.backbone.rollout(x, noise=torch.Generator().manual_seed(0))
    outputs, rollout = model(x, return_rollout=True, every_output=True, noise=torch.Generator().manual_seed(0))
    assert torch.equal(rollout.spikes, expected.spikes) and torch.equal(outputs, model.each_output(expected.counts))
    logits = model(x, noise=torch.Generator().manual_seed(0))
    assert torch.equal(logits, model.head(expected.counts)) and not torch.equal(logits, model(x))


@pytest.mark.parametrize("output_weights", ["last", "uniform"])
def test_trainer_calls_forward_for_each_batch(output_weights):
    spec = load_spec(SPEC, {"train.output_weights": output_weights, "train.backend": "torch"})
    trainer, training_flags = Trainer(spec, load_data(spec)), []
    trainer.model.register_forward_pre_hook(lambda model, _: training_flags.append(model.training))
    trainer.run_epoch()
    assert sum(training_flags) == trainer.batch_count


def test_oversized_model_is_rejected_before_allocation(monkeypatch):
    memory_info = psutil.virtual_memory()._replace(total=2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory_info)
    monkeypatch.setattr("hybridc.model.network.load_module", None)
    with pytest.raises(hybridc.HybridcError, match=r"requires about \d+ GB of memory, but the host has 1 GB\n"):
        hybridc.compile(SPEC, {"backbone.growth": 4000})
    spec = load_spec(SPEC, {"neuron.model": "relu", "input.steps": 20_000, "input.dt_ms": 0.01})
    with pytest.raises(hybridc.HybridcError, match="smaller batches"):
        Trainer(spec, load_data(spec))
