"""Bellmax's files, which are written atomically, hold only data, and can be read by every later release."""
