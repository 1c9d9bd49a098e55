"""Check a spec's checkpoint and data without training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.core.findings import Findings
from dino_extend.core.progress import working
from dino_extend.prepare.fixed_annotations import write_fixed_annotations
from dino_extend.prepare.report import Report
from dino_extend.prepare.training import prepare, training_sources
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.overrides import with_paths


@working("Validating")
def validate(
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    write_fixed: str | Path | None = None,
    add_ons: AddOnsSource = (),
) -> Report:
    """Match the data's categories to the model's classes, say what `train` would do, and list every problem.

    A spec with no training sources is checked as `evaluate` would see it.

    Args:
        spec: A spec file, or its contents.
        overrides: `key=value` changes to the spec.
        write_fixed: A folder for COCO copies of the annotations whose category ids are the model's class ids.
            Nothing is written if there are errors.
        add_ons: Add-on files for the checkpoint. Replaces `train.add_ons` and `evaluate.add_ons`.

    Returns:
        The report, with `.ok` and `.to_json()`. Problems with the data or the checkpoint are in it, and are not raised.
    """
    for key in ("train.add_ons", "evaluate.add_ons"):
        overrides = with_paths(overrides, key, as_paths(add_ons))
    loaded, findings = load_spec(spec, overrides), Findings()
    sources = {**training_sources(loaded), "test": loaded.dataset.test_data_sources}
    if not any(sources.values()):
        message = "The spec has no data to check. Set dataset.train_data_sources or dataset.test_data_sources."
        findings.error("no_sources", message)
    checkpoint = loaded.train.pretrained_model_path
    if not sources["train"]:
        checkpoint = loaded.evaluate.checkpoint or checkpoint
    experiment, aligned = prepare(loaded, sources, checkpoint, findings)
    if write_fixed is None:
        return experiment.report
    if not experiment.report.ok:
        findings.note("not_written", f"Nothing was written to {write_fixed}, because of the errors.")
        return experiment.report
    return replace(experiment.report, written=write_fixed_annotations(aligned, experiment.classes, Path(write_fixed)))
