"""A spec's reference to a plug-in: a name such as `focal`, or a mapping such as `{kind: focal, gamma: 2}`."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue

from hybridc.spec.base import Section
from hybridc.spec.fields import Text, ensure_list
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue

MAX_PLUGINS = 64


class PluginSpec(Section):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    kind: Text = Field(min_length=1, max_length=200)
    """The name under which the plug-in is registered. The other keys are its options."""

    @property
    def options(self) -> YamlMapping:
        """The keys other than `kind`, which are passed to the plug-in as keyword arguments."""
        return dict(self.model_extra or {})


def _expand_name_shorthand(value: YamlValue) -> YamlValue:
    return {"kind": value} if isinstance(value, str) else value


Plugin = Annotated[PluginSpec, BeforeValidator(_expand_name_shorthand)]
Plugins = Annotated[tuple[Plugin, ...], Field(max_length=MAX_PLUGINS), BeforeValidator(ensure_list)]
