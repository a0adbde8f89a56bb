"""Flash and RAM that programs take on a Cortex-M4, with what they use of newlib's libm."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import outjax
from benchmarks.science_programs import WORKLOADS
from benchmarks.tables import publish, table
from conformance.toolchains import CORTEX_M4, shell

PROGRAMS = ("ekf", "pinv_ik", "diffrax_tsit5", "mjx_cartpole", "ilqr")


class Footprint(NamedTuple):
    flash: int
    stack: int
    scratch: int
    uses_doubles: bool


def footprint(path):
    folder, name = path.parent, path.stem
    linking = ["-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections", "-e", name, "-lm"]
    shell([*CORTEX_M4.split(), "-Os", path.name, "-o", "alone.elf", *linking], folder)
    text, data = map(int, shell(["arm-none-eabi-size", "alone.elf"], folder).split()[6:8])
    listing = shell(["arm-none-eabi-objdump", "-d", "alone.elf"], folder)
    scratch = re.search(r"_SCRATCH_BYTES (\d+)", path.with_suffix(".h").read_text())
    return Footprint(text + data, _stack(listing, name), int(scratch[1]), "<__aeabi_d" in listing)


def _stack(listing, entry):
    """The deepest chain of calls, with all that each function pushes or reserves."""
    bodies = dict(re.findall(r"^\w+ <(\S+)>:\n(.*?)\n$", listing + "\n", re.M | re.S))

    def pushed(registers):
        spans = re.findall(r"([a-z])\w*?(\d*)(?:-[a-z](\d+))?(?:,|$)", registers)
        return sum(
            (4 << (kind == "d")) * (int(last) - int(first) + 1 if last else 1)
            for kind, first, last in spans
        )

    def depth(name):
        body = bodies[name]
        own = sum(map(pushed, re.findall(r"(?:push(?:\.w)?\s|stmdb\ssp!, )\{(.*?)\}", body)))
        own += sum(map(int, re.findall(r"sub\S*\ssp, (?:sp, )?#(\d+)", body)))
        callees = set(re.findall(r"\tb\S*\t\w+ <([^+>]+)>", body)) - {name}
        return own + max(map(depth, callees), default=0)

    return depth(entry)


def main():
    rows = []
    for name in PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            outjax.export(*WORKLOADS[name](), path := Path(folder, "step.c"), machine="cortex-m")
            rows.append([name, *(f"{nbytes:,}" for nbytes in footprint(path)[:3])])
    publish("c.md", "microcontroller", table(["Program", "Flash", "Stack", "Scratch"], rows))


if __name__ == "__main__":
    main()
