"""Writes a reduced model, its arrays, and a script that shows its fault without twinfer."""

from pathlib import Path

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.runtimes.base import Runtime
from twinfer_harness.search.runtimes.trials import Trial
from twinfer_harness.system.destinations import (
    NPZ,
    REDUCED_MARK,
    REDUCED_MODEL,
    REDUCED_TEST,
    FileKind,
)
from twinfer_harness.system.files import replacing, write_arrays, write_text
from twinfer_harness.system.text import plain

_EXPECTED = FileKind("a .npz file of outputs", NPZ.pattern)

_SCRIPT = '''\
"""Written by `twinfer reduce`. Ends with status 1 for as long as the runtime has the fault."""

# {fault}

import os
import sys

import numpy as np


def beside(name):
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), name)


def arrays(file, names):
    with np.load(beside(file)) as archive:
        return [archive[name] for name in names]


INPUTS = {inputs!r}
OUTPUTS = {outputs!r}
# Each operator's definition, evaluated in float64 and rounded once.
EXPECTED = arrays({expected_file!r}, OUTPUTS)
# Half of the error that was seen, or None for an output whose values were right.
TOLERANCES = {tolerances!r}


{run}

def is_near(got, expected, tolerance):
    if (got.shape, got.dtype.kind) != (expected.shape, expected.dtype.kind):
        return False
    if tolerance is None:
        return True
    return np.allclose(got.astype(float), expected.astype(float), 0, tolerance, equal_nan=True)


inputs = dict(zip(INPUTS, arrays({inputs_file!r}, INPUTS)))
try:
    results = list(map(np.asarray, run(beside({model_file!r}), inputs)))
except SystemExit:
    sys.exit("The runtime ended the process.")
is_wrong = False
for name, got, expected, tolerance in zip(OUTPUTS, results, EXPECTED, TOLERANCES, strict=True):
    if not is_near(got, expected, tolerance):
        is_wrong = True
        print(f"{{name!r}} is wrong.\\ngot:\\n{{got!r}}\\nexpected:\\n{{expected!r}}")
if not is_wrong:
    print("The outputs are right.")
sys.exit(int(is_wrong))
'''


def report_paths(model: Path) -> dict[FileKind, Path]:
    """The model, its inputs, the right outputs and the script."""
    return {
        REDUCED_MODEL: model,
        NPZ: model.with_suffix(".npz"),
        _EXPECTED: model.with_suffix(".expected.npz"),
        REDUCED_TEST: model.with_suffix(".py"),
    }


def write_report(model: Path, failed: Trial, runtime: Runtime) -> list[Path]:
    paths = list(report_paths(model).values())
    _, inputs, expected, script = paths
    case = failed.case.fixed()
    outputs = list(case.file.outputs)
    right = {name: case.values.get(name, np.empty(0)) for name in outputs}
    blamed = failed.fault.tensor
    tolerances = [
        _tolerance(failed.run.outputs[name], right[name]) if name == blamed else None
        for name in outputs
    ]
    text = _SCRIPT.format(
        fault=plain(failed.fault.description),
        inputs=list(case.inputs),
        outputs=outputs,
        tolerances=tolerances,
        run=runtime.script(),
        model_file=model.name,
        inputs_file=inputs.name,
        expected_file=expected.name,
    )
    with replacing(model) as stream:
        stream.write(case.file.content(REDUCED_MARK))
    write_arrays(inputs, case.inputs)
    write_arrays(expected, right)
    write_text(script, text)
    return paths


@np.errstate(all="ignore")
def _tolerance(got: Array, expected: Array) -> float:
    if got.shape != expected.shape:
        got = np.zeros_like(expected)
    errors = np.abs(got.astype(np.float64) - expected.astype(np.float64))
    if (np.isfinite(got) != np.isfinite(expected)).any():  # No tolerance hides such an element.
        errors = np.abs(expected.astype(np.float64))
    return float(f"{errors[np.isfinite(errors)].max(initial=0) / 2:.2g}")
