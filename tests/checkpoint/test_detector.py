from dataclasses import replace

import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.architecture import architecture_from_spec, read_architecture
from dino_extend.checkpoint.detector import build_detector, checkpoint_of, contradictions, teacher_detector
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec
from tests.tao_cases import CASES, make_batch, tiny_architecture, tiny_checkpoint
from tests.training.runs import write_experiment

SMALL = {"enc_layers": 1, "dec_layers": 1, "num_queries": 5, "dim_feedforward": 32}


@pytest.fixture
def tiny(tmp_path):
    return open_checkpoint(tiny_checkpoint(tmp_path / "tiny.pth"))


def test_the_architecture_comes_back_from_the_tensors(tiny):
    assert read_architecture(tiny) == tiny_architecture()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "levels"), [("resnet_34", 4), ("resnet_34", 5), ("resnet_50", 5), ("fan_tiny", 4)]
)
def test_a_new_detector_of_each_kind_reloads(backbone, levels):
    architecture = architecture_from_spec(ModelSpec(backbone=backbone, num_feature_levels=levels, **SMALL), 2)
    detector = Dino(architecture, "ab").eval()
    again = build_detector(checkpoint_of(detector, None, Metadata(("a", "b"))))
    assert again.architecture == architecture
    inputs = make_batch(height=64, width=96)[:2]
    assert torch.equal(again(*inputs).pred_logits, detector(*inputs).pred_logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "classes", "keys"),
    [
        ("resnet_50", 91, {"enc_layers": 2, "dec_layers": 2}),
        ("fan_tiny_5scale", 6, {"backbone": "fan_tiny", "num_feature_levels": 5, "enc_layers": 1, "dec_layers": 2}),
    ],
)
def test_a_new_detector_has_exactly_taos_keys(case, classes, keys):
    detector = Dino(architecture_from_spec(ModelSpec(**keys), classes), [])
    checkpoint = checkpoint_of(detector, None, Metadata((None,) * classes))
    expected = {line.split("\t")[0] for line in (CASES / f"{case}.tsv").read_text().splitlines()[1:]}
    assert {checkpoint.prefix + key for key in checkpoint.tensors} == expected


def test_the_spec_sets_what_tensors_cannot_show_and_the_checkpoint_keeps_it(tiny):
    spec = ModelSpec(nheads=4, pe_temperatureH=10000)
    stored = read_architecture(checkpoint_of(build_detector(tiny, spec), tiny, tiny.metadata))
    assert (stored.num_heads, stored.encoder_points, stored.pe_temperature_h) == (4, 8, 10000)
    assert contradictions(tiny, spec) == []
    with pytest.raises(DinoExtendError, match=r"7 attention heads.*model\.nheads"):
        read_architecture(tiny, ModelSpec(nheads=7))


def test_the_tensors_overrule_the_spec(tiny):
    spec = ModelSpec(num_queries=10, dec_layers=2, return_interm_indices=[1, 2, 3, 4])
    (message,) = contradictions(tiny, spec)
    assert "model.num_queries is 10" in message and "has 20" in message and "model.max_queries" in message
    assert build_detector(tiny, spec).architecture.num_queries == 20


@pytest.mark.parametrize(("limit", "kept"), [(8, 8), (50, 20)])
def test_max_queries_keeps_the_first_rows_in_every_model(tiny, limit, kept):
    spec, key = ModelSpec(max_queries=limit), "transformer.tgt_embed.weight"
    for detector in (build_detector(tiny, spec), teacher_detector(add_classes(tiny, ["new"]), spec)):
        assert detector(*make_batch(height=64, width=96)[:2]).pred_logits.shape[1] == kept
        saved = checkpoint_of(detector, tiny, tiny.metadata)
        assert torch.equal(saved.tensors[key], tiny.tensors[key][:kept])
        assert read_architecture(saved).num_queries == kept
    for stated in (kept, 20):
        assert contradictions(tiny, ModelSpec(num_queries=stated, max_queries=limit)) == []


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("transformer.enc_output.bias", None, "enc_output.bias is missing"),
        ("transformer.tgt_embed.weight", None, "no tensor 'transformer.tgt_embed.weight'"),
        ("transformer.enc_output.bias", torch.zeros(5), r"has shape \[5\], not \[64\]"),
        ("transformer.enc_output.bias", torch.full((64,), torch.nan), "holds NaN"),
        ("transformer.refpoint_embed.weight", torch.zeros(5), "refpoint_embed.weight has no place"),
        ("class_embed.1.bias", torch.ones(3), "not shared"),
        ("backbone.0.body.blocks.0.mlp.temperature", None, "backbone .* is no FAN, ResNet or Swin"),
    ],
)
def test_nothing_is_silently_random_or_dropped(tiny, key, value, complaint):
    tensors = {name: tensor for name, tensor in (tiny.tensors | {key: value}).items() if tensor is not None}
    with pytest.raises(DinoExtendError, match=complaint):
        build_detector(replace(tiny, tensors=tensors))


def test_the_teacher_is_the_detector_before_the_remap(tiny):
    inputs = make_batch(height=64, width=96)[:2]
    old = teacher_detector(add_classes(tiny, ["new"]))
    assert all(map(torch.equal, old(*inputs), build_detector(tiny)(*inputs)))


def test_loading_leaves_the_random_state_alone(tiny):
    state = torch.get_rng_state()
    build_detector(tiny)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_a_run_with_fewer_queries_resumes_and_saves_that_many(tmp_path, capsys):
    spec = write_experiment(tmp_path)
    dino_extend.train(spec, ["model.max_queries=8"])
    result = dino_extend.train(spec, ["model.max_queries=8", "train.num_epochs=2"])
    assert "Resuming" in capsys.readouterr().err
    assert dino_extend.load(result.checkpoint).architecture.num_queries == 8
