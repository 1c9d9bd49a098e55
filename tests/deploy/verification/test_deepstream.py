from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dino_extend.deploy.nvinfer import read_nvinfer
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.verification.deepstream import effects_of, misfits, warn_of_unchecked

PEOPLENET = ["BG", "Person", "Face", "Bag"]
WITH_BAT = [*PEOPLENET, "Baseball bat"]
STOCK = "custom-lib-path=/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
CONFIG = """\
[property]
parse-bbox-func-name=NvDsInferParseCustomDDETRTAO
custom-lib-path=libnvds_infercustomparser_tao.so
"""


@pytest.fixture
def config(tmp_path):
    def read(*lines):
        (tmp_path / "nvinfer.txt").write_text(CONFIG + "\n".join(lines))
        return read_nvinfer(tmp_path / "nvinfer.txt")

    return read


@pytest.mark.parametrize(
    ("classes", "lines", "factors"),
    [
        (PEOPLENET, [STOCK, "num-detected-classes=4"], []),
        (WITH_BAT, [STOCK, "num-detected-classes=4"], ["custom-lib-path", "num-detected-classes"]),
        (WITH_BAT, [STOCK, "num-detected-classes=5"], ["custom-lib-path"]),
        (PEOPLENET[:3], [STOCK, "num-detected-classes=3"], ["custom-lib-path"]),
        (WITH_BAT, ["num-detected-classes=5"], []),
        (WITH_BAT, ["num-detected-classes=91"], ["num-detected-classes"]),
        (WITH_BAT, [], ["num-detected-classes"]),
    ],
)
def test_the_parser_must_fit_the_number_of_classes(config, classes, lines, factors):
    causes = misfits(config(*lines), SimpleNamespace(classes=classes, input_size=None))
    assert [(cause.factor, cause.fatal) for cause in causes] == [(factor, True) for factor in factors]


@pytest.mark.parametrize(
    ("lines", "lost"),
    [
        (["filter-out-class-ids=0"], []),
        (["filter-out-class-ids=0;4;9;"], ["Baseball bat."]),
        (["[class-attrs-2]", "pre-cluster-threshold=1.1"], ["Face."]),
    ],
)
def test_a_discarded_class_is_named_unless_it_is_the_background(config, lines, lost):
    effects = effects_of(config(*lines), WITH_BAT, tuple(range(5)), 5)
    assert [effect.cause.problem.rpartition(": ")[2] for effect in effects if effect.cause.fatal] == lost


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["strongly-typed=1"], None),
        (["network-mode=2"], "lacks strongly-typed=1"),
        (["strongly-typed=1", "custom-lib-path=mine.so"], "is not checked"),
    ],
)
def test_what_depends_on_other_files_is_a_warning(config, capsys, lines, said):
    runtime = Mock(OnnxRuntime, precision="FP16")
    warn_of_unchecked(config(*lines), SimpleNamespace(runtime=runtime))
    printed = capsys.readouterr().err
    assert said in printed if said else not printed
