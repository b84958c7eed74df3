"""The docs' examples run, their links lead somewhere, and the API page is complete."""

import ast
import asyncio
import inspect
import io
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import npystream as ns
import npystream.adapters
from tests.support import zarr_stores
from tests.support.builders import tensors
from tests.support.paths import ROOT

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
# Their examples need a launcher, a server or a heavy partner, so only their calls are checked.
NOT_RUN = {"docs/distributed.md", "docs/pytorch.md", "docs/remote.md"}
ADAPTERS = Path(npystream.adapters.__file__).parent
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SIGNAL = np.arange(1024, dtype=np.complex64)
PSI = np.linspace(0, 1 + 1j, 600, dtype=np.complex64).reshape(300, 2)
KSPACE = SIGNAL[:12].reshape(4, 3)
FIELDS = np.arange(48, dtype=np.float32).reshape(2, 6, 4)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    """Parse a page's Python blocks, keeping its line numbers."""
    source = text(page)
    return [
        ast.parse("\n" * source.count("\n", 0, block.start(2)) + block[2], page)
        for block in FENCE.finditer(source)
        if block[1] == "python"
    ]


WITH_EXAMPLES = [page for page in PAGES if examples(page)]


def compiled(example, page):
    return compile(example, ROOT / page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.fixture
def given(tmp_path, monkeypatch):
    """The files and the names that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    folders = "scans fields volumes web code radio features frames weather speech knee"
    for folder in (*folders.split(), "animals/cat", "animals/dog"):
        Path(folder).mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(4):
        image = np.arange(140, dtype=np.complex64).reshape(70, 2) + index
        np.save(f"scans/{index}.npy", image)
        np.savez(f"scans/{index}.npz", image=image, mask=image.real % 3 == 1)
        np.save(f"fields/{index}.npy", np.full((4, 170), index, np.float32))
        np.save(f"volumes/{index}.npy", np.full((2, 40, 40), index, np.float32))
        np.save(f"animals/{'cat' if index else 'dog'}/{index}.npy", np.full(2, index))
        np.save(f"speech/{index}.npy", np.ones((index + 1, 3), np.float32))
    for scan, psi in enumerate(PSI.reshape(5, -1, 2)):
        Path(f"train/scan_{scan}").mkdir(parents=True)
        np.save(f"train/scan_{scan}/psi.npy", psi)
        np.save(f"train/scan_{scan}/diffraction.npy", np.abs(psi))
    for frame in (1, 2, 10):
        np.save(f"frames/{frame}.npy", np.full(2, frame))
    np.save("frames/dark_1.npy", np.zeros(2, int))
    np.savez("weather/0.npz", t2m=rng.normal(280, 9, (50, 4, 8)), u10=rng.normal(0, 3, (50, 4, 8)))
    np.ones(1024, np.uint16).tofile("code/0.bin")
    np.zeros(4096, np.uint16).tofile("web/0.bin")
    SIGNAL.tofile("radio/0.sigmf-data")
    Path("radio/0.sigmf-meta").write_text('{"global": {"core:datatype": "cf32_le"}}')
    Path("features/0.safetensors").write_bytes(tensors({"image": image, "label": np.arange(70)}))
    for index, width in enumerate((2, 3)):
        with h5py.File(f"knee/{index}.h5", "w") as file:
            file.create_dataset("kspace", data=KSPACE[:, :width], compression="gzip")
    for member, values in zip(("t2m", "u10"), FIELDS, strict=True):
        zarr_stores.save(Path("era5/2020.zarr"), values, (1, 4), member=member)
    zarr_stores.save(Path("frames.zarr"), PSI, (100, 2))
    np.save("signal.npy", SIGNAL)
    body = Path("signal.npy").read_bytes()

    async def stream():
        yield body

    # The hand-off to PyTorch, which is heavy, is tested in tests/wide.
    monkeypatch.setattr(ns.Batch, "torch", ns.Batch.numpy)
    return {
        "asyncio": asyncio,
        "np": np,
        "ns": ns,
        "labels": np.arange(300),
        "weights": np.full(4, 0.25),
        "step": lambda *tensors: None,
        "model": lambda batch: batch.numpy(),
        "request": SimpleNamespace(stream=stream),
    }


def run_page(page, scope):
    for example in examples(page):
        pending = eval(compiled(example, page), scope)
        if pending is not None:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(pending)
    return scope


@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page not in NOT_RUN])
def test_the_examples_run(page, given):
    scope = run_page(page, given)
    for value in scope.values():
        if hasattr(value, "per_file"):  # making a source reads nothing
            with ns.Reader(value, device="cpu") as reader:
                assert len(next(iter(reader))) == 1


@pytest.fixture
def recipes(given):
    return SimpleNamespace(**run_page("docs/recipes.md", given))


def epoch_of(reader):
    with reader:
        return np.concatenate([batch.numpy() for batch in reader])


def test_the_recipes_look_at_and_label_the_samples(recipes):
    np.testing.assert_array_equal(recipes.sample, PSI[17], strict=True)
    np.testing.assert_array_equal(recipes.few, PSI[:8], strict=True)
    assert recipes.classes == ["cat", "dog"]
    assert recipes.targets.tolist() == [0, 0, 0, 1]
    ((frames, exposures),) = ns.Reader(recipes.exposures, batch_size=3, device="cpu")
    assert (frames.data[:, 0] / 10).tolist() == exposures.tolist()
    assert recipes.lengths == [1, 2, 3, 4]
    assert len(recipes.scores) == 60
    for (path, row), score in recipes.scores.items():
        np.testing.assert_array_equal(score, np.load(path)[row])


def test_the_recipes_split_filter_and_mix(recipes):
    for most, one in ((recipes.train, recipes.validation), (recipes.rest, recipes.held_out)):
        assert sorted([*most["psi"].paths, *one["psi"].paths]) == list(recipes.psi.paths)
        assert (len(most["diffraction"]), len(one["diffraction"])) == (240, 60)
    bright = PSI[(np.abs(PSI) ** 2).mean(axis=1) > 0.5]
    np.testing.assert_array_equal(list(recipes.bright["diffraction"]), np.abs(bright))
    assert sorted(recipes.balanced[1]) == [0, 0, 1, 1]
    assert [window[0] for window in recipes.joined] == [0] * 31 + [1] * 7
    assert epoch_of(ns.Reader(recipes.mixed, batch_size=100, device="cpu"))[:, 0].sum() == 250


def test_the_recipes_cut_and_normalise_windows(recipes):
    with np.load("weather/0.npz") as archive:
        weather = np.stack([archive["t2m"], archive["u10"]])
    assert len(recipes.past) == len(recipes.future) == 46
    np.testing.assert_array_equal(recipes.past[3], weather[:, 3:7])
    np.testing.assert_array_equal(recipes.future[3], weather[:, 7])
    normalised = epoch_of(recipes.normalised)
    np.testing.assert_allclose(normalised.mean((0, 2, 3)), [0, 0], atol=0.25)
    np.testing.assert_allclose(normalised.std((0, 2, 3)), [1, 1], atol=0.25)
    np.testing.assert_array_equal(recipes.windows[1], SIGNAL[128:384], strict=True)


def test_the_recipes_crop_and_flip_an_image_and_its_mask_alike(recipes):
    with recipes.augmented as reader:
        steps = [(batch["image"].numpy().real, batch["mask"].numpy()) for batch in reader]
    images, masks = map(np.concatenate, zip(*steps, strict=True))
    np.testing.assert_array_equal(masks, images % 3 == 1)
    assert 0 < (images[:, 0, 0] > images[:, 1, 0]).sum() < len(images) == 32


def test_the_recipes_resume_after_the_first_batch(recipes):
    with recipes.resumed as reader:
        steps = [recipes.first, *reader]
    assert sorted(index for step in steps for index in step["psi"].indices) == list(range(240))


def test_the_hdf5_and_zarr_examples_read_their_files(given):
    scope = SimpleNamespace(**run_page("docs/formats.md", given))
    padded = np.concatenate([KSPACE * [1, 1, 0], KSPACE])
    np.testing.assert_array_equal(epoch_of(scope.knees), padded)
    np.testing.assert_array_equal(epoch_of(scope.weather), FIELDS.swapaxes(0, 1), strict=True)
    np.testing.assert_array_equal(np.sort(epoch_of(scope.frames), axis=0), PSI, strict=True)


def test_the_writing_examples_give_what_numpy_loads(given):
    scope = run_page("docs/writing.md", given)
    for name, values in {"copy": SIGNAL, "features": PSI, "ordered": PSI}.items():
        np.testing.assert_array_equal(np.load(f"{name}.npy"), values, strict=True)
    np.testing.assert_array_equal(scope["values"], SIGNAL, strict=True)
    for archive in ("pair.npz", io.BytesIO(scope["body"])):
        with np.load(archive) as members:
            np.testing.assert_array_equal(members["label"], given["labels"], strict=True)


def test_the_service_example_answers_a_request(given):
    scope = run_page("docs/services.md", given)
    np.testing.assert_array_equal(scope["tensor"].numpy(), SIGNAL, strict=True)

    async def serve():
        async with ns.Engine(device="cpu") as scope["engine"]:
            answering = asyncio.create_task(scope["answer_batches"]())
            answer = await scope["handle"](scope["request"])
            scope["feed"].close()
            await answering
        return answer

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        np.testing.assert_array_equal(runner.run(serve()), SIGNAL, strict=True)


def adapter_names(adapter):
    """Map an adapter's public names to their options, without importing its partner."""
    body = ast.parse((ADAPTERS / f"{adapter}.py").read_text(encoding="utf-8")).body
    (exported,) = (n.value for n in body if ast.unparse(n).startswith("__all__"))
    names = dict.fromkeys(ast.literal_eval(exported))
    for node in body:
        if getattr(node, "name", None) in names:
            function = node
            if isinstance(node, ast.ClassDef):
                function = {getattr(n, "name", None): n for n in node.body}.get("__init__")
            if function and not function.args.kwarg:
                names[node.name] = {a.arg for a in function.args.args + function.args.kwonlyargs}
    return names


def options(thing):
    """Name a callable's parameters; ``None`` if it takes any."""
    parameters = inspect.signature(thing).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_use_only_public_names_and_options(page):
    imported = {}
    for example in examples(page):
        compiled(example, page)
        for node in ast.walk(example):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("npystream.adapters."):
                offered = adapter_names(node.module.rpartition(".")[2])
                imported |= {
                    alias.asname or alias.name: offered[alias.name] for alias in node.names
                }
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "ns":
                assert node.attr in ns.__all__
            elif isinstance(node, ast.Call):
                called = ast.unparse(node.func)
                known = imported.get(called)
                if re.fullmatch(r"ns\.\w+", called):
                    known = options(getattr(ns, node.func.attr))
                if known is not None:
                    assert {word.arg for word in node.keywords if word.arg} <= known, called


def anchors(path):
    prose = FENCE.sub("", path.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text("README.md")] == []


def test_the_api_page_has_every_name_member_and_option():
    wanted = set(ns.__all__)
    for thing in (getattr(ns, name) for name in ns.__all__):
        if inspect.isfunction(thing):
            wanted |= set(inspect.signature(thing).parameters)
        elif not issubclass(thing, ns.Error | Warning):
            wanted |= {name for name in dir(thing) if not name.startswith("_")}
            wanted |= options(thing) or set()
    for module in pkgutil.iter_modules([str(ADAPTERS)]):
        if not module.name.startswith("_"):
            wanted |= set(adapter_names(module.name))
    page = text("docs/api.md")
    code = [block[2] for block in FENCE.finditer(page)]
    code += re.findall(r"`([^`]+)`", FENCE.sub("", page))
    assert wanted - set(re.findall(r"\w+", " ".join(code))) == set()
