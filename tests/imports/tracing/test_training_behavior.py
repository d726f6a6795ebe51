"""Tests that `from_torch` preserves training behavior, or raises an error that names the module and the cause."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

import hybridc

snn = pytest.importorskip("snntorch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
STEP_COUNT = 5


class Network(nn.Module):
    """A time loop over the modules `fc`, `lif` and `out`. `compute_drive` returns the input of `lif` at step t."""

    def __init__(self, compute_drive=lambda net, x, t: net.fc(x), **modules):
        super().__init__()
        self.compute_drive = compute_drive
        default_modules = {"fc": nn.Linear(16, 8), "lif": make_leaky(), "out": nn.Linear(8, 3)}
        for name, module in (default_modules | modules).items():
            self.add_module(name, module)

    def forward(self, x):
        self.lif.reset_mem()
        return torch.stack([self.out(self.lif(self.compute_drive(self, x[t], t))) for t in range(STEP_COUNT)])


class ComputedLinear(nn.Linear):
    def __init__(self, compute_weight):
        super().__init__(16, 8)
        self.compute_weight = compute_weight

    def forward(self, x):
        return functional.linear(x, self.compute_weight(self), self.bias)


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-10, 10)


def make_leaky(beta=0.8, **options):
    return snn.Leaky(beta, threshold=0.3, init_hidden=True, **options)


def sample_spikes(*frame_shape):
    return (torch.rand(4, STEP_COUNT, *frame_shape or (16,)) < 0.3).float()


def apply_mutation(module, mutate):
    mutate(module)
    return module


def count_trainable_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def train_three_steps(module, compute_logits):
    optimizer = torch.optim.Adam([tensor for tensor in module.train().parameters() if tensor.requires_grad], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(compute_logits(), torch.arange(4) % 3).backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def prune_layers(net):
    prune.l1_unstructured(net.fc, "weight", 0.75)
    prune.l1_unstructured(net.out, "weight", 0.5)


def freeze_tensors(net):
    net.fc.weight.requires_grad_(False)
    net.out.bias.requires_grad_(False)


def run_without_gradient(net, x, t):
    with torch.no_grad():
        return net.fc(x)


def apply_fixed_mask(layer):
    return layer.weight * (torch.arange(16) % 2).to(layer.weight)


SUPPORTED_NETWORKS = {
    "pruning": lambda: apply_mutation(Network(), prune_layers),
    "mask in forward": lambda: Network(fc=ComputedLinear(apply_fixed_mask)),
    "frozen tensors": lambda: apply_mutation(Network(), freeze_tensors),
    "frozen computed weight": lambda: Network(fc=ComputedLinear(lambda fc: fc.weight.sign()).requires_grad_(False)),
    "learned scalar and vector": lambda: Network(
        lif=make_leaky(torch.full((8,), 0.7), learn_beta=True, learn_threshold=True)
    ),
    "float64": lambda: Network(out=nn.Identity()).double(),
    "forward hook": lambda: apply_mutation(
        Network(), lambda net: net.lif.register_forward_hook(lambda *args: args[2] * 2)
    ),
    "logging forward hook": lambda: apply_mutation(
        Network(), lambda net: net.lif.register_forward_hook(lambda *args: print(args[2].sum().item()))
    ),
    "no-op backward hook": lambda: apply_mutation(
        Network(), lambda net: net.out.register_full_backward_hook(lambda *_: None)
    ),
}


@pytest.mark.parametrize("case", SUPPORTED_NETWORKS)
def test_imported_model_trains_like_original(case):
    net = SUPPORTED_NETWORKS[case]()
    x = sample_spikes().to(net.fc.bias)
    model = hybridc.from_torch(net, x)
    assert model.backend == "event" and count_trainable_parameters(model) == count_trainable_parameters(net)
    assert all(parameter.grad is None for parameter in net.parameters())
    reference_model = hybridc.compile(model.spec, backend="torch")
    reference_model.load_state_dict(model.state_dict())
    train_three_steps(reference_model, lambda: reference_model(x))
    train_three_steps(net, lambda: net(x.transpose(0, 1)).sum(0))
    torch.testing.assert_close(reference_model(x), net(x.transpose(0, 1)).sum(0).float(), atol=1e-3, rtol=1e-3)


def test_pruned_weights_stay_zero_after_saving(tmp_path):
    x = sample_spikes()
    model = hybridc.load(hybridc.save(hybridc.from_torch(SUPPORTED_NETWORKS["pruning"](), x), tmp_path / "run"))
    train_three_steps(model, lambda: model(x))
    assert model.backend == "event"
    weights = [tensor for key, tensor in model.state_dict().items() if key.endswith("weight")]
    assert [int((weight == 0).sum()) for weight in weights] == [96, 12]


def test_layer_under_no_grad_is_frozen():
    model = hybridc.from_torch(Network(run_without_gradient), sample_spikes())
    assert model.spec.backbone.layers["lif"].frozen == ("weight", "bias")


@pytest.mark.parametrize("affine", [False, True])
def test_norm_adds_no_trainable_parameters(affine):
    norms = [nn.BatchNorm1d(size, affine=affine) for size in (8, 8, 8)]
    net = Network(fc=nn.Sequential(nn.Linear(16, 8), *norms[:2]), out=nn.Sequential(norms[2], nn.Linear(8, 3)))
    initial_state = copy.deepcopy(net.state_dict())
    assert count_trainable_parameters(hybridc.from_torch(net, sample_spikes())) == count_trainable_parameters(net)
    torch.testing.assert_close(net.state_dict(), initial_state)


def test_norm_preserves_eps_and_momentum(caplog):
    norms = nn.BatchNorm1d(8, eps=0.1, momentum=0.02), nn.BatchNorm1d(8, eps=0.01, momentum=None)
    net = Network(fc=nn.Sequential(nn.Linear(16, 8), norms[0]), out=norms[1])
    model = hybridc.from_torch(net, sample_spikes())
    actual = [(module.eps, module.momentum) for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    assert actual == [(0.1, 0.02), (0.01, None)]
    assert model.spec.backbone.variance_floor == model.spec.head.variance_floor == 0
    assert "use running statistics, not batch statistics: 'lif'" in caplog.text


def test_torch_dropout_resamples_mask_at_each_step():
    def compute_drive(net, x, t):
        return net.fc(functional.dropout(x, 0.1)) if net.training else net.fc(x)

    net, x = Network(compute_drive, out=nn.Sequential(nn.Dropout(0.4), nn.Linear(8, 3))), sample_spikes()
    model = hybridc.from_torch(net, x)
    actual = [(layer.dropout, layer.resample) for layer in model.spec.backbone.layers.values()]
    assert actual == [(0.1, True), (0.4, True)]
    assert model(x).equal(model(x)) and model.backend == "event"
    assert not model.train()(x).equal(model(x))


def test_spikingjelly_dropout_reuses_mask_and_voting_has_no_parameters():
    layer, neuron = (pytest.importorskip(f"spikingjelly.activation_based.{name}") for name in ("layer", "neuron"))
    net = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), neuron.IFNode(0.2), layer.Dropout2d(0.2), nn.Flatten(), nn.Linear(16, 6)),
        *(neuron.IFNode(0.2), layer.Dropout(0.3), layer.VotingLayer(2)),
    )
    model = hybridc.from_torch(net, sample_spikes(2, 4, 4))
    layers = (model.graph.backbone.layers[0], model.graph.head.stacks[0].layers[0])
    actual = [(layer.dropout, layer.drops_channels, layer.resamples_mask) for layer in layers]
    assert actual == [(0.2, True, False), (0.3, False, False)]
    assert count_trainable_parameters(model) == count_trainable_parameters(net)


def binarize_weight(layer):
    return layer.weight + (0.25 * layer.weight.sign() - layer.weight).detach()


def clamp_weight_in_place(layer):
    layer.weight.data.clamp_(-1, 1)
    return layer.weight


def replace_weight_data(layer):
    layer.weight.data = layer.weight.data.clamp(-1, 1)
    return layer.weight


def build_tied_network():
    net = Network(lambda net, x, t: net.second(net.fc(x)), second=nn.Linear(8, 8), out=nn.Linear(8, 8))
    net.out.weight = net.second.weight
    return net


def build_per_step_norms(scales):
    norms = snn.BatchNormTT1d(8, STEP_COUNT)
    for norm, scale in zip(norms, scales, strict=True):
        norm.weight.data.fill_(scale)
    return Network(lambda net, x, t: net.norms[t](net.fc(x)), norms=norms)


def build_computed_leak():
    def compute_drive(net, x, t):
        net.lif.beta = net.logit.weight.sigmoid()[0, 0]
        return net.fc(x)

    return Network(compute_drive, logit=nn.Linear(1, 1, bias=False))


def clamp_voltage(net, x, t):
    net.lif.mem = net.lif.mem.clamp(min=-100)
    return net.fc(x)


def add_training_noise(net, x, t):
    return net.fc(x) + 1e-6 * torch.randn(8) * net.training


def run_norm_in_eval_mode(net, x, t):
    return net.norm.eval()(net.fc(x))


def build_fake_quantization():
    return Network(fc=ComputedLinear(lambda fc: torch.fake_quantize_per_tensor_affine(fc.weight, 0.01, 0, -128, 127)))


COMPUTED_WEIGHT_MESSAGE = "module 'fc' has a weight that is computed"
GRADIENT_MISMATCH_MESSAGE = "module 'fc' has a gradient for .* that differs"
INFERENCE_ONLY_NETWORKS = {
    "binarized": (lambda: Network(fc=ComputedLinear(binarize_weight)), COMPUTED_WEIGHT_MESSAGE),
    "fake quantization": (build_fake_quantization, COMPUTED_WEIGHT_MESSAGE),
    "weight norm": (lambda: Network(fc=parametrizations.weight_norm(nn.Linear(16, 8))), COMPUTED_WEIGHT_MESSAGE),
    "weight norm hook": (lambda: Network(fc=nn.utils.weight_norm(nn.Linear(16, 8))), COMPUTED_WEIGHT_MESSAGE),
    "spectral norm": (lambda: Network(fc=parametrizations.spectral_norm(nn.Linear(16, 8))), COMPUTED_WEIGHT_MESSAGE),
    "inactive clamp": (
        lambda: Network(fc=parametrize.register_parametrization(nn.Linear(16, 8), "weight", nn.Hardtanh())),
        COMPUTED_WEIGHT_MESSAGE,
    ),
    "weight-dependent mask": (
        lambda: Network(fc=ComputedLinear(lambda fc: fc.weight * (fc.weight > 0))),
        COMPUTED_WEIGHT_MESSAGE,
    ),
    "DropConnect": (
        lambda: Network(fc=ComputedLinear(lambda fc: functional.dropout(fc.weight, 0.5, fc.training))),
        COMPUTED_WEIGHT_MESSAGE,
    ),
    "in-place write": (lambda: Network(fc=ComputedLinear(clamp_weight_in_place)), "'fc' overwrites .* 'fc.weight'"),
    "assignment to data": (lambda: Network(fc=ComputedLinear(replace_weight_data)), "'fc' overwrites .* 'fc.weight'"),
    "tied weights": (build_tied_network, "'out' shares the parameter 'out.weight' with module 'second'"),
    "computed leak": (build_computed_leak, "'lif' has a beta that is computed"),
    "tensor hook": (
        lambda: apply_mutation(Network(), lambda net: net.fc.weight.register_hook(torch.relu)),
        GRADIENT_MISMATCH_MESSAGE,
    ),
    "module hook": (
        lambda: apply_mutation(
            Network(), lambda net: net.out.register_full_backward_hook(lambda _, grads, __: (grads[0] / 2,))
        ),
        GRADIENT_MISMATCH_MESSAGE,
    ),
    "custom function": (lambda: Network(lambda net, x, t: ClipGradient.apply(net.fc(x))), GRADIENT_MISMATCH_MESSAGE),
    "truncated gradients": (
        lambda: Network(lambda net, x, t: (setattr(net.lif, "mem", net.lif.mem.detach()), net.fc(x))[1]),
        GRADIENT_MISMATCH_MESSAGE,
    ),
    "zero offset": (
        lambda: Network(lambda net, x, t: net.fc(x) + net.offset.bias, offset=nn.LayerNorm(8)),
        "'offset' trains the parameter 'bias'",
    ),
    "noise": (lambda: Network(add_training_noise), "combines a constant"),
    "mode-dependent factor": (
        lambda: Network(lambda net, x, t: net.fc(x) * (1 + 1e-5 * net.training)),
        "differs between training and eval mode",
    ),
    "frozen statistics": (
        lambda: Network(run_norm_in_eval_mode, norm=nn.BatchNorm1d(8)),
        "'norm' has frozen running statistics",
    ),
}


@pytest.mark.parametrize("case", INFERENCE_ONLY_NETWORKS)
def test_unsupported_training_behavior_is_rejected_unless_frozen(case):
    build_network, message = INFERENCE_ONLY_NETWORKS[case]
    net, x = build_network(), sample_spikes()
    with pytest.raises(hybridc.HybridcError, match=rf"(?s){message}.*requires_grad_\(False\)"):
        hybridc.from_torch(net, x)
    model = hybridc.from_torch(net.requires_grad_(False), x)
    assert not count_trainable_parameters(model)


def build_leak_per_neuron():
    leaky = make_leaky(torch.full((4, 6, 6), 0.7), learn_beta=True)
    return Network(fc=nn.Conv2d(2, 4, 3, padding=1), lif=leaky, out=nn.Identity())


@pytest.mark.parametrize(
    ("build_network", "frame_shape", "message"),
    [
        (
            lambda: build_per_step_norms([1] * STEP_COUNT),
            (16,),
            r"a different module .* at each step \('norms.0', 'norms.1'",
        ),
        (lambda: build_per_step_norms([0.5, 0.75, 1, 1.25, 1.5]), (16,), "at each step .'norms.0'"),
        (build_leak_per_neuron, (2, 6, 6), "'lif' learns 144 values of beta"),
        (lambda: Network(clamp_voltage), (16,), "'lif' has a state that external code modifies between steps"),
        (lambda: Network().double(), (16,), r"call \.float\(\)"),
        (lambda: Network().half(), (16,), r"(?s)'fc' has a weight of dtype torch.float16.*\.float\(\)"),
    ],
)
def test_inexpressible_network_is_rejected(build_network, frame_shape, message):
    with pytest.raises(hybridc.HybridcError, match=message):
        hybridc.from_torch(build_network(), sample_spikes(*frame_shape))


@pytest.mark.parametrize(
    ("function_name", "condition"),
    [
        ("bool", lambda net, x: x.mean() > 2),
        ("item", lambda net, x: x.mean().item() > 2),
        ("int", lambda net, x: int(x.mean()) > 2),
        ("float", lambda net, x: float(x.mean()) > 2),
        ("index", lambda net, x: [False, False][x.amax().long()]),
        ("tolist", lambda net, x: x.tolist()[0][0] > 2),
        ("numpy", lambda net, x: x.numpy().mean() > 2),
        ("equal", lambda net, x: torch.equal(x, torch.ones(4, 16))),
        ("nonzero", lambda net, x: len(x.nonzero()) > 100),
        ("indexing", lambda net, x: len(x[x > 0]) > 100),
        ("bool", lambda net, x: net.lif.mem.sum() > 1e3),
    ],
)
def test_data_dependent_control_flow_is_rejected(function_name, condition):
    net = Network(lambda net, x, t: net.fc(x * 0.1 if condition(net, x) else x))
    with pytest.raises(hybridc.HybridcError, match=f"depends on the input with {function_name}"):
        hybridc.from_torch(net, sample_spikes())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_import_ignores_caller_gradient_mode(context):
    net = Network()
    with context():
        model = hybridc.from_torch(net, sample_spikes())
    assert count_trainable_parameters(model) == count_trainable_parameters(net)
