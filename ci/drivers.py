"""`make drivers`: check the OpenCL twin under drivers other than the PoCL wheel.

Each is installed into `.drivers/`, and only the processes started here are told of it. That needs
micromamba and Debian 12, whose two drivers find their compilers only in the system's folders.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source

ROOT = Path(__file__).resolve().parent.parent / ".drivers"
MODELS = FLOAT_MODELS | dict.fromkeys(QUANTIZED_MODELS)
FILES = [name for name in MODELS if not name.startswith("zoo:")]
SMALL_FILES = ["pretrainedResnet.tflite", "kws_ref_model.tflite"]
TWINFER = ["-m", "twinfer_harness"]
CASES, FEW_CASES = 200, 4
LEAST_AGREEING = 0.97
"""The other cases may be inconclusive or refused. None may disagree."""


def install_from_conda(package, folder):
    command = ["micromamba", "create", "--quiet", "--yes", "--override-channels"]
    subprocess.run([*command, "-c", "conda-forge", "--prefix", folder, package], check=True)


def install_from_debian(package, folder):
    """Unpack the driver, and install only what it depends on, so that it is not registered."""
    folder.mkdir(parents=True)
    apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True)
    (archive,) = folder.glob("*.deb")
    needs = subprocess.check_output(["dpkg-deb", "--field", archive, "Depends"], text=True)
    subprocess.run([*apt, "satisfy", "--no-install-recommends", needs.strip()], check=True)
    subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)


@dataclass(frozen=True)
class Driver:
    name: str
    install: Callable[[str, Path], None]
    package: str
    icd: str
    device: str
    """Part of the name of its device or platform."""
    libraries: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    def environment(self):
        """Variables that show this driver to a process. The first call installs it."""
        folder = ROOT / self.name
        vendors = folder / "vendors"
        if not (vendors / self.icd).exists():
            shutil.rmtree(folder, ignore_errors=True)
            self.install(self.package, folder)
            vendors.mkdir()
            shutil.copy(folder / "etc/OpenCL/vendors" / self.icd, vendors)
        return {
            **os.environ,
            **self.variables,
            "OCL_ICD_VENDORS": str(vendors),
            "LD_LIBRARY_PATH": os.pathsep.join(str(folder / path) for path in self.libraries),
            "TWINFER_DEVICE": self.device,
        }


POCL = "Portable Computing Language"
DRIVERS = [
    Driver("pocl-3.1", install_from_debian, "pocl-opencl-icd", "pocl.icd", device=f"{POCL} 3.1"),
    Driver("pocl-7.1", install_from_conda, "pocl-cpu=7.1", "pocl.icd", device=f"{POCL} 7.1"),
    Driver(
        "intel",
        install_from_conda,
        "intel-opencl-rt",
        "intel-ocl-cpu.icd",
        device="Intel(R) OpenCL",
        libraries=("lib", "lib/intel-ocl-cpu"),
    ),
    Driver(
        "rusticl",
        install_from_debian,
        "mesa-opencl-icd",
        "rusticl.icd",
        device="llvmpipe",
        libraries=("usr/lib/x86_64-linux-gnu",),
        variables={"RUSTICL_ENABLE": "llvmpipe"},
    ),
]


def commands(files, cases):
    for name in files:
        shapes = (MODELS[name] or {}).items()
        flags = [f"--shape={tensor}={','.join(map(str, shape))}" for tensor, shape in shapes]
        yield ["check", model_source(name), "--no-bisect", *flags]
    yield ["fuzz", f"--cases={cases}"]


def passes(name, environment, command):
    """Run one command, and print its headline, or all that it said if it fails."""
    start = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    passed = done.returncode == 0
    if passed and "fuzz" in command:
        cases, agreeing = re.search(r"(\d+) cases .*?(\d+) agree", done.stdout).groups()
        passed = int(agreeing) >= LEAST_AGREEING * int(cases)
    said = done.stdout.partition("\n")[0] if passed else f"FAILED\n{done.stdout}{done.stderr}"
    print(f"{name:10} {time.monotonic() - start:4.0f} s  {said}", flush=True)
    return passed


def main():
    names = [driver.name for driver in DRIVERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="check this driver alone")
    parser.add_argument("--quick", action="store_true", help="a few small models and cases")
    parser.add_argument("--jobs", type=int, default=1, help="how many commands run at once")
    options = parser.parse_args()
    if not os.environ.get("TWINFER_MODELS"):
        parser.error("set TWINFER_MODELS to the folder of the models in tests/support/models.py")
    chosen = [driver for driver in DRIVERS if driver.name in (options.only or names)]
    environments = [driver.environment() for driver in chosen]
    work = list(commands(SMALL_FILES, FEW_CASES) if options.quick else commands(FILES, CASES))
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [
            pool.submit(passes, driver.name, environment, [sys.executable, *TWINFER, *arguments])
            for driver, environment in zip(chosen, environments)
            for arguments in work
        ]
    passed = sum(run.result() for run in runs)
    print(f"{passed} of {len(runs)} commands pass")
    sys.exit(passed < len(runs))


if __name__ == "__main__":
    main()
