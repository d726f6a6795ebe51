"""Neuron models and surrogate gradients, each defined once as formulas from which every backend generates code."""

from hybridc.neurons.models import MODELS
from hybridc.neurons.neuron import INPUT, Neuron, Parameter
from hybridc.neurons.surrogates import SURROGATES, Surrogate, surrogate

__all__ = ["INPUT", "MODELS", "SURROGATES", "Neuron", "Parameter", "Surrogate", "surrogate"]
