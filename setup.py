"""Builds the op with ops/Makefile and puts it inside the package. The rest is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildOp(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        here = Path(__file__).resolve().parent
        jobs = f"-j{min(8, os.cpu_count() or 1)}"
        # The build's own setuptools can read hiredis's metadata, so pip need install nothing.
        variables = [f"PYTHON={sys.executable}", "PIP_FLAGS=--no-build-isolation"]
        subprocess.run(["make", "-s", jobs, "-C", here / "ops", *variables], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(here / "build" / "ops" / "libgraphedit.so"), str(target))


class AnyPythonWheel(bdist_wheel):
    """The op uses no Python API, so one wheel serves every Python version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("graphedit.libgraphedit", sources=[])],
    cmdclass={"build_ext": BuildOp, "bdist_wheel": AnyPythonWheel},
)
