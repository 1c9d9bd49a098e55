"""A user's script for two processes, without `lightning`. Each leaves what it saw in FOLDER/rank_N.json."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

from tests.plugin.samples import BLUE, CLASSES, QUIET, RED, learner, scene, target


def main(folder):
    sys.modules["lightning"] = None  # as if it were not installed
    from dino_extend import PseudoLabelDataset, RetentionAveraging, RetentionReport

    torch.set_num_threads(1)
    module, shown, seen = learner(), [], {}  # unseeded, so each rank begins with other weights

    def teacher(images):
        shown.extend(images)
        return module.model(images)

    class Label(pl.Callback):
        def setup(self, *_, stage):
            scenes = [scene(), scene(red=0), scene(red=0, green=0.9), scene()]
            dataset = PseudoLabelDataset(scenes, teacher, CLASSES, "blue", confirm_labels=False)
            seen.update(labels=[made["labels"].tolist() for _, made in dataset], shown_to_teacher=len(shown))

    report = RetentionReport([(scene(), target(RED, BLUE))] * 3, module.model, CLASSES, "blue")
    callbacks = [Label(), RetentionAveraging(), report]
    trainer = pl.Trainer(max_epochs=2, devices=2, strategy="ddp", callbacks=callbacks, default_root_dir=folder, **QUIET)
    trainer.fit(module)
    seen["weights"] = [weight.tolist() for weight in module.parameters()]
    seen["report"] = json.loads(report.report.with_suffix(".json").read_text())
    (folder / f"rank_{trainer.global_rank}.json").write_text(json.dumps(seen))
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
