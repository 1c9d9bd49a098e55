"""transformers' open-vocabulary detectors, which find what a phrase describes. No code comes from their repository."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from dino_extend.checkpoint.hub import download_config
from dino_extend.checkpoint.layouts.transformers import CONFIG, folder_of, read_settings
from dino_extend.core.classes import short_list
from dino_extend.core.detections import Detections
from dino_extend.core.devices import is_out_of_memory, pick_device
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.progress import with_progress
from dino_extend.data.images import open_image
from dino_extend.labelling.labellers import MAX_DETECTIONS, Labeller
from dino_extend.spec.base import is_hub_id, split_hub_id
from dino_extend.training.hardware import choose_precision

DEFAULT_MODEL = "google/owlv2-base-patch16-ensemble"


class _Detector:
    """A subclass turns the phrases into its family's inputs, and its logits into a score for each phrase."""

    attention: ClassVar[str | dict[str, str]] = "sdpa"  # always named, or a config could name a kernel on the hub
    threshold_share = 0.5
    model: Any
    text: Mapping[str, Tensor]

    def scores(self, logits: Tensor) -> Tensor:
        """(queries, phrases)"""
        return logits.sigmoid()

    @torch.no_grad()
    def __call__(self, image: Image.Image, image_processor: Any) -> Detections:
        inputs = {**self.text, **image_processor(image, return_tensors="pt")}
        output = self.model(**{name: tensor.to(self.model.device) for name, tensor in inputs.items()})
        scores, labels = self.scores(output.logits[0].cpu()).max(1)
        best = scores.argsort(descending=True, stable=True)[:MAX_DETECTIONS]
        size = torch.tensor(image.size * 2)
        extent = size.max() if self.model.config.model_type == "owlv2" else size  # OWLv2 pads the image to a square
        boxes = (box_convert(output.pred_boxes[0].cpu()[best], "cxcywh", "xyxy") * extent).clamp(min=0).minimum(size)
        return Detections(boxes.numpy(), scores[best].numpy(), labels[best].numpy())


class _Owl(_Detector):
    threshold_share = 0.125  # it scores a small or dim object far below a clear one

    def __init__(self, model: Any, tokenizer: Any, phrases: Sequence[str]) -> None:
        self.model = model
        prompts = [f"a photo of a {phrase}" for phrase in phrases]
        limit = model.config.text_config.max_position_embeddings
        for phrase, prompt in zip(phrases, prompts, strict=True):
            _check_length(phrase, len(tokenizer(prompt)["input_ids"]), limit)
        self.text = tokenizer(prompts, padding="max_length", max_length=limit, return_tensors="pt")
        if choose_precision("auto", model.device) == "bf16":
            # The encoder is nearly all of the work. The heads stay in fp32, as bf16 would round a box by pixels.
            encoder = getattr(model, model.config.model_type).vision_model.encoder
            encoder.forward = torch.autocast(model.device.type, torch.bfloat16)(encoder.forward)


class _Owlv2(_Owl):
    threshold_share = 0.25  # it was trained on labels that OWL-ViT scored 0.1 or more, so dim objects score higher


class _GroundingDino(_Detector):
    """It reads one caption, "a. b c.", and scores each of its tokens."""

    # Only its text encoder has SDPA, and needs it: eager attention would add its boolean mask to the scores.
    attention: ClassVar = {"": "eager", "backbone_config": "eager", "text_config": "sdpa"}

    def __init__(self, model: Any, tokenizer: Any, phrases: Sequence[str]) -> None:
        self.model = model
        words = [phrase.lower().replace(".", " ").replace("?", " ") for phrase in phrases]  # either would end a phrase
        caption = ". ".join(words) + "."
        self.text = tokenizer(caption, return_token_type_ids=True, return_tensors="pt")
        _check_length(caption, self.text["input_ids"].shape[1], model.config.max_text_len)
        self.spans, start = [], 1  # after [CLS]
        for phrase in words:
            self.spans.append(slice(start, start + len(tokenizer.tokenize(phrase))))
            start = self.spans[-1].stop + 1

    def scores(self, logits: Tensor) -> Tensor:
        return torch.stack([logits[:, span].sigmoid().mean(1) for span in self.spans], dim=1)


_FAMILIES: dict[str, type[_Owl | _GroundingDino]] = {
    "owlvit": _Owl,
    "owlv2": _Owlv2,
    "grounding-dino": _GroundingDino,
    "mm-grounding-dino": _GroundingDino,
}


def is_open_vocabulary(path: Path) -> bool:
    """Reads only the config of a folder or a hub id."""
    config = download_config(path) if is_hub_id(path) else (folder_of(path) or path) / CONFIG
    return config.is_file() and str(read_settings(config).get("model_type")) in _FAMILIES


def text_labeller(path: Path, phrases: Mapping[str, str]) -> Labeller:
    """`phrases` has, for each class name, the words that describe it to the model."""
    library = require("transformers")
    source, revision = split_hub_id(path) if is_hub_id(path) else ((folder_of(path) or path).as_posix(), None)
    with _loading(path):
        config = library.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
        if getattr(config, "quantization_config", None):  # a quantizer may fetch its kernels from the hub
            raise ValueError("it is quantized")
        config.disable_custom_kernels = True
        family = _FAMILIES[config.model_type]
        processor = library.AutoProcessor.from_pretrained(source, revision=revision, trust_remote_code=False)
        model, loading = library.AutoModelForZeroShotObjectDetection.from_pretrained(
            source,
            revision=revision,
            config=config,
            dtype=torch.float32,
            attn_implementation=family.attention,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
        )
        if lacking := sorted(loading["missing_keys"]):
            raise ValueError(f"it lacks {short_list(lacking, 3)}")
        if len(processor.tokenizer) <= len(processor.tokenizer.all_special_ids):  # as made from no files at all
            raise ValueError("it lacks its tokenizer")
    detector = family(model.to(pick_device()).eval(), processor.tokenizer, list(phrases.values()))

    def detect(paths: Sequence[Path]) -> Iterator[Detections | DinoExtendError]:
        for image in with_progress(paths, "Labelling"):
            try:
                yield detector(open_image(image), processor.image_processor)
            except DinoExtendError as unreadable:
                yield unreadable
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise DinoExtendError(f"{path} ran out of memory on {image}. Choose a smaller --model.") from error

    return Labeller(list(phrases), detect, family.threshold_share, is_open_vocabulary=True)


def _check_length(text: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise DinoExtendError(f"{text!r} makes {tokens} tokens, and the model reads {limit}. Shorten --text.")


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the network, or a config, can make the libraries raise anything
        cause = str(error).strip().partition("\n")[0][:200]
        raise DinoExtendError(
            f"Cannot load the model {path} ({cause}). Check the name and the network, or give --model a folder in "
            "which transformers saved a whole model and its processor."
        ) from error
