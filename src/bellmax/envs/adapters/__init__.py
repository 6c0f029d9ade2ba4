"""Other libraries' environments and ids, as Gymnasium or compiled ones."""
