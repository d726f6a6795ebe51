"""Neuron equations in a spec: their results, their derivatives and their diagnostics."""

import math
import pickle

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridc
from hybridc import neurons
from hybridc.errors import InputError
from hybridc.formulas import (
    FormulaError,
    SourceWriter,
    compute_gradients,
    evaluate_formulas,
    make_symbol,
    parse_expression,
)
from hybridc.formulas.expression import FUNCTIONS, ONE, ZERO
from hybridc.graph import analyze_graph, build_graph, load_spec
from hybridc.neurons.surrogates import find_window_start, parse_surrogate
from hybridc.spec import dump_spec
from hybridc.spec.neuron import LAYER_ATTRIBUTES

CUSTOM_NEURON_YAML = """\
input: {size: 4, steps: 20, channels: 1}
neuron:
  model:
    state: [v, a]
    parameters:
      beta: {tau_ms: 20}
      rho: {tau_ms: 200}
      gain: {value: 0.5, min: 0}
      threshold: {value: 1.0, min: 0.01}
    step: |
      v = v + input
      spike = fire(v - threshold - gain * a)
      v = beta * v - threshold * spike
      a = rho * a + spike
  learn: [beta, gain]
  per: channel
  surrogate: {formula: "1 / (1 + 4 * excess * excess)"}
backbone: {layers: {only: {channels: 3, kernel: 1, delay: 0}}}
head: {stacks: []}
task: {classes: 2}
"""
CUSTOM_NEURON_SPEC = yaml.safe_load(CUSTOM_NEURON_YAML)
DEFAULT_NEURON_SPEC = {key: value for key, value in CUSTOM_NEURON_SPEC.items() if key != "neuron"}


def compile_with_unit_weights(spec, overrides=None, backend="auto"):
    model = hybridc.compile(spec, overrides, backend)
    torch.nn.init.ones_(model.backbone.layers["only"].weight)
    return model


def compute_outputs(model, drive=0.45):
    return model.backbone.raster(torch.full((1, 20, 1, 4, 4), drive))["only"][0, :, 0, 0, 0].tolist()


def simulate_neuron(model, drive=0.45):
    """Return 20 steps of a built-in model's output, computed without hybridc."""
    beta, v, a, trace = math.exp(-1 / 20), 0.0, 0.0, []
    for _ in range(20):
        v += drive - (a if model == "adlif" else 0)
        spike = v if model == "li" else float(v > 1 + (0.5 * a if model == "alif" else 0))
        if model == "adlif":
            a += (1 - math.exp(-1 / 100)) * (0.05 * v + 0.5 * spike - a)
        if model == "alif":
            a = math.exp(-1 / 200) * a + spike
        v = {"li": beta * v, "if": v - spike}.get(model, beta * v - spike)
        if model == "resonate":
            rotated_state = complex(v, beta * a) * complex(math.cos(0.3), math.sin(0.3))
            v, a = rotated_state.real, rotated_state.imag
        trace.append(spike)
    return trace


@pytest.mark.parametrize("backend", ["event", "torch"])
@pytest.mark.parametrize("name", ["lif", "if", "alif", "adlif", "resonate", "li"])
def test_builtin_models_match_documented_equations(name, backend):
    neuron = {"model": name} | ({"parameters": {"omega": 0.3}} if name == "resonate" else {})
    actual = compute_outputs(compile_with_unit_weights(DEFAULT_NEURON_SPEC | {"neuron": neuron}, backend=backend), 0.47)
    assert actual == pytest.approx(simulate_neuron(name, 0.47), abs=1e-5) and any(actual)


def test_custom_equations_define_layer_and_parameters():
    model = compile_with_unit_weights(CUSTOM_NEURON_SPEC)
    assert compute_outputs(model) == simulate_neuron("alif") != simulate_neuron("lif")
    shapes = {name: tuple(p.shape) for name, p in model.backbone.layers["only"].named_parameters()}
    assert shapes == {"weight": (3, 1, 1, 1), "beta": (3,), "gain": (3,)}
    assert compute_outputs(pickle.loads(pickle.dumps(model))) == simulate_neuron("alif")
    assert load_spec(yaml.safe_load(dump_spec(model.spec))) == model.spec
    analysis = analyze_graph(model.graph)
    assert analysis.layers["only"].time_constants_ms == {"beta": (20, 20), "rho": (200, 200)}
    assert analysis.timescales_ms.membrane == (20, 20)
    assert analysis.parameters == sum(p.numel() for p in model.parameters())
    assert analysis.state_size == 2 * 3 * 16


def test_parameters_are_initialized_over_range_and_clamped_to_bounds():
    overrides = {"neuron.parameters": {"beta": {"tau_ms": [10, 40]}, "gain": {"max": 0.6}}}
    model = compile_with_unit_weights(CUSTOM_NEURON_SPEC, overrides)
    layer = model.backbone.layers["only"]
    assert sorted((-1 / layer.beta.log()).tolist()) == pytest.approx([15, 25, 35], rel=1e-4)
    layer.gain.data, layer.beta.data = torch.tensor([-1.0, 0.2, 3.0]), torch.tensor([-1.0, 0.2, 3.0])
    model.backbone.project()
    assert layer.gain.tolist() == pytest.approx([0, 0.2, 0.6]) and layer.beta.tolist() == pytest.approx([0, 0.2, 1])


@pytest.mark.parametrize("version", [1, 2])
def test_if_neuron_has_no_leak(version):
    spec_with_learning = DEFAULT_NEURON_SPEC | {
        "version": version,
        "neuron": {"learn": ["threshold", "tau_mem", "tau_syn"], "tau_syn_ms": 3},
    }
    for model in (
        compile_with_unit_weights(spec_with_learning, {"neuron.model": "if"}),
        compile_with_unit_weights(DEFAULT_NEURON_SPEC | {"version": version, "neuron": {"model": "if"}}),
    ):
        assert [name for name, _ in model.backbone.layers["only"].named_parameters()] == ["weight", "threshold"]
        assert compute_outputs(model, 0.47) == simulate_neuron("if", 0.47)


def test_version_1_if_neuron_keeps_synaptic_current():
    neuron = {"model": "if", "learn": ["threshold", "tau_mem", "tau_syn"]}
    layer = build_graph(load_spec(DEFAULT_NEURON_SPEC | {"version": 1, "neuron": neuron})).backbone.output
    assert layer.neuron.learned_names == ("threshold", "alpha") and layer.neuron.state == ("voltage", "current")


@pytest.mark.parametrize(
    ("old_text", "new_text", "line", "message"),
    [
        ("gain * a)", "gian * a)", 12, "'gian' is not defined\n  Did you mean 'gain'?"),
        ("fire(v", "fier(v", 12, "'fier' is not a known function"),
        ("a = rho * a + spike", "a = rho * a +", 14, "cannot be parsed"),
        ("a = rho * a + spike", "rho = a", 14, "'rho' cannot be assigned to"),
        ("a = rho * a + spike", "a = rho * a ^ 2", 14, "is not allowed"),
        ("a = rho * a + spike", "a = rho * a / 0", 14, "divides by zero"),
        ("a = rho * a + spike", "a = exp(rho, a)", 14, "wrong number of arguments"),
        ("a = rho * a + spike", "b = rho * a", 10, "never changes the state 'a'"),
        ("a = rho * a + spike", "a = a + spike", 10, "does not use the parameter 'rho'"),
        ("v = v + input", "v = v + 1", 10, "does not depend on `input`"),
        ("v = v + input", "import os", 11, "not an assignment"),
        ("v = v + input", "v = __import__('os').system('true')", 11, "is not allowed"),
        ("v = v + input", "v = v" + " + input" * 100, 11, "chains more than 60"),
        ("v = v + input", "v = " + "(" * 300 + "input" + ")" * 300, 11, "cannot be parsed"),
        ("v = v + input", "v = input" + " " * 9000 + "+ v", 10, "longer than 8,000"),
        ("[beta, gain]", "[beta, gian]", 15, "no parameter 'gian'"),
        ("value: 0.5, min: 0}", "value: -1, min: 0}", 2, "initial value of 'gain' is outside its range"),
        ("      rho: {tau", "      weight: {tau", 7, "'weight' shadows a layer attribute"),
        ("4 * excess", "4 * voltage", 17, "'voltage' is not defined"),
        ("  per: channel", "  reset: zero", 16, "has no effect"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_equations_report_line_and_symbol(old_text, new_text, line, message, tmp_path):
    (tmp_path / "spec.yaml").write_text(CUSTOM_NEURON_YAML.replace(old_text, new_text))
    with pytest.raises(InputError) as error_info:
        load_spec(tmp_path / "spec.yaml")
    assert message in str(error_info.value) and error_info.value.diagnostics[0].line == line


def test_override_of_missing_parameter_is_rejected():
    with pytest.raises(InputError, match=r"tau_mem_ms \(overridden\): has no effect"):
        load_spec(DEFAULT_NEURON_SPEC | {"neuron": {"model": "if"}}, {"neuron.tau_mem_ms": 5})


def test_user_names_do_not_collide_with_generated_code():
    step = "torch = torch + input\nself = fire(torch - term)\nFire = self\nspike = Fire\ntorch = torch - term * spike"
    neuron = {"model": {"state": "torch", "parameters": {"term": 1.0}, "step": step}}
    assert compute_outputs(
        compile_with_unit_weights(DEFAULT_NEURON_SPEC | {"neuron": neuron}, backend="torch"), 0.47
    ) == simulate_neuron("if", 0.47)
    layer = compile_with_unit_weights(DEFAULT_NEURON_SPEC).backbone.layers["only"]
    public_names = {name for name in dir(layer) if not name.startswith(("_", "register_"))}
    assert public_names - LAYER_ATTRIBUTES == {"threshold", "beta", "alpha"}


def test_dumped_spec_stores_registered_surrogate_formula(monkeypatch):
    monkeypatch.setitem(neurons.SURROGATES, "bump", None)

    @hybridc.surrogate
    def bump(math, excess, threshold, *, reach=2.0):
        return math.where((excess > -reach) & (excess < threshold), math.exp(-abs(excess)), 0.0)

    stored_spec = yaml.safe_load(dump_spec(load_spec(DEFAULT_NEURON_SPEC, {"neuron.surrogate": "bump"})))
    del neurons.SURROGATES["bump"]
    layer = compile_with_unit_weights(stored_spec, {"neuron.surrogate.reach": 0.5}).backbone.layers["only"]
    assert layer._compute_grad(torch.tensor([-1.0, -0.25, 2.0]), 1.0).tolist() == pytest.approx([0, math.exp(-0.25), 0])
    neurons.SURROGATES["bump"] = None  # monkeypatch deletes this key at teardown


LEAVES = st.sampled_from(["excess", "threshold", "excess", "0", "1", "0.5", "3"])
UNARY_TEMPLATES = [
    "-{}",
    "abs({})",
    "relu({})",
    "exp(tanh({}))",
    "sigmoid({})",
    "sin({})",
    "cos({})",
    "detach({})",
    "{} ** 2",
]
UNARY_TEMPLATES += ["sqrt(1 + {} ** 2)", "log(1 + abs({}))", "floor({})"]
BINARY_TEMPLATES = [
    "{} + {}",
    "{} - {}",
    "{} * {}",
    "{} / (1 + abs({}))",
    "min({}, {})",
    "{} > {}",
    "where(excess <= {}, 0, {})",
]
FORMULAS = st.recursive(
    LEAVES,
    lambda subformulas: st.builds(
        lambda template, a, b: f"({template.format(a, b)})",
        st.sampled_from(UNARY_TEMPLATES + BINARY_TEMPLATES),
        subformulas,
        subformulas,
    ),
    max_leaves=8,
)
SYMBOLS = {name: make_symbol(name) for name in ("excess", "threshold")}
TORCH_FUNCTIONS = {name: getattr(torch, name, None) for name in FUNCTIONS}


@settings(max_examples=200)
@given(FORMULAS)
def test_random_formulas_round_trip_and_match_torch_gradients(text):
    formula = parse_expression(f"excess * {text} + threshold", SYMBOLS)
    assert parse_expression(SourceWriter({}).format_expression(formula), SYMBOLS) is formula
    leaves = {
        x: torch.linspace(-1.93, 2.1 + i, 7, dtype=torch.double).requires_grad_()
        for i, x in enumerate(SYMBOLS.values())
    }
    functions = TORCH_FUNCTIONS | {
        "where": lambda condition, a, b: torch.where(
            condition, *(torch.as_tensor(x, dtype=torch.double) for x in (a, b))
        )
    }
    expected_grads = torch.autograd.grad(
        evaluate_formulas([formula], dict(leaves), functions)[0].sum(), [*leaves.values()], materialize_grads=True
    )
    actual_grads = evaluate_formulas(
        [compute_gradients([(formula, ONE)]).get(x, ZERO) for x in leaves], dict(leaves), functions
    )
    for actual, expected in zip(actual_grads, expected_grads, strict=True):
        torch.testing.assert_close(actual + 0 * expected, expected)


@settings(max_examples=300)
@given(FORMULAS, FORMULAS, st.sampled_from(["relu({}) * {}", "where({} > 0, {}, 0)", "(excess >= {}) * {}"]))
def test_surrogate_is_zero_below_window_start(left_formula, right_formula, template):
    gradient = parse_surrogate(template.format(left_formula, right_formula), {})
    if (start := find_window_start(gradient)) is not None:
        (bound,) = evaluate_formulas([start], {SYMBOLS["threshold"]: 0.7})
        for margin in (0, 0.1, 5) if bound > -1e30 else ():
            values = {SYMBOLS["excess"]: bound - margin, SYMBOLS["threshold"]: 0.7}
            assert evaluate_formulas([gradient], values) == pytest.approx([0], abs=1e-12)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from(
            [
                *"()[]+-*/<>=,.:;\n\t '\"\\#\0é",
                "**",
                "1e999",
                "9" * 400,
                "excess",
                "exp",
                "lambda",
                " if ",
                " else ",
                "0",
                "where",
                " or ",
            ]
        ),
        max_size=14,
    )
)
def test_arbitrary_text_parses_or_raises_formula_error(tokens):
    try:
        formula = parse_expression("".join(tokens), SYMBOLS)
    except FormulaError as error:
        assert error.cause and error.remedy
    else:
        assert formula.symbols <= SYMBOLS.keys()
