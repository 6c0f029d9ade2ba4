"""Actors and replay servers on Ray. No other part of Bellmax uses Ray."""
