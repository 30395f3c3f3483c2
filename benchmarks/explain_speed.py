"""Time `hexlift explain` on generated logs, beside `grep -ci error` on the same files.

The exit status is 1 if a 200 MB log takes 3 seconds or 100 MB of memory.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

SECONDS_TARGET, MEGABYTES_TARGET = 3.0, 100.0
CAUSE = "12-01 10:00:00.000  4100  4177 E QnnDsp  : <E> Request feature vtcm size with value 8388608 unsupported\n"
TAGS = ["ActivityManager", "WifiHAL", "SurfaceFlinger", "adsprpc", "CameraService", "chatty", "libc"]
WORDS = ["failed", "to", "open", "context", "device", "buffer", "library", "version", "not", "graph", "start", "uid"]


def logcat_megabyte() -> bytes:
    """Other programs' lines, a tenth of them errors, with some of QNN's harmless warnings."""
    rng = random.Random(0)
    text = ""
    while len(text) < 1_000_000:
        level = rng.choices("VDIWE", weights=[1, 3, 4, 1, 1])[0]
        words = rng.choices(WORDS, k=rng.randint(3, 14))
        rest = f"{level} {rng.choice(TAGS)}: {' '.join(words)} id={rng.randrange(1 << 32):#x}"
        if rng.random() < 0.02:
            rest = "W QnnDsp  : <W> Function not called, PrepareLib isn't loaded!"
        text += f"12-01 09:{rng.randrange(60):02}:00.{rng.randrange(1000):03} {rng.randrange(9999):5}  4177 {rest}\n"
    return text.encode()


def measure(command: Sequence[str | Path]) -> tuple[float, float, bytes]:
    """The seconds, the peak megabytes and the output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hexlift", type=Path, default=Path(__file__).resolve().parents[1] / "target/release/hexlift")
    hexlift = parser.parse_args().hexlift
    logcat = logcat_megabyte()
    missed = False
    print("| Log | Seconds, hexlift / grep | Peak memory, MB |\n|---|---|---|")
    one_line = logcat.replace(b"\n", b" ")
    for name, piece, megabytes in [("logcat", logcat, 50), ("logcat", logcat, 200), ("one line", one_line, 200)]:
        with tempfile.NamedTemporaryFile() as log:
            log.writelines([piece] * megabytes + [CAUSE.encode()])
            log.flush()
            seconds, memory, output = measure([hexlift, "explain", "--json", log.name])
            grep = measure(["grep", "-ci", "error", log.name])[0]
        if json.loads(output)["findings"][0]["code"] != "vtcm-too-large":
            sys.exit(f"{name}: the cause on the last line was not found")
        print(f"| {name}, {megabytes} MB | {seconds:.2f} / {grep:.2f} = {seconds / grep:.1f} | {memory:.0f} |")
        missed |= seconds >= SECONDS_TARGET or memory >= MEGABYTES_TARGET
    sys.exit(missed)


if __name__ == "__main__":
    main()
