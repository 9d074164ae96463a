"""ONNX Runtime, imported with its telemetry off. All of ffncc takes `ort` from here."""

import os

# ONNX Runtime reads this as it loads, and otherwise reports its use to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

__all__ = ["ort"]
