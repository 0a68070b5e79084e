"""tidy_database.py BUILD_DIR OUTPUT_DIR [CLANG_FLAG...]

Copies a build's compile commands for clang-tidy, with Clang's precompiled headers in the place of
GCC's. Parsing LibTorch's headers anew would take most of clang-tidy's time.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

USE = re.compile(r" -Winvalid-pch (?:-x c\+\+-header )?-include (\S+/(\w+)\.dir/cmake_pch\.hxx)")


def main() -> int:
    build, output = Path(sys.argv[1]), Path(sys.argv[2]).resolve()
    output.mkdir(exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    jobs = []
    for entry in entries:
        if not (use := USE.search(entry["command"])):
            continue
        precompiled = output / f"{use[2]}.pch"
        if entry["file"].endswith("cmake_pch.hxx.cxx"):
            flags = shlex.split(entry["command"][: use.start()])[1:]
            header = ["-fpch-instantiate-templates", "-x", "c++-header", use[1], "-o", str(precompiled)]
            jobs.append(
                subprocess.Popen(["clang", "--driver-mode=g++", "-w", *flags, *sys.argv[3:], *header])
            )
        entry["command"] = entry["command"].replace(use[0], f" -include-pch {precompiled}")
    (output / "compile_commands.json").write_text(json.dumps(entries))
    return max([job.wait() for job in jobs], default=0)


if __name__ == "__main__":
    sys.exit(main())
