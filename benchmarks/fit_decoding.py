"""Fit Qualcomm's published decoding rates to the bytes that a token reads, and write the fits that `llm build` uses.

The rates are those of the wheel of qai-hub-models 0.65.0 (BSD-3-Clause), for w4a16 graphs under GenieX's QAIRT
runtime. Its rates under Genie are not used, since they do not fall with the context as the cache would make them.
"""

import argparse
import json
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

FITS = Path(__file__).resolve().parents[1] / "src/llm/decoding_fits.json"
DEVICES = {
    "SM8750": "Samsung Galaxy S25",
    "SM8850": "Samsung Galaxy S26",
    "QCS8300": "Arduino VENTUNO Q",
    "QCS9100": "Dragonwing IQ-9075 EVK",
    "CQ8750S": "Dragonwing Q-8750",
    "SC8380XP": "Snapdragon X Elite CRD",
    "SC8480XP": "Snapdragon X2 Elite CRD",
}


@dataclass
class Decoder:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    def bytes_per_token(self, context: int) -> float:
        """The layers have 4 bits, and the head and the cache 8."""
        keys = self.kv_heads * self.head_size
        weights = self.hidden * (2 * self.heads * self.head_size + 2 * keys + 3 * self.intermediate)
        return self.layers * (weights / 2 + 2 * keys * context) + self.hidden * self.vocabulary


MODELS = {
    "llama_v3_2_1b_instruct": Decoder(16, 2048, 8192, 32, 8, 64, 128256),
    "llama_v3_2_3b_instruct": Decoder(28, 3072, 8192, 24, 8, 128, 128256),
    "llama_v3_1_8b_instruct": Decoder(32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3_0_6b": Decoder(28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3_1_7b": Decoder(28, 2048, 6144, 16, 8, 128, 151936),
    "qwen3_4b": Decoder(36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3_8b": Decoder(36, 4096, 12288, 32, 8, 128, 151936),
    "smollm2_1_7b_it": Decoder(24, 2048, 8192, 32, 32, 64, 49152),
}


def measurements(wheel: Path) -> dict[str, list[tuple[int, float, float]]]:
    """For each device: a model's number, the bytes of a token, and its microseconds."""
    found = defaultdict(list)
    with zipfile.ZipFile(wheel) as archive:
        for number, (name, decoder) in enumerate(MODELS.items()):
            published = yaml.safe_load(archive.read(f"qai_hub_models/models/{name}/perf.yaml"))
            (component,) = published["precisions"]["w4a16"]["components"].values()
            for device, runtimes in component["performance_metrics"].items():
                for run in runtimes.get("geniex_qairt", {}).get("llm_metrics", []):
                    size = decoder.bytes_per_token(run["context_length"])
                    found[device].append((number, size, 1e6 / run["tokens_per_second"]))
    return found


def line(sizes: NDArray[np.float64], times: NDArray[np.float64]) -> tuple[float, float]:
    """The slope and the fixed cost with the least relative error. A call cannot cost less than nothing."""
    slope, fixed = np.polyfit(sizes, times, 1, w=1 / times)
    return (float(slope), float(fixed)) if fixed > 0 else (float(np.median(times / sizes)), 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    by_device = measurements(parser.parse_args().wheel)
    fits = []
    print("| Chip | Measurements | GB/s | Fixed, ms | Median error of a model left out | Worst |")
    for soc, device in DEVICES.items():
        models, sizes, times = np.array(by_device[device]).T
        errors = []
        for model in set(models):
            left_out = models == model
            slope, fixed = line(sizes[~left_out], times[~left_out])
            errors.extend(abs(times[left_out] / (slope * sizes[left_out] + fixed) - 1))
        slope, fixed = line(sizes, times)
        fits.append(json.dumps({"soc": soc, "bytes_per_us": round(1 / slope), "fixed_us": round(fixed)}))
        figures = f"{1e-3 / slope:.0f} | {fixed / 1e3:.1f} | {np.median(errors):.0%} | {max(errors):.0%}"
        print(f"| {soc} | {len(times)} | {figures} |")
    FITS.write_text("[\n" + ",\n".join(fits) + "\n]\n")


if __name__ == "__main__":
    main()
