"""Limits in the user's units: each has a price, which learning pays for the cost and which training adjusts."""
