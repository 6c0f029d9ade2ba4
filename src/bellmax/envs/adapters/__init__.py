"""Adapts other libraries' environments and ids to Gymnasium or to compiled environments."""
