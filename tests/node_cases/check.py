"""Run the node cases of the onnx package through hexlift, and hold the result to passing.txt.

    check.py PROGRAM [--update]

Every listed case must pass, no case may crash, and a wrong result must be one that verification catches. No case that
an earlier commit listed may be dropped. --update adds the cases that have begun to pass.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

LIST = Path(__file__).with_name("passing.txt")
NEWEST_OPSET = 28


def is_plain(value):
    is_array = isinstance(value, np.ndarray | np.generic) and value.size > 0
    return (
        is_array
        and value.dtype.kind in "biuf"
        and value.dtype.name not in ("float64", "uint64")
        and value.dtype.isbuiltin == 1
    )


def applies(case):
    """Whether it is one repeatable standard operator for inference, on tensors that could cross to an NPU."""
    inputs, outputs = case.data_sets[0]
    is_standard = all(it.domain == "" and it.version <= NEWEST_OPSET for it in case.model.opset_import)
    draws = any(
        word in node.op_type for node in case.model.graph.node for word in ("Random", "Bernoulli", "Multinomial")
    )
    is_variant = any(word in case.name for word in ("_expanded", "training"))
    return is_standard and not draws and not is_variant and len(inputs) > 0 and all(map(is_plain, [*inputs, *outputs]))


def write(case, folder):
    """As in a real model, only the first input is live."""
    (live, *constants), model = case.data_sets[0][0], onnx.ModelProto.FromString(case.model.SerializeToString())
    for constant in constants:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(constant), model.graph.input.pop(1).name)
        )
    model.ir_version = int(np.clip(model.ir_version, 4, 11))
    onnx.save(model, folder / "case.onnx")
    np.save(folder / "input.npy", live)


def agrees(found, wanted):
    if found.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    limit = 0.001 + 0.01 * float(np.max(np.abs(wanted), where=np.isfinite(wanted), initial=0))
    return bool(np.isclose(found.astype(float), wanted.astype(float), rtol=0, atol=limit, equal_nan=True).all())


def outcome(program, case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(case, folder)

        def hexlift(arguments):
            return subprocess.run(
                [program, *arguments.split()], cwd=folder, capture_output=True, check=False
            ).returncode

        status = hexlift("compile case.onnx --soc SM8650 --no-verify") or hexlift(
            "run case.bin --input input.npy -o out.npz"
        )
        if status:
            return "refused" if status in (1, 2) else "crash"
        found, names = np.load(folder / "out.npz"), [output.name for output in case.model.graph.output]
        if all(
            agrees(found[name], np.asarray(wanted)) for name, wanted in zip(names, case.data_sets[0][1], strict=True)
        ):
            return "pass"
        is_caught = hexlift("verify case.bin --against case.onnx --input input.npy") == 1
        return "wrong, and caught" if is_caught else "wrong"


def listed_before():
    """Every line that a commit has added to the list. A copy of the sources without their history has none."""
    command = ["git", "log", "--patch", "--format=", "--", LIST.name]
    log = subprocess.run(command, cwd=LIST.parent, capture_output=True, text=True, check=False).stdout
    return {line[1:] for line in log.splitlines() if line.startswith("+") and not line.startswith("+++")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=lambda path: Path(path).resolve())
    parser.add_argument("--update", action="store_true")
    args = parser.parse_args()
    subprocess.run([args.program, "sdk", "install"], check=True)
    warnings.simplefilter("ignore")
    cases = {case.name.removeprefix("test_"): case for case in collect_testcases(None) if applies(case)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = dict(zip(cases, pool.map(lambda case: outcome(args.program, case), cases.values()), strict=True))

    listed, passing = set(LIST.read_text().split()), {name for name, result in outcomes.items() if result == "pass"}
    if args.update:
        listed |= passing
        LIST.write_text("".join(f"{name}\n" for name in sorted(listed)))
    problems = [f"{name} is listed, and is now: {outcomes.get(name, 'missing')}" for name in sorted(listed - passing)]
    problems += [f"{name} was dropped from the list" for name in sorted(listed_before() - listed)]
    problems += [f"{name}: {result}" for name, result in outcomes.items() if result in ("wrong", "crash")]
    print(
        *problems,
        f"{len(cases)} cases: {dict(Counter(outcomes.values()))}; {len(passing - listed)} not listed",
        sep="\n",
    )
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
