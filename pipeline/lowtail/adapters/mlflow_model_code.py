"""The code of an exported MLflow model: a table of raw rows in, a table of decisions out.

This file is copied as it is, and runs without lowtail. All that it knows of a policy it reads from
the ONNX file's metadata.
"""

import json
import os
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

SPACES = " \t\r\n\0\xa0\u200b\u202f\u3000\ufeff"
MICROSECONDS_A_DAY = 86_400e6
PAIRS_A_CHUNK = 4096  # of a row and an action


class ExportedPolicy(PythonModel):
    def load_context(self, context: Any) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the nodes are too small to share between cores
        self._session = onnxruntime.InferenceSession(context.artifacts["policy"], options)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._inputs, self._outputs, self._actions = (
            json.loads(metadata[key]) for key in ("inputs", "outputs", "actions")
        )

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """Unannotated, since MLflow would take annotations for the signature."""
        if model_input.empty:
            raise _refusal("The request has no rows.")
        size = max(1, PAIRS_A_CHUNK // len(self._actions))
        starts = range(0, len(model_input), size)
        return pd.concat(self._decide(model_input.iloc[i : i + size]) for i in starts)

    def _decide(self, rows: pd.DataFrame) -> pd.DataFrame:
        request = self._request(rows)
        try:
            results = self._session.run(list(self._outputs), request)
        except Exception as error:  # the graph's refusals are the names of its nodes
            named = str(error).partition("Name:'")[2].partition("' Status")[0]
            raise _refusal(named or str(error)) from None
        columns = zip(self._outputs.items(), results, strict=True)
        plain = {name: _plain(values, kind) for (name, kind), values in columns}
        return pd.DataFrame(plain, rows.index, dtype=object)

    def _request(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        request = {
            name: np.column_stack([_encoded(rows[c["name"]], c["kind"]) for c in columns])
            for name, columns in self._inputs.items()
        }
        steps = _numbers(rows["step"])
        whole = (steps == np.floor(steps)) & (np.abs(steps) < 2**53)
        request["step"] = np.where(whole, steps, -1).astype(np.int64)[:, None]  # -1 is refused
        request["reward_so_far"] = _numbers(rows["reward_so_far"])[:, None]
        if "allowed" in rows:
            masks = [self._mask(cell) for cell in rows["allowed"]]
            request["allowed"] = np.array(masks, bool).reshape(len(rows), len(self._actions))
        return request

    def _mask(self, cell: Any) -> list[bool]:
        """From a list of labels, or of one flag for each action. An empty cell allows all."""
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return [True] * len(self._actions)
        if isinstance(cell, list | tuple | np.ndarray):
            items = [np.asarray(item, object).tolist() for item in cell]
            flags = bool(items) and all(isinstance(item, bool) for item in items)
            if flags and not isinstance(self._actions[0], bool):
                if len(items) == len(self._actions):
                    return items
            elif all(items.count(item) == 1 for item in items):  # or it may be meant as a mask
                return [action in items for action in self._actions]
        raise _refusal(
            f"allowed must list some of {self._actions} once, or hold true or false for each."
        )


def _encoded(cells: pd.Series, kind: str) -> np.ndarray:
    if kind == "text":
        return np.array([_text(cell) for cell in cells], object)
    if kind == "time":
        return ((cells - pd.Timestamp(0)) / pd.Timedelta(microseconds=1)) / MICROSECONDS_A_DAY
    return _numbers(cells)


def _text(cell: Any) -> str:
    if not pd.api.types.is_scalar(cell):
        raise _refusal(f"{cell!r} should be a single value, as in the logs.")
    if pd.isna(cell):
        return ""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return unicodedata.normalize("NFC", text.strip(SPACES)).translate({0xA0: " ", 0x202F: " "})


def _numbers(cells: pd.Series) -> np.ndarray:
    try:
        return np.array([np.nan if pd.isna(cell) else float(cell) for cell in cells], float)
    except (TypeError, ValueError):
        raise _refusal(f"Column '{cells.name}' must hold numbers.") from None


def _plain(values: np.ndarray, kind: str) -> list[Any]:
    """As JSON holds them: None stands for the graph's NaN and empty text."""
    convert: Any = {"string": str, "double": float, "long": int, "boolean": bool}[kind]
    return [None if each == "" or each != each else convert(each) for each in values.tolist()]


def _refusal(reason: str) -> MlflowException:
    return MlflowException.invalid_parameter_value(reason)


set_model(ExportedPolicy())
