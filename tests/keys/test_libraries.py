"""Each adapter against the real library."""

import decimal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from keys.verdicts import state_in
from support import last, numbers

from dscache import UnhashableError, cached_map, explain, fingerprint
from dscache.execute.workers.pack import pack
from dscache.execute.workers.unpack import unpack
from dscache.keys import describe
from dscache.observe.hooks import observe


def key(function):
    return describe(function, {}).recipe.key


def install(code, version, folder="lib"):
    code.write(f"{folder}/birds/__init__.py", f"def count(): return {version!r}")
    for old in code.folder.glob(f"{folder}/*.dist-info"):
        old.rename(old.with_suffix(".old"))
    code.write(f"{folder}/bird_tools-{version}.dist-info/RECORD", "birds/__init__.py,,\n")


@pytest.mark.parametrize("folder", ["lib", "site-packages"])
def test_a_library_counts_by_its_version_whether_or_not_it_is_loaded(code, monkeypatch, folder):
    install(code, "1.0", folder)
    monkeypatch.syspath_prepend(code.folder / folder)
    fn = code.load("def fn(row):\n import birds\n return {'out': birds.count()}").fn
    cached_map(numbers(1), fn)
    assert explain(numbers(1), fn).status == "hit"
    install(code, "2.0", folder)
    [change] = explain(numbers(1), fn).changes
    assert (change.kind, change.name, change.detail) == ("library", "birds", "1.0 -> 2.0")
    cached_map(numbers(1), fn, ignore=["birds"])
    install(code, "3.0", folder)
    assert explain(numbers(1), fn, ignore=["birds"]).status == "hit"


@pytest.fixture
def backend():
    tokenizers = pytest.importorskip("tokenizers")
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "owl": 1, "_": 2}, unk_token="?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return made


def test_a_bare_tokenizer_counts_with_its_truncation(backend):
    before = fingerprint(backend)
    backend.encode("owl")
    assert fingerprint(backend) == before
    backend.enable_truncation(2)
    assert fingerprint(backend) != before


@pytest.mark.loads_torch
def test_a_tokenizer_keeps_its_key_after_use_but_not_after_a_change(backend):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_")

    def fn(text):
        return tokenizer(text, truncation=True, padding="max_length", max_length=3)

    capture = describe(fn, {})
    fn("owl owl")
    assert capture.changed() == []
    keys = {capture.recipe.key, key(fn), key(unpack(pack(fn)))}
    assert len(keys) == 1
    for change in (lambda: tokenizer.add_tokens(["swan"]), lambda: setattr(tokenizer, "padding_side", "left")):
        change()
        assert key(fn) not in keys
        keys.add(key(fn))


def test_a_unigram_tokenizer_keeps_its_key_in_a_worker():
    tokenizers = pytest.importorskip("tokenizers")
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([("a", -2.0122928619384766)], 0))
    assert fingerprint(unpack(pack(made))) == fingerprint(made)


@pytest.mark.loads_torch
def test_a_pipeline_is_not_state(backend, monkeypatch):
    # transformers imports a package called `kernels`, which a helper module of the tests must not shadow.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry) != Path(__file__).parents[1]])
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=3, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_")
    model = transformers.BertForSequenceClassification(config).eval()
    classify = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    capture = describe(lambda text: classify(text), {})
    before = fingerprint(classify)
    classify("owl")
    model(**tokenizer("owl", return_tensors="pt"), output_hidden_states=True)  # It installs hooks in its layers.
    assert (capture.changed(), fingerprint(classify)) == ([], before)


@pytest.mark.loads_torch
def test_a_torch_module_counts_by_its_weights_mode_and_code(code):
    torch = pytest.importorskip("torch")
    text = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                torch.manual_seed(0)
                self.layer = torch.nn.Linear(2, 2)
            def forward(self, x):
                return self.layer(x) * 1
    """
    net = code.load(text).Net()
    first = fingerprint(net)
    net(torch.ones(2)).sum().backward()
    assert fingerprint(net) == first == fingerprint(code.load(text).Net()) == fingerprint(unpack(pack(net)))
    others = [fingerprint(code.load(text.replace("* 1", "* 2")).Net()), fingerprint(net.eval())]
    net.layer.weight.data[0, 0] += 1
    assert len({first, *others, fingerprint(net)}) == 4


@pytest.mark.loads_torch
def test_a_tensor_counts_by_its_values_only():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    assert fingerprint(grid.T) == fingerprint(grid.T.contiguous().requires_grad_())
    kinds = [grid, grid.bfloat16(), grid.to_sparse(), grid[0, 1], grid[:0], grid.bool(), grid.to("meta")]
    assert len(set(map(fingerprint, kinds))) == len(kinds)


@pytest.mark.loads_torch
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_module_counts_by_its_weights():
    torch = pytest.importorskip("torch")
    module = torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1))
    before = fingerprint(module)
    module(torch.ones(1))
    assert fingerprint(module) == before
    module.weight.data += 1
    assert fingerprint(module) != before


@pytest.mark.thorough
def test_batch_norm_in_training_is_state():
    torch = pytest.importorskip("torch")
    norm = torch.nn.BatchNorm1d(1)
    cached_map(numbers(1), lambda _: {"out": norm(torch.tensor([[1.0], [5.0]])).sum().item()})
    assert state_in(last()) == "norm"


def never(block):
    raise AssertionError("computed")


def test_a_lazy_array_is_not_computed(code):
    array = pytest.importorskip("dask.array")
    lazy = [
        array.ones(10**12, chunks=10**11).map_blocks(never, dtype=float, meta=array.ones(0)._meta) + n
        for n in (1, 1, 2)
    ]
    assert fingerprint(lazy[0]) == fingerprint(lazy[1]) != fingerprint(lazy[2])


def test_a_lazy_array_counts_by_the_functions_in_its_graph(code):
    pytest.importorskip("dask.array")
    text = "import dask.array\nK = {}\ndef scale(block): return block * K\nLAZY = dask.array.ones(4).map_blocks(scale)"
    assert fingerprint(code.load(text.format(1)).LAZY) != fingerprint(code.load(text.format(2)).LAZY)


def test_xarray_counts_by_values_and_coordinates(code):
    xarray = pytest.importorskip("xarray")
    made = [xarray.Dataset({"t": ("x", [1, t])}, {"x": [0, x]}) for t, x in [(2, 1), (2, 1), (3, 1), (2, 5)]]
    digests = [fingerprint(data) for data in made]
    assert digests[0] == digests[1]
    assert len({*digests, fingerprint(made[0]["t"]), fingerprint(made[0].chunk())}) == 5


def test_xarray_on_disk_counts_by_its_file(code):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("scipy")

    def opened(last):
        xarray.Dataset({"t": ("x", [1.0, last])}).to_netcdf("data.nc", engine="scipy")
        with xarray.open_dataset("data.nc", engine="scipy") as data:
            capture = describe(lambda _: data["t"].values, {})
            assert not data["t"].variable._in_memory
            assert data["t"].values[1] == last
            assert capture.changed() == []
            return capture.recipe.key

    assert opened(2.0) == opened(2.0) != opened(3.0)


class Answer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", f"visit={id(self)}")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.parametrize(("name", "kind"), [("httpx", "Client"), ("httpx2", "Client"), ("requests", "Session")])
def test_an_http_client_counts_by_its_settings_and_is_not_state(name, kind):
    make = getattr(pytest.importorskip(name), kind)
    with ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server, make() as client:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        capture = describe(lambda url: client.get(url), {})
        with observe() as reads:
            for _ in range(2):
                client.get(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
        assert (capture.changed(), [read for read in reads if read.kind == "env"]) == ([], [])
        with make() as unused:
            assert fingerprint(client) == fingerprint(unused)
            client.headers["X-Model"] = "large"
            assert fingerprint(client) != fingerprint(unused)


def test_the_first_request_of_a_client_is_not_state():
    httpx = pytest.importorskip("httpx")
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    before = fingerprint(client)
    cached_map(numbers(1), lambda _: {"out": client.get("http://127.0.0.1/").status_code})
    assert (state_in(last()), fingerprint(client)) == ("", before)


def test_the_precision_of_decimals_counts():
    before = fingerprint(decimal.Decimal)
    with decimal.localcontext() as context:
        context.prec = 3
        assert fingerprint(decimal.Decimal) != before


@pytest.mark.loads_torch
def test_polars_counts_by_content():
    polars = pytest.importorskip("polars")
    digests = [fingerprint(polars.DataFrame({"word": ["a" * 20, word]})) for word in "aab"]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.loads_torch
def test_a_polars_query_over_a_file_is_refused(code):
    polars = pytest.importorskip("polars")
    assert fingerprint(polars.LazyFrame({"n": [1]})) != fingerprint(polars.LazyFrame({"n": [2]}))
    with pytest.raises(UnhashableError, match="collect it first"):
        fingerprint(polars.scan_csv(code.write("sizes.csv", "n\n1")))


def test_a_widget_counts_by_its_settings_and_a_progress_bar_not_at_all():
    widgets = pytest.importorskip("ipywidgets")
    boxes = [
        widgets.VBox([widgets.Dropdown(options=[("size", size)]), widgets.IntProgress(size)]) for size in (1, 1, 2)
    ]
    boxes[1].children[1].value += 1
    assert fingerprint(boxes[0]) == fingerprint(boxes[1]) != fingerprint(boxes[2])


@pytest.mark.loads_torch
def test_truncation_on_the_backend_counts_for_code_that_uses_the_backend(backend):
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=backend)
    functions = (lambda text: tokenizer(text)), (lambda text: tokenizer.backend_tokenizer.encode(text))
    before = list(map(fingerprint, functions))
    tokenizer.backend_tokenizer.enable_truncation(2)
    assert [fingerprint(function) == old for function, old in zip(functions, before)] == [True, False]


@pytest.mark.loads_torch
def test_a_tokenizer_counts_neither_by_its_folder_nor_by_a_pad_token_that_the_function_sets(backend, tmp_path):
    transformers = pytest.importorskip("transformers")

    def step(folder):
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="_").save_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

        def fn(text):
            tokenizer.pad_token = tokenizer.eos_token
            return tokenizer(text, padding=True)

        return fn, tokenizer

    (fresh, tokenizer), (tried, _) = step(tmp_path / "one"), step(tmp_path / "two")
    tried("owl")
    capture = describe(fresh, {})
    assert (capture.recipe.key, tokenizer.pad_token) == (key(tried), None)
    fresh("owl")
    assert capture.changed() == []


def test_later_pages_of_an_image_count(tmp_path):
    pil = pytest.importorskip("PIL.Image")

    def pages(last):
        pil.new("L", (2, 2)).save(tmp_path / "scan.tiff", save_all=True, append_images=[pil.new("L", (2, 2), last)])
        with pil.open(tmp_path / "scan.tiff") as image:
            digest = fingerprint(image)
            image.seek(1)
            assert image.getpixel((0, 0)) == last
            return digest

    assert pages(1) == pages(1) != pages(2)


def test_a_table_that_a_library_builds_on_demand_does_not_count_but_one_that_it_reads_does(code, monkeypatch):
    library = """
        class Matcher:
            def __init__(self):
                self.words = ["a"]
                self._table = None
                self._list = None
            def match(self, word):
                if self._table is None:
                    self._build()
                return word in self._table
            def _build(self):
                self._table = set(self.words)
            def _listed(self):
                if self._list is None:
                    self._list = open("site-packages/matching.py").read()
    """
    code.write("site-packages/matching.py", library)
    monkeypatch.syspath_prepend(code.folder / "site-packages")
    matcher = code.load("import matching\nmatcher = matching.Matcher()").matcher
    before = fingerprint(matcher)
    matcher.match("a")
    assert fingerprint(matcher) == before
    matcher._listed()
    assert fingerprint(matcher) != before


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"headers": {"Authorization": "Bearer other"}}, False),
        ({"params": {"access_token": "other"}}, False),
        ({"auth": ("me", "other"), "timeout": 1}, False),
        ({"base_url": "http://me:other@127.0.0.1"}, False),
        ({"base_url": "http://127.0.0.1/v2"}, True),
        ({"headers": {"X-Author": "other"}}, True),
        ({"params": {"max_tokens": 1}}, True),
        ({"follow_redirects": True}, True),
    ],
)
def test_a_client_counts_by_where_and_what_it_asks(options, counts):
    httpx = pytest.importorskip("httpx")
    usual = {"base_url": "http://127.0.0.1", "verify": False}
    assert (fingerprint(httpx.Client(**usual | options)) != fingerprint(httpx.Client(**usual))) == counts


@pytest.mark.loads_torch
def test_a_layer_with_weight_norm_counts_by_its_weights():
    torch = pytest.importorskip("torch")
    layers = [torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1)) for _ in range(2)]
    assert fingerprint(layers[0]) != fingerprint(layers[1])
    layers[1].load_state_dict(layers[0].state_dict())
    assert fingerprint(layers[0]) == fingerprint(layers[1])
