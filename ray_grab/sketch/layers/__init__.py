"""The built-in layer rules. Importing a family registers it."""

from . import attention, conv, embedding, linear
from .registry import LayerRule, register_layer, rule_for

__all__ = ["LayerRule", "attention", "conv", "embedding", "linear", "register_layer", "rule_for"]
