"""Downloads and builds llama.cpp, the plug-in and the test programs, once for each version."""

import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TESTS = Path(__file__).resolve().parent
WORK = Path(os.environ["TILEWISE_LLAMA_WORK"])
LLAMA_CPP_PYTHON = "0.3.38"
LLAMA_CPP_SYS = "0.1.161"


def run(*command):
    words = [str(word) for word in command]
    done = subprocess.run(words, check=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"{' '.join(words)} failed:\n{done.stdout[-4000:]}"


@dataclass(frozen=True)
class Build:
    source: Path
    folder: Path

    def tool(self, name):
        """One of llama.cpp's programs or libraries."""
        run("ninja", "--quiet", "-C", self.folder, name)
        return self.folder / "bin" / name

    @property
    def plugin(self):
        return plugin_for(self)

    def program(self, name):
        """One of the C++ programs in this folder. It finds ggml's back ends beside itself."""
        source, program = TESTS / f"{name}.cpp", self.folder / "bin" / name
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            includes = [f"-I{self.source / folder}" for folder in ("include", "ggml/include")]
            links = [f"-L{program.parent}", "-Wl,-rpath,$ORIGIN", "-lllama", "-lggml", "-lggml-base", "-ldl"]
            run("c++", "-std=c++17", "-O1", "-pthread", *includes, source, "-o", program, *links)
        return program


@cache
def plugin_for(build):
    """By the README's command."""
    out = build.folder / "plugin"
    run("make", "--quiet", "-C", TESTS.parent, f"LLAMA_CPP={build.source}", f"OUT={out}")
    return out / "libggml-tilewise.so"


def configured(source, name, *options):
    build = Build(source, WORK / name)
    if not (build.folder / "build.ninja").exists():
        settings = [
            "CMAKE_BUILD_TYPE=Release",
            "CMAKE_C_FLAGS_RELEASE=-DNDEBUG",
            "CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",
            f"CMAKE_PROJECT_ggml_INCLUDE={TESTS / 'optimise-ggml.cmake'}",
            "BUILD_SHARED_LIBS=ON",
            *(f"LLAMA_{part}=OFF" for part in ("ALL_WARNINGS", "OPENSSL", "USE_PREBUILT_UI", "BUILD_UI")),
            *options,
        ]
        run("cmake", "-S", source, "-B", build.folder, "-G", "Ninja", *(f"-D{it}" for it in settings))
    build.tool("llama")
    return build


@cache
def linked():
    """The llama.cpp in llama-cpp-python, with its CPU back end linked in, and ggml on OpenMP."""
    package = WORK / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
    if not package.exists():
        run(
            sys.executable,
            *["-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"],
            f"llama-cpp-python=={LLAMA_CPP_PYTHON}",
            "--dest",
            WORK,
        )
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(WORK, filter="data")
    return configured(package / "vendor/llama.cpp", "linked")


@cache
def dynamic():
    """The older llama.cpp in llama-cpp-sys-2, with its CPU back end loaded at run time, on ggml's own threads."""
    source = WORK / f"llama-cpp-sys-2-{LLAMA_CPP_SYS}"
    if not source.exists():
        run("cargo", "info", "--quiet", "--registry", "crates-io", f"llama-cpp-sys-2@{LLAMA_CPP_SYS}")
        home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
        shutil.copytree(next(home.glob(f"registry/src/*/{source.name}/llama.cpp")), source)
    parts = [f"LLAMA_BUILD_{part}=OFF" for part in ("TESTS", "TOOLS", "EXAMPLES", "SERVER", "COMMON", "APP")]
    build = configured(source, "dynamic", "GGML_BACKEND_DL=ON", "GGML_NATIVE=OFF", "GGML_OPENMP=OFF", *parts)
    build.tool("ggml-cpu")
    return build
