"""Removal of the cases and options that `--set` has emptied from a sweep's `space`."""

from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.sweeping.config.space import get_option_labels, join_path

BASE_LABEL = "base"  # the label of a case that leaves the spec unchanged


def get_options(entry: YamlValue) -> list[YamlValue] | None:
    """Return the options of a space `entry` of the form `{choice: [a, b]}` or `[a, b]`, and None for other entries."""
    options = entry.get("choice") if isinstance(entry, dict) else entry
    return options if isinstance(options, list) else None


def prune_space(space: YamlValue, original: YamlValue, prefix: str = "") -> None:
    """Remove the cases, options and entries that overrides have left empty.

    Args:
        space: The unparsed space after the overrides, which is modified in place.
        original: A copy of `space` from before the overrides.
        prefix: The dotted spec path of `space`, if it is a nested mapping.
    """
    if not isinstance(space, dict) or not isinstance(original, dict):
        return
    for key in [key for key in space if key in original and space[key] != original[key]]:
        entry, path = space[key], join_path(prefix, key)
        options, original_options = get_options(entry), get_options(original[key])
        if _has_cases(entry) and _has_cases(original[key]):
            entry["cases"] = _prune_cases(entry["cases"], original[key]["cases"])
        elif options and original_options and {} in options and {} not in original_options:
            # As an option, an empty mapping would reset the section at `path`. As a case, it changes nothing.
            labels = [
                label if option else BASE_LABEL
                for label, option in zip(get_option_labels(options), options, strict=True)
            ]
            cases = {label: {path: option} if option else {} for label, option in zip(labels, options, strict=True)}
            entry = space[key] = {"cases": cases}
        else:
            prune_space(entry, original[key], path)
        if entry == {} or (_has_cases(entry) and not any(entry["cases"].values())):
            del space[key]


def _has_cases(entry: YamlValue) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("cases"), dict)


def _prune_cases(cases: YamlMapping, original: YamlMapping) -> YamlMapping:
    """Merge the emptied cases into one, and relabel a case whose label is the value of a field removed from it."""
    for label, case in cases.items():
        prune_space(case, original.get(label))
    has_empty_case = any(not case and not original.get(label) for label, case in cases.items())
    content_labels = get_option_labels([case or {} for case in cases.values()])
    pruned: YamlMapping = {}
    for (label, case), content_label in zip(cases.items(), content_labels, strict=True):
        original_case = original.get(label)
        if not isinstance(original_case, dict) or not isinstance(case, dict) or case == original_case:
            pruned[label] = case
        elif case:
            removed_values = [str(value) for path, value in original_case.items() if path not in case]
            pruned[content_label if str(label) in removed_values else label] = case
        elif not has_empty_case:
            pruned[label if cases.get(BASE_LABEL) else BASE_LABEL] = case
    return pruned
