"""An aarch64 Linux for twinfer to run in: Debian's Python and PoCL, under qemu-user.

All of it is unpacked into `.drivers/aarch64/`. The system gets no package, architecture or binfmt
handler, so an emulated process can start only native programs. Python and `ld` are therefore
scripts: one starts qemu again, and the other a cross linker. It needs Debian 12.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).resolve().parent.parent
FOLDER = PROJECT / ".drivers/aarch64"
GUEST, TOOLS, WHEELS = FOLDER / "guest", FOLDER / "tools", FOLDER / "wheels"
PYTHON = "3.11"
GLIBC_MINOR = 36


def unpack(architecture, packages, folder):
    """Unpack Debian's packages with all that they depend on, through an apt state of their own."""
    state = folder / "apt"
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    only_download = ["install", "--download-only", "--no-install-recommends"]
    subprocess.run([*apt, *only_download, *packages], check=True)
    for archive in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    shutil.rmtree(state)
    for link in filter(Path.is_symlink, list(folder.rglob("*"))):
        if (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(folder / target.relative_to("/"))


def install_guest(folder):
    unpack("arm64", ["python3", "pocl-opencl-icd"], folder)
    # PoCL would find these before the script, and fail to start them.
    for linker in list(folder.glob("usr/bin/*ld")):
        linker.unlink()


def install_tools(folder):
    native = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    unpack(native, ["qemu-user-static", "binutils-aarch64-linux-gnu"], folder)


def requirements():
    """twinfer's dependencies on aarch64. pip would apply their markers to this machine."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    guest = {"platform_machine": "aarch64", "python_version": PYTHON}
    listed = map(Requirement, project["dependencies"])
    return [f"{x.name}{x.specifier}" for x in listed if not x.marker or x.marker.evaluate(guest)]


def install_wheels(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    platforms = [f"--platform={tag}_aarch64" for tag in tags]
    wheels = [*platforms, f"--python-version={PYTHON}", "--only-binary=:all:"]
    subprocess.run([*pip, *wheels, *requirements(), "pytest", "hypothesis"], check=True)
    subprocess.run([*pip, "--no-deps", "--editable", PROJECT], check=True)


def install():
    """Each part is installed once, and the wheels again when the dependencies change."""
    parts = [(GUEST, install_guest, ""), (TOOLS, install_tools, "")]
    parts.append((WHEELS, install_wheels, " ".join(requirements())))
    for folder, install_part, contents in parts:
        done = folder / "installed"
        if not (done.exists() and done.read_text() == contents):
            shutil.rmtree(folder, ignore_errors=True)
            install_part(folder)
            done.write_text(contents)


def write_script(path, *words):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)


def environment(cpu):
    """Variables under which `python` runs on qemu's CPU of this name, which may have options."""
    install()
    home = FOLDER / "cpus" / cpu.partition(",")[0]
    scripts, packages = home / "bin", home / f"lib/python{PYTHON}/site-packages"
    scripts.mkdir(parents=True, exist_ok=True)
    if not packages.exists():
        packages.parent.mkdir(parents=True, exist_ok=True)
        packages.symlink_to(WHEELS)
    (home / "pyvenv.cfg").write_text(f"home = {GUEST}/usr/bin\n")
    # PoCL looks for its files beside the path that it was loaded from.
    (pocl,) = GUEST.glob("usr/lib/*/libpocl.so.2")
    (home / "pocl.icd").write_text(f"{pocl}\n")
    qemu = [TOOLS / "usr/bin/qemu-aarch64-static", "-cpu", cpu, "-L", GUEST]
    python = scripts / "python"
    write_script(python, *qemu, "-0", python, GUEST / f"usr/bin/python{PYTHON}")
    (libraries,) = {path.parent for path in TOOLS.glob("usr/lib/*/libbfd-*")}
    searched = [f"-L{path.parent}" for path in GUEST.glob("usr/lib/**/libgcc.a")]
    linker = ["env", f"LD_LIBRARY_PATH={libraries}", TOOLS / "usr/bin/aarch64-linux-gnu-ld"]
    for name in ("ld", "aarch64-unknown-linux-gnu-ld"):
        write_script(scripts / name, *linker, f"--sysroot={GUEST}", *searched)
    return {
        **os.environ,
        "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(PROJECT / "tests"),
        "OCL_ICD_VENDORS": str(home),
        "TWINFER_CACHE_DIR": str(FOLDER / "cache"),
    }
