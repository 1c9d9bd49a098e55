"""The limits on nesting, aliases and references, in each kind of file that has them."""

import json

import pytest

from dino_extend import DinoExtendError, load_spec
from dino_extend.core.nesting import MAX_DEPTH, parse_json
from dino_extend.data.readers.label_files import read_json
from dino_extend.data.readers.yolo_names import read_yaml


def layers(first, next_layer, count=30):
    return "\n".join([f"k0: &k0 {first}", *(f"k{n + 1}: &k{n + 1} {next_layer(f'k{n}')}" for n in range(count))])


def nested(depth):
    return "[" * depth + "]" * depth


ALIASES, DEPTH = "aliases .* more than 20,000 values", "more than 50 levels"
YAML = {
    "lists": (layers("[a, b]", lambda last: f"[*{last}, *{last}, *{last}]"), ALIASES),
    "merges": (layers("{a: b}", lambda last: f"{{<<: [*{last}, *{last}, *{last}]}}"), ALIASES),
    "long text": (layers("x" * 100_000, lambda _: "[*k0]"), ALIASES),
    "itself": ("a: &a [*a]", ALIASES),
    "brackets": (f"a: {nested(200_000)}", DEPTH),
    "dashes": ("a:\n" + "- " * 200_000 + "b", DEPTH),
    "chain": (layers("[a]", lambda last: f"[*{last}]", 60), DEPTH),
}


@pytest.mark.parametrize("read", [load_spec, read_yaml])
@pytest.mark.parametrize("kind", YAML)
def test_yaml_past_a_limit_is_refused(tmp_path, read, kind):
    (tmp_path / "big.yaml").write_text(YAML[kind][0])
    with pytest.raises(DinoExtendError, match=YAML[kind][1]) as raised:
        read(tmp_path / "big.yaml")
    assert "big.yaml" in str(raised.value)


@pytest.mark.parametrize("layer", ["'${%s}${%s}${%s}'", "['${%s}', '${..%s}', '${oc.select:%s,0}']"])
def test_references_have_the_same_limit(tmp_path, layer):
    (tmp_path / "big.yaml").write_text(layers("ab", lambda last: layer.replace("%s", last), 20))
    with pytest.raises(DinoExtendError, match="references repeat more than 20,000"):
        load_spec(tmp_path / "big.yaml")


def test_ordinary_aliases_and_references_work(tmp_path):
    source = "{image_dir: /a, labelled_classes: &names [x, y]}"
    text = f"dataset:\n  train_data_sources: [&a {source}, {{<<: *a}}]\n  ignore_classes: *names\n"
    (tmp_path / "a.yaml").write_text(text + "  val_data_sources: ${dataset.train_data_sources}")
    dataset = load_spec(tmp_path / "a.yaml").dataset
    assert [source.labelled_classes for source in dataset.val_data_sources] == [dataset.ignore_classes] * 2


@pytest.mark.parametrize("override", [f"model.classes={nested(100_000)}", "a." * 5000 + "b=1"], ids=["value", "key"])
def test_an_override_has_the_limit(override):
    with pytest.raises(DinoExtendError, match=DEPTH):
        load_spec({}, override)


def test_a_mapping_that_holds_itself_is_refused():
    spec = {}
    spec["model"] = spec
    with pytest.raises(DinoExtendError, match=DEPTH):
        load_spec(spec)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 200_000])
def test_json_past_the_limit_is_refused(tmp_path, depth):
    (tmp_path / "big.json").write_text(nested(depth))
    with pytest.raises(DinoExtendError, match=rf"big\.json is nested {DEPTH}"):
        read_json(tmp_path / "big.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_at_the_limit_is_read_whatever_its_texts_hold(encoding):
    value = ["\\", "", '"' + "[{" * 99, "孛" * 99, json.loads(nested(MAX_DEPTH - 1))]
    assert parse_json(json.dumps(value, ensure_ascii=False).encode(encoding), "a.json") == value
