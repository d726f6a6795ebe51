"""The base class of all sections of a spec or sweep file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable group of fields that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
