"""Using an exported file with NumPy and onnxruntime alone.

As a program, it answers one JSON request on each line: python bare_onnx.py policy.onnx
"""

import json
import os
import sys

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if __name__ == "__main__":  # importing any of these is then an error
    sys.modules.update(dict.fromkeys(["torch", "lowtail", "onnx", "polars", "pandas", "mlflow"]))

import onnxruntime


class Bare:
    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(model, options)
        described = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(value) for key, value in described.items()}

    def request(self, columns):
        """The inputs, from a list for each column."""
        request = {}
        for name, parts in self.metadata["inputs"].items():
            if parts[0]["kind"] == "text":
                request[name] = np.array([[cell or ""] for cell in columns[name]], object)
            else:
                request[name] = np.array([columns[part["name"]] for part in parts], float).T
        request["step"] = np.array(columns["step"])[:, None]
        request["reward_so_far"] = np.array(columns["reward_so_far"], float)[:, None]
        return request | ({"allowed": np.array(columns["allowed"])} if "allowed" in columns else {})

    def run(self, request):
        return dict(zip(self.metadata["outputs"], self.session.run(None, request), strict=True))

    def decide(self, columns):
        return self.run(self.request(columns))


if __name__ == "__main__":
    policy = Bare(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(policy.decide(json.loads(line))["action"].tolist()), flush=True)
