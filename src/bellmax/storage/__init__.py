"""Files: whole or absent, data only, and readable by every later release."""
