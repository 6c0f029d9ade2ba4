"""Actors and replay on Ray. No other part of Bellmax knows of it."""
