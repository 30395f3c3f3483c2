"""Write five models with published weights and real data for their tasks, for compare_auto.py.

Each is NAME.onnx, with the samples NAME.calibration/*.npz and NAME.test/*.npz. No photograph or sentence is in both
sets. A model that the folder has already is kept.

The photographs are from scikit-image, scikit-learn, and Debian's opencv-doc, mate-backgrounds and
tuxpaint-stamps-default. Each gives about three samples, cut differently. Tux Paint's are of animals and things without
their background, and are set on one of MATE's. The sentences are from film reviews: Bo Pang and Lillian Lee's sentence
polarity data set, in conda-forge's nltk_data.
"""

import argparse
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import export_families
import export_models
import huggingface_hub
import numpy as np
import onnx
from make_samples import (
    DEVIATION,
    MEAN,
    PHOTOGRAPHS,
    SENTIMENT_MODEL,
    SEQUENCE,
    SIDE,
    Sample,
    normalized,
    packaged,
    random_crop,
    tokenized,
    write_samples,
)
from numpy.random import Generator
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from PIL import Image, ImageOps

SAMPLES = 300
PARTS = ["calibration", "test"]
# One photograph of each scene: the folder also has stereo pairs, drawings and scans.
OPENCV = """aero1.jpg aloeL.jpg apple.jpg baboon.jpg basketball1.png blox.jpg board.jpg box_in_scene.png building.jpg
    butterfly.jpg chicky_512.png ela_original.jpg fruits.jpg graf1.png home.jpg left.jpg leuvenA.jpg
    licenseplate_motion.jpg messi5.jpg orange.jpg rubberwhale1.png smarties.png squirrel_cls.jpg stuff.jpg sudoku.png"""
STAMP_FOLDERS = ["animals", "food", "hobbies", "household", "plants", "vehicles"]
SMALLEST_STAMP = 128


@dataclass
class Material:
    """Where the photographs and sentences are. Of each list, every other one belongs to a part."""

    share: Path
    polarity: Path

    def pictures(self, rng: Generator, part: str) -> Iterator[Image.Image]:
        half = slice(PARTS.index(part), None, 2)
        nature = [reduced(path) for path in sorted((self.share / "backgrounds/mate/nature").glob("*.jpg"))[half]]
        opencv = [self.share / "doc/opencv-doc/examples/data" / name for name in OPENCV.split()[half]]
        photographs = nature + [reduced(path) for path in opencv + [packaged(name) for name in PHOTOGRAPHS[part]]]
        photographs += self.stamps()[half]
        while True:
            for index in rng.permutation(len(photographs)):
                photograph = photographs[index]
                if photograph.mode == "RGBA":
                    yield set_on(random_crop(rng, nature[rng.integers(len(nature))]), photograph, rng)
                else:
                    yield random_crop(rng, photograph)

    def stamps(self) -> list[Image.Image]:
        paths = [path for name in STAMP_FOLDERS for path in (self.share / "tuxpaint/stamps" / name).rglob("*.png")]
        stamps = [
            Image.open(path) for path in sorted(paths) if "cartoon" not in path.parts and "mirror" not in path.name
        ]
        if not stamps:
            raise SystemExit(f"{self.share} has no stamps: install tuxpaint-stamps-default")
        return [stamp.convert("RGBA") for stamp in stamps if min(stamp.size) >= SMALLEST_STAMP]

    def sentences(self, rng: Generator, part: str) -> list[str]:
        texts = [(self.polarity / f"rt-polarity.{label}").read_text("utf-8") for label in ("pos", "neg")]
        lines = sorted({line.strip() for text in texts for line in text.splitlines()})[PARTS.index(part) :: 2]
        return [lines[index] for index in rng.permutation(len(lines))]


def reduced(path: Path) -> Image.Image:
    image = Image.open(path).convert("RGB")
    image.thumbnail((4 * SIDE, 4 * SIDE))
    return image


def set_on(background: Image.Image, stamp: Image.Image, rng: Generator) -> Image.Image:
    side = int(SIDE * rng.uniform(0.7, 1.0))
    stamp = ImageOps.contain(ImageOps.mirror(stamp) if rng.integers(2) else stamp, (side, side))
    left, top = (int(rng.integers(SIDE - size + 1)) for size in stamp.size)
    background.paste(stamp, (left, top), stamp)
    return background


Source = Callable[[Material, Generator, str], Iterator[Sample]]


def images(name: str, mean: tuple[float, ...] = MEAN, deviation: tuple[float, ...] = DEVIATION) -> Source:
    """The pixels are stored in float16, at half the size."""
    return lambda material, rng, part: (
        {name: normalized(picture, mean, deviation).astype(np.float16)} for picture in material.pictures(rng, part)
    )


def texts(tokenizer: str, *inputs: str) -> Source:
    names = ("input_ids", "attention_mask", *inputs)
    return lambda material, rng, part: tokenized(tokenizer, material.sentences(rng, part), names)


SOURCES: dict[str, Source] = {
    "resnet18": images("input"),
    "resnet50": images("pixel_values"),
    "vit": images("pixel_values", (0.5,), (0.5,)),
    "distilbert-sst2": texts(SENTIMENT_MODEL),
    "minilm": texts("sentence-transformers/all-MiniLM-L6-v2", "token_type_ids"),
}


def export(name: str, model: Path) -> None:
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
        exported = Path(scratch) / model.name
        if name in export_models.MODELS:
            export_models.export(name, exported.parent)
        elif name in export_families.PUBLISHED:
            published = onnx.load(huggingface_hub.hf_hub_download(*export_families.PUBLISHED[name]))
            make_dim_param_fixed(published.graph, "batch_size", 1)
            make_dim_param_fixed(published.graph, "sequence_length", SEQUENCE)
            onnx.save(published, exported)
        else:
            export_families.export(name, exported.parent)
            exported = exported.with_suffix(".legacy.onnx")
        shutil.move(exported, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("polarity", type=Path, help="nltk_data's folder corpora/sentence_polarity")
    parser.add_argument("names", nargs="*", default=list(SOURCES), help=f"of {', '.join(SOURCES)}")
    parser.add_argument("--share", type=Path, default=Path("/usr/share"), help="where Debian's packages are unpacked")
    args = parser.parse_args()
    material = Material(args.share, args.polarity)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        if not (model := args.folder / f"{name}.onnx").exists():
            export(name, model)
        for seed, part in enumerate(PARTS):
            samples = SOURCES[name](material, np.random.default_rng(seed), part)
            write_samples(args.folder / f"{name}.{part}", itertools.islice(samples, SAMPLES))
        print(name, flush=True)


if __name__ == "__main__":
    main()
