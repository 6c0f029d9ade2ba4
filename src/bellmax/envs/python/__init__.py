"""Environments that Python steps: in this process, in workers, or as a ready vector."""
