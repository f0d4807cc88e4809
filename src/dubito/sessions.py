"""Opening an ONNX graph in ONNX Runtime, within the limits that the process was given."""

import os

import onnxruntime

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    # For a program that imported ONNX Runtime before dubito could set the variable.
    onnxruntime.disable_telemetry_events()


def open_session(graph: bytes) -> onnxruntime.InferenceSession:
    """A session on the processor, whose threads sleep when they are idle."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # faults arrive as exceptions; do not print them too
    options.intra_op_num_threads = threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def threads() -> int:
    """How many a session uses. The default counts the host's cores and ignores the usual limits."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
