"""Networks in the style of the snnTorch and SpikingJelly tutorials, with each library's usual simulation loop.

Each builder returns the module, and a function that maps (batch, steps, ...) input to the output summed over steps.
"""

import torch
from torch import nn


class LambdaModule(nn.Module):
    """A module with the given submodules, whose forward pass is `forward(self, x)`."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def build_snntorch_mlp(side, width, class_count):
    import snntorch as snn

    def forward(net, x):
        mem1, mem2, spikes, voltages = net.lif1.init_leaky(), net.lif2.init_leaky(), [], []
        for step in range(len(x)):
            hidden, mem1 = net.lif1(net.fc1(x[step].flatten(1)), mem1)
            out, mem2 = net.lif2(net.fc2(hidden), mem2)
            spikes.append(out)
            voltages.append(mem2)
        return torch.stack(spikes), torch.stack(voltages)

    hidden = 16 * width
    layers = {"fc1": nn.Linear(2 * side * side, hidden), "lif1": snn.Leaky(0.95), "fc2": nn.Linear(hidden, class_count)}
    net = LambdaModule(forward, **layers, lif2=snn.Leaky(torch.linspace(0.5, 0.9, class_count), learn_beta=True))
    return net, lambda x: net(x.transpose(0, 1))[0].sum(0)


def build_snntorch_cnn(side, width, class_count):
    import snntorch as snn
    from snntorch import surrogate, utils

    def make_leaky(**options):
        return snn.Leaky(0.5, spike_grad=surrogate.atan(), init_hidden=True, **options)

    feature_count = 4 * width * (((side - 4) // 2 - 2) // 2) ** 2
    net = nn.Sequential(
        *(nn.Conv2d(2, width, 5), nn.MaxPool2d(2), make_leaky()),
        *(nn.Conv2d(width, 4 * width, 3), nn.MaxPool2d(2), make_leaky()),
        *(nn.Flatten(), nn.Linear(feature_count, class_count), make_leaky(output=True)),
    )

    def run_network(x):
        utils.reset(net)
        return torch.stack([net(frame)[0] for frame in x.unbind(1)]).sum(0)

    return net, run_network


def build_snntorch_recurrent(side, width, class_count):
    import snntorch as snn
    from snntorch import surrogate

    def forward(net, x):
        (spikes, mem1), (syn, mem2), total = net.rlif.init_rleaky(), net.lif.init_synaptic(), 0
        for frame in x.unbind(1):
            spikes, mem1 = net.rlif(net.fc1(frame.flatten(1)), spikes, mem1)
            out, syn, mem2 = net.lif(net.fc2(spikes), syn, mem2)
            total = total + out
        return total

    hidden, options = 16 * width, {"spike_grad": surrogate.fast_sigmoid()}
    layers = {"fc1": nn.Linear(2 * side * side, hidden), "rlif": snn.RLeaky(0.9, linear_features=hidden, **options)}
    net = LambdaModule(forward, **layers, fc2=nn.Linear(hidden, class_count), lif=snn.Synaptic(0.8, 0.7, **options))
    return net, net


def _attach_spikingjelly_runner(net, *, multi_step):
    from spikingjelly.activation_based import functional

    def run_network(x):
        functional.reset_net(net)
        return net(x.transpose(0, 1)).sum(0) if multi_step else sum(map(net, x.unbind(1)))

    functional.set_step_mode(net, "m" if multi_step else "s")
    return net, run_network


def build_spikingjelly_recurrent(side, width, class_count):
    from spikingjelly.activation_based import layer, neuron

    hidden = 16 * width
    net = nn.Sequential(
        *(layer.Flatten(), layer.Linear(2 * side * side, hidden), neuron.LIFNode(2.0, decay_input=False)),
        layer.LinearRecurrentContainer(neuron.IFNode(v_reset=None, detach_reset=True), hidden, hidden),
        *(layer.Linear(hidden, class_count), neuron.LIFNode(2.0)),
    )
    return _attach_spikingjelly_runner(net, multi_step=False)


def build_spikingjelly_cnn(side, width, class_count):
    from spikingjelly.activation_based import layer, neuron, surrogate

    def make_block(in_channels):
        lif = neuron.LIFNode(surrogate_function=surrogate.ATan(), detach_reset=True)
        return (
            layer.Conv2d(in_channels, width, 3, padding=1, bias=False),
            layer.BatchNorm2d(width),
            lif,
            layer.MaxPool2d(2),
        )

    net = nn.Sequential(
        *(*make_block(2), *make_block(width), layer.Flatten(), layer.Dropout(0.5)),
        *(layer.Linear(width * (side // 4) ** 2, 4 * class_count), neuron.ParametricLIFNode(), layer.VotingLayer(4)),
    )
    return _attach_spikingjelly_runner(net, multi_step=True)


def build_spikingjelly_resnet(side, width, class_count):
    from spikingjelly.activation_based import layer, neuron

    def make_unit(in_channels, stride=1):
        conv = layer.Conv2d(in_channels, width, 3, stride, 1, bias=False)
        return nn.Sequential(conv, layer.BatchNorm2d(width), neuron.IFNode(detach_reset=True))

    def forward(net, x):
        x = net.stem(x)
        x = net.second(net.first(x)) + x
        return net.fc(net.pool(x).flatten(2))

    output_layers = {"pool": layer.AdaptiveAvgPool2d(1), "fc": layer.Linear(width, class_count)}
    return _attach_spikingjelly_runner(
        LambdaModule(forward, stem=make_unit(2, 2), first=make_unit(width), second=make_unit(width), **output_layers),
        multi_step=True,
    )


NETWORKS = [
    *(build_snntorch_mlp, build_snntorch_cnn, build_snntorch_recurrent),
    *(build_spikingjelly_recurrent, build_spikingjelly_cnn, build_spikingjelly_resnet),
]


@torch.no_grad()
def calibrate_firing_rates(net, run_network, x, rate=0.05):
    """Scale each spiking module's input weights until it fires at about `rate` on `x`, and return those modules."""
    weights, input_weights, rates = [], {}, {}

    def record_output(module, _, output):
        module_weights = [parameter for name, parameter in module.named_parameters(recurse=False) if name == "weight"]
        weights.extend(module_weights)
        if any(hasattr(module, name) for name in ("threshold", "v_threshold")):
            recurrent_weight = getattr(getattr(module, "recurrent", None), "weight", None)
            input_weights.setdefault(
                module, next(weight for weight in reversed(weights) if weight is not recurrent_weight)
            )
            rates.setdefault(module, []).append(float((output[0] if isinstance(output, tuple) else output).mean()))

    hooks = [module.register_forward_hook(record_output) for module in net.eval().modules()]
    run_network(x)
    for module, weight in input_weights.items():
        for factor in (8, 4, 4, 2, 1.4, 1.2, 1.1):
            weight.mul_(factor if sum(rates[module]) / len(rates[module]) < rate else 1 / factor)
            rates.clear()
            run_network(x)
    for hook in hooks:
        hook.remove()
    return list(input_weights)
