"""Stored specs from version 2 to 3, which corrected defaults that gave wrong results.

Only stored runs and sweeps are migrated. A new training from a version 2 file uses the corrected defaults.
"""

from hybridc.migrations.records import Record, fill_defaults

_SUBJECT_PATTERN = (
    r"(?:(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:user|subject|subj|sub|participant|person)[ _-]?"
    r"|(?<![A-Za-z\d])[SsP])(\d+)"
)
UNCORRECTED_VALUES: Record = {
    "backbone.count_pooled_spikes": False,
    "backbone.quantize.arithmetic": "wrapping",
    "backbone.variance_floor": 0.0,
    "data.allow_empty_windows": True,
    "data.camera_column": False,
    "data.clean_rule": "rate",
    "data.extended_layouts": False,
    "data.infer_sensor": False,
    "data.split.exclude_inherited": False,
    "data.split.subject": _SUBJECT_PATTERN,
    "head.variance_floor": 0.0,
    "train.freeze_statistics": False,
    "train.long_chain_defaults": False,
    "train.repeat_recalibration": False,
}
"""The values that reproduce the behavior of version 2, by dotted field path."""


def migrate_spec(raw_fields: Record) -> Record:
    """Return a copy of `raw_fields` in which omitted fields select the behavior of version 2."""
    defaults, backbone = dict(UNCORRECTED_VALUES), raw_fields.get("backbone")
    if not isinstance(backbone, dict) or "quantize" not in backbone:
        del defaults["backbone.quantize.arithmetic"]  # Creating the section would enable quantization.
    return fill_defaults(raw_fields, defaults)
