"""Remakes report.png. Needs Chromium and the example backends, so run it as `make picture`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

CHECK = "check zoo:mobilenet_v2 --backend faulty --html report.html"
BROWSER = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --user-data-dir=profile "
    "--hide-scrollbars --window-size=1040,1470 --screenshot=report.png"
)

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([sys.executable, "-m", "twinfer_harness", *CHECK.split()], cwd=folder)
    page = Path(folder, "report.html").resolve(strict=True).as_uri()
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    subprocess.run([*BROWSER.split(), *as_root, page], cwd=folder, check=True, capture_output=True)
    with Image.open(Path(folder, "report.png")) as image:
        few_colours = image.quantize(128, Image.Quantize.FASTOCTREE)
    few_colours.save(Path(__file__).with_name("report.png"), optimize=True)
