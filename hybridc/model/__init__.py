"""The public `nn.Module` of a compiled spec."""

from hybridc.emit.streams import Stream
from hybridc.model.backbone import Backbone
from hybridc.model.network import Model, compile

__all__ = ["Backbone", "Model", "Stream", "compile"]
