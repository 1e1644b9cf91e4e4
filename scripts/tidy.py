"""Runs clang-tidy once on each C++ and CUDA source of a build, and on the headers they include."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Options that clang lacks, and OpenMP, whose header it may lack.
GCC_ONLY = re.compile(r" (-fno-ipa-|-fsched|--param=|-fopenmp|-Werror)\S*")


def for_clang(entry: dict[str, str]) -> dict[str, str]:
    """The host pass of clang's own CUDA mode also checks the bodies of kernels."""
    command = entry["command"]
    if entry["file"].endswith(".cu"):
        toolkit = Path(next(word for word in command.split() if word.endswith("nvcc"))).parents[1]
        kept = " ".join(re.findall(r"(?<= )(?:-[DI]|-std=|-isystem )\S+", command))
        command = (
            f"clang++ -x cuda --cuda-host-only --cuda-path={toolkit} -nocudalib "
            f"-isystem {toolkit}/include/cccl {kept} -c {entry['file']}"
        )
    return {**entry, "command": GCC_ONLY.sub("", command)}


def clang_commands(build: Path) -> list[dict[str, str]]:
    """For a source that is compiled several times, the last float build with no sanitiser."""
    entries = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    usable = [entry for entry in entries if "LF_REAL=double" not in entry["command"]]
    usable.sort(key=lambda entry: "-fsanitize" not in entry["command"])
    return list({entry["file"]: for_clang(entry) for entry in usable}.values())


def main() -> int:
    commands = clang_commands(Path(sys.argv[1]))
    files = [
        entry["file"] for entry in commands if re.search("|".join(sys.argv[2:]), entry["file"])
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(commands), encoding="utf-8")

        def passes(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            print(result.stdout + (result.stderr if result.returncode else ""), end="", flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, files))
    print(f"clang-tidy: {sum(results)} of {len(files)} sources are clean")
    return 0 if files and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
