"""Drivers decide when to collect and learn, and how much of both goes into one compiled call."""
