"""Specs from version 1 to 2, which changed several defaults."""

from hybridc.migrations.records import Record, fill_defaults

_DEFAULTS: Record = {
    "data.check_duration": False,
    "data.clean": False,
    "data.layout": "classes",
    "data.split.draw": "shuffle",
    "data.split.subject": r"(?i)(?<![a-z])(?:user|subject|participant|person)[ _-]?(\d+)",
    "train.floor_count_variance": False,
    "train.initial_rate": 0.01,
    "train.keep": "best",
    "train.rate_band": None,
}


def migrate_spec(raw_fields: Record) -> Record:
    """Return a copy of `raw_fields` in which omitted fields have their version 1 defaults."""
    defaults = dict(_DEFAULTS)
    neuron, task = raw_fields.get("neuron", {}), raw_fields.get("task")
    if isinstance(neuron, dict) and neuron.get("model", "lif") in ("lif", "relu"):
        defaults["neuron.learn"] = ["threshold", "tau_mem", "tau_syn"]
    if isinstance(task, dict) and ("kind", "detect") in [tuple(map(_normalize_word, item)) for item in task.items()]:
        defaults["task.difficult"] = "count"
    if "backbone" in raw_fields:  # Creating the section would hide that it is missing.
        defaults["backbone.if_synaptic_current"] = True
    return fill_defaults(raw_fields, defaults)


def _normalize_word(word: object) -> str:
    return str(word).strip().casefold()
