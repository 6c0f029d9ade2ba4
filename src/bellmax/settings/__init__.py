"""Frozen settings whose annotations are their validation. Python, TOML and flags all come through here."""

from bellmax.settings.schema import Count, Natural, NonNegative, Positive, Range, Settings, Share, checked

__all__ = ["Count", "Natural", "NonNegative", "Positive", "Range", "Settings", "Share", "checked"]
