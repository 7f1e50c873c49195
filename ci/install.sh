#!/usr/bin/env bash
# Builds the wheel and uses it outside the checkout, with each dependency at its lower bound.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv venv
export PATH="$scratch/venv/bin:$PATH"
python - "$root/pyproject.toml" >lowest.txt <<'PYTHON'
import sys, tomllib

with open(sys.argv[1], "rb") as stream:
    project = tomllib.load(stream)["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["litert"] + extras["onnxruntime"]:
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==", 1))
PYTHON
pip wheel --quiet --no-deps "$root"
wheel=$(echo twinfer-*.whl)
pip install --quiet --no-compile --constraint lowest.txt "$wheel"

# The wheel holds every file of the three packages, data included.
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
for package in reference/twinfer accel/twinfer_accel harness/twinfer_harness; do
  diff --recursive --exclude __pycache__ "$root/$package" "$site/${package#*/}"
done

# With no extra installed.
twinfer --help >/dev/null
twinfer check fuzz:1 --html report.html

# Between them, these tests use every dependency. The oldest ONNX Runtime cannot give the expected
# results for four operators, which `make test` holds to the newest.
pip install --quiet --no-compile --constraint lowest.txt "$wheel[peers]" pytest==8.2.0
cd "$root/tests"
pytest -q -p no:cacheprovider -m "not full" \
  -k "not (CumProd or DeformConv or TensorScatter or (DFT and onesided and inverse))" \
  twinfer/importers/test_{onnx_operators,tflite_operators}.py \
  twinfer_accel/memory/test_buffer.py \
  twinfer_harness/cli/test_{commands,images,input_files,reports}.py
