"""Installs the peers from PyPI, each in an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# The last versions that DGL-KE runs on. Its own metadata asks for later ones.
_OLD = ["pip==24.0", "torch==1.10.2 numpy==1.21.6"]
_STEPS = {
    "dglke": [*_OLD, "dgl==0.4.3.post2 scipy==1.7.3 ogb==1.3.6", "--no-deps dglke==0.1.2"],
    "biggraph": [*_OLD, "torchbiggraph==1.0.0"],
    "pykeen": ["torch==2.13.0", "pykeen==1.11.1"],
}


def install(name: str, work: Path) -> Path:
    """The folder of its programs."""
    folder = work / name
    if not (folder / "installed").exists():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        python = _old_python() if _OLD[0] in _STEPS[name] else sys.executable
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        for step in _STEPS[name]:
            # -I hides kgtrain's own metadata, which pip would report as in conflict.
            pip = [str(folder / "bin/python"), "-I", "-m", "pip", "install", "--quiet"]
            subprocess.run([*pip, *step.split()], check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return folder / "bin"


def _old_python() -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # pyenv's own comes before the PATH, where its shim may stand for a version that is not active.
    installed = map(str, pyenv.glob("versions/3.7*/bin/python"))
    python = os.environ.get("DGLKE_PYTHON") or next(installed, None) or shutil.which("python3.7")
    if not python:
        sys.exit("this peer needs Python 3.7: run `pyenv install 3.7`, or set DGLKE_PYTHON to one")
    return python
