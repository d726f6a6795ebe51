"""Seeded generators of small specs that together cover every feature of a spiking backbone."""

import random
import re

from hybridc.errors import InputError
from hybridc.graph import build_graph, load_spec
from hybridc.neurons.surrogates import BUILTIN_SURROGATES

# For each seed of `make_random_spec`, the layers whose input is too sparse to reach the support of their surrogate.
GRADIENT_FREE_LAYERS = {6: ["l4"], 105: ["l4"]}


def make_random_spec(seed):
    """Return a valid spec dict with an explicit layer graph."""
    rng = random.Random(seed)
    while True:
        try:
            spec = _draw_spec(rng)
            graph = build_graph(load_spec(spec))
        except InputError:
            continue
        if all(_is_input_reachable(graph.backbone, axis) for axis in (0, 1)):
            return spec


def _is_input_reachable(backbone, axis):
    """Return whether every layer depends on the input along `axis`. A strided kernel may cover only padding."""
    reachable_positions = {"input": set(range(backbone.input_shape[1 + axis]))}
    for layer in backbone.layers:
        source_positions = set().union(*(reachable_positions.get(edge.source, ()) for edge in layer.edges))
        starts = [i * layer.stride[axis] - layer.padding[axis] for i in range(layer.shape[1 + axis])]
        reachable_positions[layer.name] = {
            i for i, start in enumerate(starts) if source_positions & set(range(start, start + layer.kernel[axis]))
        }
    return all(reachable_positions.values())


def make_extended_spec(seed):
    """Return a random spec with two outputs, max pools, biases, norms, dilations and learned delays."""
    spec, rng = make_random_spec(seed), random.Random(seed)
    for layer in build_graph(load_spec(spec)).backbone.layers:
        layer_fields = spec["backbone"]["layers"][layer.name]
        if layer.op == "avg_pool":
            layer_fields["op"] = "max_pool"
        if layer.has_fixed_weights:
            continue
        layer_fields |= {"bias": rng.random() < 0.5, "norm": rng.random() < 0.4}
        if layer.op in ("conv", "depthwise") and all(size % 2 for size in layer.kernel) and rng.random() < 0.5:
            padding = [padding + size // 2 for padding, size in zip(layer.padding, layer.kernel, strict=True)]
            layer_fields |= {"dilation": 2, "padding": padding}
        for source in layer_fields["from"]:
            if rng.random() < 0.5:
                learn = rng.choice(["channel", "synapse"]) if layer.groups == 1 else "channel"
                source["delay"] = {"learn": learn, "min": source["delay"], "max": source["delay"] + rng.randint(1, 2)}
    sources = ["input", f"backbone.{rng.choice(list(spec['backbone']['layers']))}"]
    return spec | {"head": {"stacks": [{"layers": {"merge": {"op": "linear", "from": sources, "channels": 4}}}]}}


def make_pooling_spec(seed):
    """Return a spec that max-pools merged spikes and drives, with overlap and padding. Its head has two sources."""
    rng = random.Random(seed)
    window = rng.choice([{}, {"kernel": 3, "stride": 2, "padding": 1}, {"kernel": [2, 5], "stride": [1, 2]}])
    layers = {
        "a": {"channels": rng.choice([3, 9])},
        "b": {"op": "depthwise", "neuron": {"model": rng.choice(["none", "lif"])}},
        "pool": {"op": "max_pool", "from": ["a", {"layer": "b", "delay": seed % 3}], **window},
        "out": {"channels": 4},
    }
    layers["pool"]["merge"] = rng.choice(["add", "concat"])
    head = {"stacks": [{"layers": {"merge": {"op": "linear", "channels": 3, "from": ["input", "backbone.pool"]}}}]}
    spec = {"input": {"size": [7, 10], "steps": 16}, "outputs": {"count": 2}, "task": {"classes": 3}}
    return spec | {"backbone": {"layers": layers}, "head": head}


def make_convertible_spec(seed):
    """Return a random spec of a ReLU network that can be converted to a spiking network."""
    spec = make_random_spec(seed) | {"neuron": {"model": "relu"}, "head": {"stacks": []}, "outputs": {}}
    for layer in spec["backbone"]["layers"].values():
        layer.pop("neuron", None)
        if layer["merge"] == "add":
            layer["from"] = layer["from"][:1]
    return spec


def _draw_spec(rng):
    dt_ms, step_count = rng.choice([0.5, 1, 2]), rng.randint(16, 24)
    spec = {
        "input": {"size": [rng.randint(5, 11), rng.randint(5, 11)], "channels": rng.choice([1, 2, 2, 2, 3])},
        "neuron": _draw_neuron(rng),
        "backbone": {"layers": {}},
        "task": {"classes": 3},
    }
    spec["input"] |= {"dt_ms": dt_ms, "steps": 1000}
    layers = spec["backbone"]["layers"]
    shapes = {"input": (spec["input"]["channels"], *spec["input"]["size"])}
    for index in range(rng.randint(1, 5)):
        layers[f"l{index}"] = _draw_layer(rng, shapes)
        shapes[f"l{index}"] = build_graph(load_spec(spec)).backbone.output.shape
    for name, layer in layers.items():
        _add_recurrence(rng, name, layer, shapes)
    spec["input"]["steps"] = step_count
    stops = sorted(rng.randint(step_count // 2, step_count) for _ in range(rng.randint(1, 3)))
    intervals = [[rng.randrange(stop - 3) * dt_ms, stop * dt_ms] for stop in stops]
    return spec | {"outputs": rng.choice([{"count": rng.randint(1, 2)}, {"intervals_ms": intervals}])}


def _draw_surrogate(rng):
    kind = rng.choice(list(BUILTIN_SURROGATES))
    options = {name: value * rng.choice([1, 0.5]) for name, value in BUILTIN_SURROGATES[kind].options.items()}
    return {"kind": kind, **options}


def _draw_neuron(rng):
    return {
        "model": rng.choice(["lif", "lif", "if"]),
        "threshold": rng.choice([0.4, 0.7, 1.0]),
        "tau_mem_ms": rng.choice([0, 3, 8, 20, 20]),
        "tau_syn_ms": rng.choice([0, 0, 2, 5]),
        "learn": [name for name in ("threshold", "tau_mem", "tau_syn") if rng.random() < 0.5],
        "per": rng.choice(["layer", "layer", "channel"]),
        "surrogate": _draw_surrogate(rng),
        "reset": rng.choice(["subtract", "subtract", "zero"]),
        "detach_reset": rng.random() < 0.4,
    }


def randomize_neurons(spec, seed):
    """Return `spec` with a random built-in model or random equations in each layer. The first layer always spikes."""
    rng = random.Random(seed)
    layers = {}
    for name, layer in spec["backbone"]["layers"].items():
        model = rng.choice(["alif", "adlif", "resonate", *["custom"] * 5, *(["li", "relu", "none"] if layers else [])])
        is_recurrent = any(source["layer"] not in ("input", *layers) for source in layer["from"])
        model = "custom" if is_recurrent and model in ("li", "relu", "none") else model  # these could diverge
        neuron = _draw_equations(rng) if model == "custom" else {"model": model}
        layers[name] = layer | {"neuron": neuron | {"per": rng.choice(["layer", "channel"])}}
    return spec | {"backbone": {"layers": layers}, "neuron": {"surrogate": _draw_surrogate(rng)}}


def _draw_equations(rng):
    """Return a neuron with two state variables. All terms are bounded or damped, so rounding errors do not grow."""
    terms = [
        "g * a",
        "g * a",
        "g * a",
        "g * tanh(a)",
        "g * sigmoid(a - v)",
        "g * sin(a)",
        "g * a / (1 + a**2)",
        "g * min(a, 0.6)",
        "g * log(1 + a * a)",
        "g * sqrt(1 + a * a) - g",
        "g * exp(-a * a)",
        "g * cos(g) * a",
    ]
    input_formulas = [
        "v + input",
        "input + v",
        "v + g * input",
        "v + input + 0.01 * g",
        "beta * v + (1 - 0.5 * beta) * input",
        "v + clamp(input, -2.01, 3.01)",
        f"v + input - 0.1 * ({rng.choice(terms)})",
        "v + input - 0.1 * detach(a)",
    ]
    spike_formulas = [
        "fire(v - threshold)",
        f"fire(v - threshold - ({rng.choice(terms)}))",
        "fire(v / threshold - 1)",
        "fire(v - threshold) + fire(v - 2 * threshold)",
        "fire(v - threshold) * tanh(v)",
        "fire(v - threshold) - fire(-v - 2 * threshold)",
    ]
    reset_formulas = [
        "beta * v - threshold * spike",
        "beta * v * (1 - min(abs(spike), 1))",
        "beta * (v - detach(spike))",
        "-0.1 if spike > 0 else beta * v",
        "beta * v / (1 + 0.1 * abs(v)) - spike",
    ]
    adaptation_formulas = [
        "rho * a + spike",
        "rho * a + (1 - rho) * v",
        "rho * a + g * spike * (1 - tanh(a))",
        "0.1 * dt + 0.5 * a",
    ]
    lines = [f"v = {rng.choice(input_formulas)}", f"spike = {rng.choice(spike_formulas)}"]
    lines += rng.sample([f"v = {rng.choice(reset_formulas)}", f"a = {rng.choice(adaptation_formulas)}"], 2)
    parameters = {
        "threshold": {"value": rng.choice([0.7, [0.6, 1.0]]), "min": 0.01},
        "beta": {"tau_ms": rng.choice([5, 20, [4, 30]])},
        "rho": {"tau_ms": rng.choice([3, 30])},
        "g": {"value": rng.choice([0.3, [0.1, 0.5]]), "min": 0},
    }
    parameters = {name: fields for name, fields in parameters.items() if re.search(rf"\b{name}\b", " ".join(lines))}
    model = {"state": ["v", "a"], "parameters": parameters, "step": "\n".join(lines)}
    return {"model": model, "learn": [name for name in parameters if rng.random() < 0.6]}


def _find_mergeable_layers(shapes, shape, merge):
    first_axis = 0 if merge == "add" else 1
    return [name for name, other_shape in shapes.items() if other_shape[first_axis:] == shape[first_axis:]]


def _draw_layer(rng, shapes):
    previous_layer = list(shapes)[-1]
    merge = rng.choice(["concat", "concat", "add"])
    mergeable_layers = _find_mergeable_layers(shapes, shapes[previous_layer], merge)
    sources = [previous_layer, *rng.choices(mergeable_layers, k=rng.choice([0, 0, 1, 1, 2]))]
    rng.shuffle(sources)
    in_channels = sum(shapes[name][0] for name in sources) if merge == "concat" else shapes[previous_layer][0]
    _, height, width = shapes[previous_layer]
    average_ops = ["avg_pool", "global_avg_pool"] if previous_layer != "input" else []
    pool_ops = ["pool", "pool", *average_ops] if min(height, width) > 1 else []
    op = rng.choice(["conv"] * 5 + ["depthwise", "depthwise", "linear", *pool_ops])
    layer = {"op": op, "merge": merge, "from": [{"layer": name, "delay": rng.randint(0, 4)} for name in sources]}
    if op in ("conv", "linear"):
        layer["channels"] = rng.choice([1, 3, 4, 5, 6, 8, 9, 17])
    if op == "conv" and rng.random() < 0.3:
        layer["groups"] = rng.choice([n for n in range(1, in_channels + 1) if in_channels % n == 0][-3:])
        layer["channels"] = layer["groups"] * rng.randint(1, 3)
    if op in ("conv", "depthwise") and rng.random() < 0.6:
        layer["kernel"] = rng.choice([[1, 1], [2, 2], [3, 3], [5, 5], [1, 3], [3, 2], [4, 1]])
        layer["stride"] = rng.choice([1, 1, 1, 2, [1, 2], [3, 1]])
        if rng.random() < 0.4:
            layer["padding"] = [rng.randint(0, size) for size in layer["kernel"]]
    if op in ("pool", "avg_pool") and rng.random() < 0.25:
        layer["kernel"] = [rng.randint(1, min(3, height)), rng.randint(1, min(3, width))]
    if rng.random() < 0.3:
        layer["neuron"] = dict(rng.sample(sorted(_draw_neuron(rng).items()), 4))
    return layer


def _add_recurrence(rng, name, layer, shapes):
    """Randomly add an edge from the same or a later layer, if that preserves all shapes."""
    preserves_shape = layer["merge"] == "add" or (layer["op"] in ("conv", "linear") and layer.get("groups", 1) == 1)
    later_layers = list(shapes)[list(shapes).index(name) :]
    mergeable_layers = _find_mergeable_layers(shapes, shapes[layer["from"][0]["layer"]], layer["merge"])
    candidates = [source for source in mergeable_layers if source in later_layers]
    if preserves_shape and candidates and rng.random() < 0.5:
        layer["from"].append({"layer": rng.choice(candidates), "delay": rng.randint(1, 4)})
