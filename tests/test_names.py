"""How a model is named: tags such as `:Q4_K_M`, and the cached file that `weights` leads to."""

import json
import shutil
from pathlib import Path

import checkpoints
import fake_hub
import gguf
import gguf_files
import huggingface_hub
import pytest

import powerinfer2
from powerinfer2._cache_names import cached_path
from powerinfer2._hub import snapshot, tags
from powerinfer2._hub.repository import Repository
from powerinfer2.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::powerinfer2.PowerInferWarning")

FILES = [
    ".gitattributes",
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "M-IQ4_XS.gguf",
    "M-Q2_K_L.gguf",
    "M-Q4_K_M.gguf",
    "M-Q4_K_M.gguf.sha256",
    "A-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.q8_0.gguf",
    "Q6_K/model-00002-of-00002.gguf",
    "Q6_K/model-00001-of-00002.gguf",
    "Other-Q2_K_L.gguf",
    "M-F16-imatrix.gguf",
    "A-Q8_0-imatrix.gguf",
    "M-Q5_0-imatrix.gguf",
    "mmproj-F16.gguf",
    "MTP/mtp-M-Q8_0.gguf",
    "../Q3_K_M.gguf",
    "plain.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("latest", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "A-UD-Q4_K_M.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q8_0", "M.q8_0.gguf"),
        ("Q2_K_L", None),
        ("bf16", "BF16/M-BF16-00001-of-00002.gguf"),
        ("Q6_K", "Q6_K/model-00001-of-00002.gguf"),
        ("other-q2_k_l.gguf", "Other-Q2_K_L.gguf"),
        ("M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf"),
        ("Q5_0", "M-Q5_0-imatrix.gguf"),
        ("plain", "plain.gguf"),
        *((tag, None) for tag in ("Q4_K", "Q2_K", "Q4_XS", "F16", "Q3_K_M", "Q4.K.M")),
    ],
)
def test_which_file_a_tag_names(tag, file):
    assert tags.choose(FILES, tag) == tags.choose(reversed(FILES), tag) == file


def test_the_default_tag_falls_back():
    assert tags.choose(["m-F16.gguf", "m-Q8_0.gguf"], "latest") == "m-Q8_0.gguf"
    assert tags.choose(["mmproj-Q8_0.gguf", "z.gguf"], "latest") == "z.gguf"
    assert tags.choose(["mmproj-Q8_0.gguf"], "latest") is None


@pytest.mark.parametrize(
    ("tag", "names", "matches"),
    [
        ("latest", "x-BF16 x-Q4_K_S", "x-Q4_K_S"),
        ("latest", "x-IQ1_S x-Q3_K_M x-Q5_0 x-Q6_K", "x-Q5_0"),
        ("latest", "x-F16 x-IQ1_S x-Q3_K_M", "x-Q3_K_M"),
        ("latest", "x-3b-Q4_K_M x-7b-Q4_K_M x-7b-Q8_0", "x-3b-Q4_K_M x-7b-Q4_K_M"),
        ("M", "x-IQ1_M x-Q8_0", ""),
        ("7b", "x-7b-IQ1_S x-7b-Q4_K_M", "x-7b-IQ1_S x-7b-Q4_K_M"),
        ("7b", "x-3b-Q4_0 x-7b-BF16 x-7b-Q4_0", "x-7b-Q4_0"),
        ("Q4_0", "x_Q4_0", "x_Q4_0"),
        ("Q4_0", "x-Q4_0 x-Q4_0-00001-of-00002 x-Q4_0-00002-of-00002", "x-Q4_0"),
        ("x.gguf", "a/x b/x", "a/x b/x"),
        ("x.gguf", "a/x x", "x"),
    ],
)
def test_a_tag_prefers_a_quantized_file_and_never_guesses(tag, names, matches):
    files, expected = ([f"{name}.gguf" for name in own.split()] for own in (names, matches))
    assert tags.matches(files, tag) == expected


def test_every_choice_names_another_model():
    chosen = [tags.choose(FILES, tag) for tag in tags.choices(FILES)]
    assert len(set(chosen) - {None}) == len(chosen) == 12


@pytest.mark.parametrize("host", ["", "hf.co/", "huggingface.co/", "https://huggingface.co/"])
def test_a_tag_follows_any_spelling_of_a_repository(host):
    parsed = Repository.parse(f"{host}owner/name.gguf:UD-Q4_K_XL", "main")
    assert parsed == Repository("owner/name.gguf", None, tag="UD-Q4_K_XL")
    assert Repository.parse(f"{host}owner/name:", None) is None


def write_quantized(path):
    config = checkpoints.LLAMA | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    tensors = gguf_files.arranged(config, checkpoints.weights(config))
    kind = gguf.GGMLQuantizationType.Q8_0
    for key in [key for key in tensors if "ffn" in key and "norm" not in key]:
        tensors[key] = gguf.quantize(tensors[key].astype("f"), kind), kind
    return gguf_files.write(path, config, tensors)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served" / "F16").mkdir(parents=True)
    gguf_files.write(tmp_path / "served" / "F16" / "m-F16.gguf", split=8)
    write_quantized(tmp_path / "served" / "m-Q8_0.gguf")
    return tmp_path / "served"


@pytest.fixture
def hub(served, tmp_path, monkeypatch, cache):
    yield from fake_hub.standing_in(served, tmp_path, monkeypatch, cache)


def listed(capsys):
    capsys.readouterr()
    assert main(["list", "--json"]) == 0
    return sorted(row["weights"] for row in json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("listing", ["info", "tree"])
def test_a_tag_and_its_file_share_one_conversion(hub, listing):
    hub.listings = {listing}
    path = powerinfer2.load("owner/name:Q8_0").path
    assert hub.names()[0] == listing
    hub.transfers.clear()
    for spelling in ("hf.co/owner/name:q8_0", "owner/name/m-Q8_0.gguf", path.stem):
        assert powerinfer2.load(spelling).path == path
    assert not hub.transfers
    assert powerinfer2.load("owner/name:latest").path == path
    assert hub.names() == [listing]
    assert powerinfer2.load("owner/name:Q8_0", revision="v2").path != path


def test_a_list_in_pages_outlasts_a_silent_server(hub, monkeypatch):
    hub.listings, hub.page_entries = {"tree"}, 1
    hub.faults["tree"] = [fake_hub.Cut(0, stalls=True)]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 2)
    files = [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*.gguf")]
    assert snapshot.listed_files(Repository("owner/name", None)) == sorted(files)
    assert not hub.faults["tree"]


def test_a_tag_works_in_every_command(hub, tmp_path, capsys):
    assert main(["verify", "owner/name:F16"]) == main(["rm", "owner/name:F16"]) == 1
    assert not hub.transfers
    assert main(["plan", "owner/name:F16"]) == 0
    assert "converted as it downloads" in capsys.readouterr().out
    assert not list(tmp_path.glob("cache/*.pi2*"))
    for command in ("convert", "show", "verify", "plan"):
        assert main([command, "owner/name:F16"]) == 0
    assert powerinfer2.load("owner/name:Q8_0", draft="owner/name:F16").plan.draft
    assert listed(capsys) == ["auto", "q4"]
    assert main(["rm", "owner/name:f16"]) == 0
    assert listed(capsys) == ["auto"]
    assert main(["rm", "owner/name:Q8_0", "--weights", "auto"]) == 0
    assert listed(capsys) == []


def test_offline_a_tag_finds_a_conversion_of_its_file(hub, tmp_path, monkeypatch):
    path = powerinfer2.convert("owner/name/m-Q8_0.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert main(["verify", "owner/name:Q8_0"]) == 0
    assert powerinfer2.load("owner/name:Q8_0").path == path
    (record,) = tmp_path.glob("cache/tags/*")
    for damage in ("", "[1]", record.read_text().replace("m-Q8_0", "../m")):
        record.write_text(damage)
        assert powerinfer2.load("owner/name:Q8_0").path == path
    with pytest.raises(powerinfer2.DownloadError, match=r"owner/name:F16.*HF_HUB_OFFLINE"):
        powerinfer2.load("owner/name:F16")


def test_convert_asks_the_hub_again(hub, served):
    before = powerinfer2.load("owner/name:Q8_0").path
    (served / "m-Q8_0.gguf").rename(served / "v2-Q8_0.gguf")
    assert powerinfer2.load("owner/name:Q8_0").path == before
    assert (
        powerinfer2.convert("owner/name:Q8_0") == powerinfer2.load("owner/name:Q8_0").path != before
    )


def test_errors_list_the_choices(hub, served):
    for source in ("owner/name:Q4_K_M", "owner/name"):
        with pytest.raises(powerinfer2.CheckpointError, match=r"one of F16, Q8_0$"):
            powerinfer2.load(source)
    shutil.copy(served / "m-Q8_0.gguf", served / "n-Q8_0.gguf")
    with pytest.raises(powerinfer2.CheckpointError, match=r"several.*m-Q8_0.gguf, n-Q8_0.gguf$"):
        powerinfer2.load("owner/name:Q8_0")
    shutil.rmtree(served)
    checkpoints.write(served)
    with pytest.raises(powerinfer2.CheckpointError, match="leave out `:Q4_K_M`"):
        powerinfer2.load("owner/name:Q4_K_M")
    hub.listings = set()
    with pytest.raises(powerinfer2.DownloadError, match="check the name"):
        powerinfer2.load("owner/name:Q4_K_M")


@pytest.mark.parametrize("first", ["auto", "q4"])
@pytest.mark.parametrize("kind", ["folder", "file", "hub"])
def test_auto_and_q4_of_a_float_source_share_a_file(hub, folder, tmp_path, capsys, kind, first):
    sources = {"folder": folder, "file": gguf_files.write(tmp_path / "m.gguf")}
    source = sources.get(kind, "owner/name:F16")
    path = powerinfer2.load(source, weights=first).path
    stamp = path.stat().st_mtime_ns
    assert path.name.endswith("-q4.pi2")
    assert powerinfer2.load(source).path == powerinfer2.load(source, weights="q4").path == path
    assert path.stat().st_mtime_ns == stamp
    assert listed(capsys) == ["q4"]


@pytest.mark.parametrize("is_local", [True, False])
def test_each_precision_of_a_quantized_source_has_its_own_file(hub, served, capsys, is_local):
    source = str(served / "m-Q8_0.gguf") if is_local else "owner/name:Q8_0"
    for weights in ("q4", "auto", "q3", "q8"):
        assert powerinfer2.load(source, weights=weights).path.name.endswith(f"-{weights}.pi2")
        assert main(["verify", source, "--weights", weights]) == 0
    assert listed(capsys) == ["auto", "q3", "q4", "q8"]
    assert main(["rm", source, "--weights", "q4"]) == 0
    assert listed(capsys) == ["auto", "q3", "q8"]
    assert main(["rm", source]) == 0
    assert listed(capsys) == []


def test_what_the_release_made_of_a_quantized_file_serves_until_it_is_converted_again(hub):
    old = cached_path(Repository("owner/name", None, "m-Q8_0.gguf"), "q4")
    shutil.copy(Path(__file__).parent / "release" / "cache" / "example--dense-q4.pi2", old)
    assert powerinfer2.load("owner/name/m-Q8_0.gguf").path == old
    assert not hub.transfers
    assert powerinfer2.load("owner/name:Q8_0").path == old
    new = powerinfer2.convert("owner/name:Q8_0")
    assert powerinfer2.load("owner/name:Q8_0").path == new != old
    assert powerinfer2.load("owner/name:Q8_0", weights="q4").path == old


@pytest.mark.parametrize("role", ["model", "draft", "planned"])
def test_a_damaged_file_of_the_release_gives_way_to_an_import(hub, capsys, monkeypatch, role):
    source = "owner/name/m-Q8_0.gguf"
    old = cached_path(Repository.parse(source, None), "q4")
    good = (Path(__file__).parent / "release" / "cache" / "example--dense-q4.pi2").read_bytes()
    old.write_bytes(
        good[:-4096] + bytes(4096) if role != "model" else good[:4096] + bytes(4096) + good[8192:]
    )
    if role == "planned":
        assert powerinfer2.make_plan(source).weights == "auto"
    else:
        powerinfer2.load(source, draft=source if role == "draft" else None)
    assert listed(capsys) == ["auto"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert powerinfer2.load(source).path.name.endswith("-auto.pi2")


def test_offline_the_default_falls_back_on_a_q4(hub, monkeypatch):
    q4 = powerinfer2.convert(source := "owner/name:Q8_0", weights="q4")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(powerinfer2.PowerInferWarning, match="-q4 is used in place of"):
        assert powerinfer2.load(source).path == q4
    assert powerinfer2.make_plan(source).weights == "q4"
    assert main(["verify", source]) == 0
    with pytest.raises(powerinfer2.DownloadError):
        powerinfer2.load(source, weights="q8")


def test_a_plan_gives_the_weights(hub):
    plan = powerinfer2.make_plan("owner/name:Q8_0", weights="q4")
    assert plan.model_checksum is None
    assert powerinfer2.load("owner/name:Q8_0", plan=plan).path.name.endswith("-q4.pi2")


def test_a_plan_gives_its_draft_weights_of_its_own(hub):
    plan = powerinfer2.make_plan(
        source := powerinfer2.convert("owner/name:F16"), draft="owner/name:Q8_0"
    )
    assert (plan.weights, plan.draft) == ("q4", "owner/name/m-Q8_0.gguf in auto")
    assert powerinfer2.load(source, plan=plan, draft="owner/name:Q8_0").plan == plan


def test_a_local_file_that_changes_its_kind_leaves_one_conversion(hub, tmp_path, capsys):
    for write, weights in [(write_quantized, "auto"), (gguf_files.write, "q4")] * 2:
        assert powerinfer2.load(write(tmp_path / "m.gguf")).path.name.endswith(f"-{weights}.pi2")
        assert listed(capsys) == [weights]


def test_a_damaged_import_is_imported_again(hub):
    path = powerinfer2.convert("owner/name:Q8_0")
    good = path.read_bytes()
    for name in ("owner/name:Q8_0", path.stem):
        path.write_bytes(good[:4096] + bytes(4096) + good[8192:])
        assert powerinfer2.load(name).path.read_bytes() == good
