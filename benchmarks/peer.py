"""Installs DGL-KE from PyPI in an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# The last versions that DGL-KE runs on. Its own metadata asks for later ones.
_STEPS = [
    "pip==24.0",
    "torch==1.10.2 dgl==0.4.3.post2 numpy==1.21.6 scipy==1.7.3 ogb==1.3.6",
    "--no-deps dglke==0.1.2",
]


def install(folder: Path) -> Path:
    """The path of its dglke_train."""
    command = folder / "bin/dglke_train"
    if not command.exists():
        print(f"Installing DGL-KE in {folder}", file=sys.stderr)
        subprocess.run([_python(), "-m", "venv", "--clear", folder], check=True)
        for step in _STEPS:
            pip = [str(folder / "bin/pip"), "install", "--quiet", *step.split()]
            subprocess.run(pip, check=True, stdout=sys.stderr)
    return command


def _python() -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # pyenv's own comes before the PATH, where its shim may stand for a version that is not active.
    installed = map(str, pyenv.glob("versions/3.7*/bin/python"))
    python = os.environ.get("DGLKE_PYTHON") or next(installed, None) or shutil.which("python3.7")
    if not python:
        sys.exit("DGL-KE needs Python 3.7: run `pyenv install 3.7`, or set DGLKE_PYTHON to one")
    return python
