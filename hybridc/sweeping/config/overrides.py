"""Application of `--set` overrides to a sweep file."""

from hybridc.spec.parsing.document import Document, find_key, normalize_key
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping, YamlValue
from hybridc.sweeping.config.pruning import get_options
from hybridc.sweeping.config.schema import SweepSpec

SEARCH_SHORTHAND_KEYS = ("repeats", "asha", "stages", "finalists")
"""Fields of `search` that are also accepted at the top level."""


def list_set_sections(document: Document) -> list[FieldPath]:
    """Return the paths of the `set` sections in the sweep `document`: top-level, finalists' and stages'."""
    stages = document.get_value("search", "stages")
    stage_count = len(stages) if isinstance(stages, list) else 0
    sections: list[FieldPath] = [("set",), ("search", "finalists", "set")]
    sections += [("search", "stages", index, "set") for index in range(stage_count)]
    return [section for section in sections if isinstance(document.get_value(*section), dict)]


def apply_override(document: Document, path: str, value: YamlValue) -> None:
    """Apply one override to a sweep file.

    Args:
        document: The sweep file, which is modified in place.
        path: A dotted path into the sweep file. Any other path refers to a spec field, which is then removed from
            `space` and from all `set` sections, so that the override takes precedence.
        value: The new value. None removes an entry of `space`.
    """
    root_key, _, subpath = path.partition(".")
    if normalize_key(root_key) in SEARCH_SHORTHAND_KEYS:
        apply_override(document, f"search.{path}", value)
        return
    if normalize_key(root_key) not in SweepSpec.model_fields:
        root_key, subpath = "set", path
    section, spec_path = _split_section_path(root_key, subpath)
    if not spec_path:
        _expand_boolean_shorthand(document, path)
        document.apply_overrides({path: value})
        return
    if document.get_value(*section) is None:
        _expand_boolean_shorthand(document, path)
        document.apply_overrides({".".join(section): {}})
    entries = document.get_value(*section)
    if not isinstance(entries, dict):
        return  # reported by validation
    if section == ("space",):
        for other_section in list_set_sections(document):
            _remove_path(document.get_value(*other_section), spec_path)
        _set_dotted_path(entries, spec_path, value)
    else:
        if section == ("set",):
            for other_section in (("space",), *list_set_sections(document)):
                _remove_path(document.get_value(*other_section), spec_path)
        entries.pop(spec_path, None)  # reinserted at the end, so that it is applied last
        entries[spec_path] = value
    document.overridden_paths.add((*section, spec_path))


def _split_section_path(root_key: str, subpath: str) -> tuple[tuple[str, ...], str]:
    """Split an override's path into a `space` or `set` section and a spec path, which is empty for other sections."""
    if normalize_key(root_key) in ("set", "space"):
        return (normalize_key(root_key),), subpath
    parent_path, separator, spec_path = subpath.partition(".set.")
    return (normalize_key(root_key), *parent_path.split("."), "set"), spec_path if separator else ""


def _expand_boolean_shorthand(document: Document, path: str) -> None:
    """Replace a boolean such as `asha: true` with an empty mapping if `path` sets one of its fields."""
    keys = path.split(".")
    if len(keys) > 2 and isinstance(document.get_value(*keys[:2]), bool):
        search = document.get_value(keys[0])
        search[find_key(search, keys[1])] = {}


def _remove_path(entries: YamlValue, path: str) -> None:
    """Remove `path` from the `entries` of a `space` or `set` section, including all options and cases."""
    if not isinstance(entries, dict):
        return
    for key, entry in list(entries.items()):
        if f"{normalize_key(key)}.".startswith(f"{normalize_key(path)}."):
            del entries[key]
        elif normalize_key(path).startswith(f"{normalize_key(key)}."):
            for option in get_options(entry) or [entry]:
                _remove_path(option, path[len(key) + 1 :])
            if entry == {}:  # an empty mapping would reset the section to its defaults
                del entries[key]
        if isinstance(entry, dict) and isinstance(entry.get("cases"), dict):
            for case in entry["cases"].values():
                _remove_path(case, path)


def _set_dotted_path(entries: YamlMapping, path: str, value: YamlValue) -> None:
    """Set `path` in nested `entries` whose keys may contain dots. A `value` of None removes the entry."""
    for key, entry in entries.items():
        if path.startswith(f"{key}.") and isinstance(entry, dict):
            _set_dotted_path(entry, path.removeprefix(f"{key}."), value)
            return
    if value is None:
        entries.pop(path, None)
    else:
        entries[path] = value
