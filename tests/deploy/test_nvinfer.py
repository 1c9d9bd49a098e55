from dataclasses import replace

import pytest

from dino_extend import DinoExtendError
from dino_extend.deploy.nvinfer import ClassLimit, read_labels, read_nvinfer

INI = """\
[property]
net-scale-factor=0.0174
offsets=103.53;116.28;123.675
model-color-format=1
infer-dims=3;544;960
maintain-aspect-ratio=1
labelfile-path=labels.txt
filter-out-class-ids=0;2
custom-lib-path=/opt/lib/parser.so
[class-attrs-all]
topk=20
[class-attrs-2]
pre-cluster-threshold=0.6
"""
YAML = """\
property:
  net-scale-factor: 1.74e-2
  offsets: 103.53;116.28;123.675
  model-color-format: 1
  infer-dims: [3, 544, 960]
  maintain-aspect-ratio: true
  labelfile-path: /in/a/container/labels.txt
  filter-out-class-ids: [0, 2]
  custom-lib-path: "../parser.so"
class-attrs-all: {topk: 20}
class-attrs-2: {pre-cluster-threshold: 0.6}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "labels.txt").write_text("BG\ncat\n")

    def run(text, name="nvinfer.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return replace(read_nvinfer(tmp_path / name), path=None)

    return run


def test_the_keys_are_read(read, tmp_path):
    config = read(INI)
    assert (config.scale, config.offsets, config.size) == (0.0174, (103.53, 116.28, 123.675), (960, 544))
    assert (config.bgr, config.keeps_aspect, config.pads_both_sides) == (True, True, False)
    assert (config.limit(1), config.limit(2)) == (ClassLimit(0.2, 20), ClassLimit(0.6, 20))
    assert config.labels_file == tmp_path / "labels.txt"
    assert (config.filtered_out, config.library) == ((0, 2), "parser.so")


def test_absent_keys_have_nvinfers_defaults(read):
    config = read("[property]\n")
    assert (config.scale, config.offsets, config.bgr, config.size, config.limit(0).topk) == (
        1,
        (0, 0, 0),
        False,
        None,
        None,
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (YAML, "nvinfer.yml"),
        ("\ufeff" + INI.replace("\n", "\r\n"), "nvinfer.txt"),
        (INI.replace("=", " = ").replace("\nmodel", "\n\t model").replace(";", "; "), "nvinfer.txt"),
        ("# 100% mine\n" + INI.replace("675\n", "675;  # BGR\n").replace("topk", "topk=5\ntopk"), "nvinfer.ini"),
    ],
)
def test_other_spellings_give_the_same(read, text, name):
    assert read(text, name) == read(INI)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INI.replace("0.0174", "1/255"), "net-scale-factor=1/255. It must be one number"),
        (INI.replace("0.0174", "0"), "above 0"),
        (INI.replace(";116.28;", ",116.28,"), "three numbers"),
        (INI.replace("=0;2", "=Face"), "class ids, such as 0;2"),
        (INI.replace("3;544;960", "544;960;3"), "3;height;width"),
        (INI.replace("format=1", "format=2"), "three channels"),
        (INI.replace("[property]", "[property]\nmean-file=mean.ppm"), "mean-file"),
        ("[primary-gie]\nconfig-file=a.txt\n", r"config-file of \[primary-gie\]"),
        (INI.replace("net-scale", "Net_scale"), "Spell it net-scale-factor"),
        (YAML, r"ends in \.yml"),
        (INI.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_meant_is_explained(read, text, message):
    with pytest.raises(DinoExtendError, match=message):
        read(text)


def test_a_missing_labels_file_is_a_warning(read, capsys):
    assert read(INI.replace("labels.txt", "gone.txt")).labels_file is None
    assert "is not checked" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["BG\r\nunknown\r\n\r\nunknown \r\n", "BG;unknown;unknown;\n"])
def test_labels_may_repeat(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    assert read_labels(tmp_path / "labels.txt") == ["BG", "unknown", "unknown"]
