"""The page of `--report`, in a real browser."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from playwright.sync_api import sync_playwright

NAMES = [
    "<script>document.title = 'ran'</script>",
    '"><img src=x onerror="document.title = 1">',
    "</title></svg><b id='injected'>{{ 7 * 7 }} &amp;",
    "/encoder/" + "very_long_name_without_a_break_" * 6,
]
ARTIFACT = "it's <my> $net.bin"


def save_model(path):
    rng, nodes, weights, x = np.random.default_rng(0), [], [], "<i>image"
    for index, name in enumerate(NAMES):
        kernel = rng.normal(0, 0.2, (8, 8 if index else 3, 3, 3)).astype(np.float32)
        weights.append(numpy_helper.from_array(kernel, f"w{index}"))
        nodes.append(helper.make_node("Conv", [x, f"w{index}"], [f"{name} sums"], name, pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"{name} sums"], [x := f"{name} out"]))
    image = helper.make_tensor_value_info("<i>image", onnx.TensorProto.FLOAT, [1, 3, 96, 96])
    output = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [image], [output], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), path)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    save_model(folder / "<u>net.onnx")
    flags = ["--soc", "QCS9100", "-o", ARTIFACT, "--report", "page.html", "--tune", "--json"]
    done = subprocess.run(
        [os.environ["HEXLIFT"], "compile", "<u>net.onnx", *flags], cwd=folder, capture_output=True, check=True
    )
    return folder / "page.html", json.loads(done.stdout)


@pytest.fixture(scope="module")
def profile(compiled):
    flags = ["--soc", "QCS9100", "--choices", compiled[1]["outputs"][0]["choices"], "--json"]
    command = [os.environ["HEXLIFT"], "profile", "<u>net.onnx", *flags]
    return json.loads(subprocess.run(command, cwd=compiled[0].parent, capture_output=True, check=True).stdout)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, compiled):
    page, fetched, complaints = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(compiled[0].as_uri())
    yield page
    assert (fetched, complaints) == ([compiled[0].as_uri()], [])


def test_names_stay_text(page):
    assert page.locator("script, img, i, u, #injected").count() == 0
    assert page.title() == "<u>net.onnx · hexlift"
    assert set(NAMES) <= set(page.locator("code").all_inner_texts())
    for command in page.locator("pre").inner_text().splitlines():
        assert shlex.split(command)[2] == ARTIFACT


def test_it_shows_the_commands_own_figures(page, compiled, profile):
    result, text = compiled[1], page.locator("body").inner_text()
    assert page.locator(".verdict strong").inner_text() == "Passed"
    output, check = result["outputs"][0], result["verification"]["outputs"][0]
    assert f"{output['estimated_us']} µs" in text
    assert f"{profile['forecast_us']} µs" in text
    assert f"{profile['forecast']['low_us']} to {profile['forecast']['high_us']} µs" in text
    slowest = max(profile["layers"], key=lambda layer: layer["us"])
    first_row = page.locator(".times tr").nth(1).inner_text()
    assert slowest["node"] in first_row and f"{slowest['us']:.{int(slowest['us'] < 9.95)}f} µs" in first_row
    assert f"{check['error']:.2%}" in text
    assert f"{-(-output['traffic']['read_bytes'] // 1000)} kB" in text
    assert f"QAIRT {result['sdk']['version']}" in text
    assert all(name in text for name in result["rewrites"])
    assert "--image-input nhwc" in text and "multiples of 32" in text


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "light"), (1280, "dark")])
def test_it_fits_the_window(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.screenshot(path=Path(os.environ["SCREENSHOTS"], f"report-{width}-{scheme}.png"), full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    chart, points = page.locator("svg").bounding_box(), page.locator("circle").all()
    assert len(points) >= len(NAMES)
    for box in (point.bounding_box() for point in points):
        for start, size in (("x", "width"), ("y", "height")):
            assert chart[start] <= box[start] + box[size] / 2 <= chart[start] + chart[size]
