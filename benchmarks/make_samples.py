"""Write data for the quantization benchmark, as NAME.calibration/*.npz and NAME.test/*.npz.

resnet18 gets crops of photographs that ship with scikit-image and scikit-learn; no photograph is in both sets.
distilbert-sst2 gets film reviews put together from phrases, none of which is in both sets. The models with seeded
weights get seeded noise, on which their statistics were measured.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import transformers
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

Sample = dict[str, NDArray[np.generic]]

CALIBRATION_SAMPLES = 32
SEQUENCE = 128
SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PHOTOGRAPHS = {
    "calibration": ["skimage/data/astronaut.png", "skimage/data/rocket.jpg", "sklearn/datasets/images/flower.jpg"],
    "test": [
        "skimage/data/chelsea.png",
        "skimage/data/coffee.png",
        "skimage/data/motorcycle_left.png",
        "sklearn/datasets/images/china.jpg",
    ],
}
SUBJECTS = """The film|The script|Her performance|The last act|This sequel|The soundtrack|The dialogue
    |The ending|Its cast|The camera work|The opening scene|His direction|The story|This remake
    |The editing|The villain|The romance|Its humour"""
VERDICTS = """is a quiet triumph|drags on for far too long|never finds its feet|made me laugh out loud
    |feels cheap and rushed|is better than it has any right to be|left me cold|is hard to forget
    |goes nowhere|has real warmth|is not bad at all|tries too hard|deserves a wider audience
    |is an insult to the original|is merely adequate|kept me guessing|wastes a fine idea
    |is neither funny nor moving|grows on you|is exactly what you would expect|looks gorgeous
    |falls apart under its own weight|is sharp and surprising|could have been worse"""
JOINTS = [", but", ", and", ", although", ". Still,", "; what is more,"]


def packaged(name: str) -> Path:
    package, path = name.split("/", 1)
    return Path(str(files(package) / path))


def random_crop(rng: Generator, image: Image.Image) -> Image.Image:
    side = int(min(image.size) * rng.uniform(0.5, 1.0))
    left, top = (int(rng.integers(size - side + 1)) for size in image.size)
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))


def normalized(image: Image.Image, mean: tuple[float, ...], deviation: tuple[float, ...]) -> NDArray[np.float32]:
    return ((np.asarray(image) / 255 - mean) / deviation).transpose(2, 0, 1)[None].astype(np.float32)


def crops(rng: Generator, part: str) -> Iterator[Sample]:
    for name in itertools.cycle(PHOTOGRAPHS[part]):
        yield {"input": normalized(random_crop(rng, Image.open(packaged(name)).convert("RGB")), MEAN, DEVIATION)}


def tokenized(model: str, texts: Iterable[str], inputs: tuple[str, ...]) -> Iterator[Sample]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for text in texts:
        encoded = tokenizer(text, padding="max_length", truncation=True, max_length=SEQUENCE, return_tensors="np")
        yield {key: encoded[key].astype(np.int64) for key in inputs}


def review_texts(rng: Generator, part: str) -> Iterator[str]:
    subjects, verdicts = (
        [phrase.strip() for index, phrase in enumerate(text.split("|")) if (index % 3 == 0) == (part == "calibration")]
        for text in (SUBJECTS, VERDICTS)
    )
    seen = set()
    while True:
        clauses = [f"{rng.choice(subjects)} {rng.choice(verdicts)}" for _ in range(rng.integers(1, 5))]
        text = clauses[0] + "".join(f"{rng.choice(JOINTS)} {clause.lower()}" for clause in clauses[1:]) + "."
        if text not in seen:
            seen.add(text)
            yield text


def reviews(rng: Generator, part: str) -> Iterator[Sample]:
    return tokenized(SENTIMENT_MODEL, review_texts(rng, part), ("input_ids", "attention_mask"))


def tokens(rng: Generator, _: str) -> Iterator[Sample]:
    while True:
        mask = (np.arange(SEQUENCE) < rng.integers(32, SEQUENCE + 1)).astype(np.int64)[None]
        yield {"input_ids": rng.integers(1000, 30522, (1, SEQUENCE)) * mask, "attention_mask": mask}


def noise(name: str, *shape: int) -> Callable[[Generator, str], Iterator[Sample]]:
    return lambda rng, _: ({name: rng.standard_normal(shape, np.float32)} for _ in itertools.count())


# Each model's source of samples, and the size of its test set.
SOURCES = {
    "resnet18": (crops, 24),
    "mobilenet_v2": (noise("input", 1, 3, SIDE, SIDE), 4),
    "wav2letter": (noise("waveform", 1, 1, 16000), 2),
    "distilbert-sst2": (reviews, 100),
    "mobilebert": (tokens, 6),
    "deeplabv3": (noise("input", 1, 3, SIDE, SIDE), 1),
}


def write_samples(folder: Path, samples: Iterable[Sample]) -> None:
    folder.mkdir(exist_ok=True)
    for index, sample in enumerate(samples):
        np.savez(folder / f"{index:03}.npz", allow_pickle=False, **sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that export_models.py wrote")
    folder = parser.parse_args().folder
    for name, (source, tests) in SOURCES.items():
        for seed, (part, count) in enumerate([("calibration", CALIBRATION_SAMPLES), ("test", tests)]):
            samples = source(np.random.default_rng(seed), part)
            write_samples(folder / f"{name}.{part}", itertools.islice(samples, count))


if __name__ == "__main__":
    main()
