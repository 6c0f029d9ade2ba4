"""Policies as programs that run without Bellmax: StableHLO, ONNX and LiteRT."""
