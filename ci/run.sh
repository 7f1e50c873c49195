#!/usr/bin/env bash
# Everything that a change must pass. TWINFER_MODELS and TWINFER_ALLOCATION name the test data.
set -euo pipefail
cd "$(dirname "$0")/.."

# PoCL needs a linker, and the HTML report is tested in a browser.
if ! hash ld make chromium 2>/dev/null; then
  apt-get update -qq
  apt-get install -qq -y build-essential chromium
fi

# Start from a cold cache, and hide system drivers: a system PoCL would mask faults of the wheel's.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/vendors"
export TWINFER_CACHE_DIR="$scratch/cache" OCL_ICD_VENDORS="$scratch/vendors"

# Each of these two keeps about one core busy.
make --jobs 2 --output-sync lint wheel
.venv/bin/twinfer devices
make regressions
make drivers DRIVERS_FLAGS=--quick
make conformance
make coverage
