import json
import os
import shlex
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

from dino_extend import DinoExtendError, inference, load
from dino_extend.cli import app
from dino_extend.evaluation.inference_files import Writer
from dino_extend.toy import DETECTOR
from tests.evaluation.scenes import noise_image, with_thresholds
from tests.tao_cases import tiny_checkpoint
from tests.videos import cut_short, grey_video, noise_video, read_video

SMALL = ["dataset.augmentation.test_random_resize=64"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_checkpoint("named.pth", ["BG", "Person", "Baseball bat"])
    noise_image(Path("photos/a.png"))


def run(*overrides, **arguments):
    defaults = {"checkpoint": "named.pth", "images": "photos", "output": "out", "threshold": 0}
    return inference(None, [*SMALL, *overrides], **defaults | arguments)


def index(folder="out"):
    return json.loads(Path(folder, "detections.json").read_bytes())


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_it_writes_taos_folders_with_16_fields_a_line_and_no_background():
    result = run(output=None)
    assert files("results/inference") == ["detections.json", "images_annotated/a.png", "labels/a.txt", "status.json"]
    lines = [line.split() for line in (result.folder / "labels/a.txt").read_text().splitlines()]
    assert {(line[0], len(line)) for line in lines} == {("Person", 16), ("Baseball_bat", 16)}
    listed = index(result.folder)["images"][0]["detections"]
    assert {entry["class"] for entry in listed} == {"Person", "Baseball bat"}
    for line, entry in zip(lines, listed, strict=True):
        assert [float(field) for field in line[1:]] == pytest.approx(
            [0] * 3 + entry["box"] + [0] * 7 + [entry["score"]], abs=1e-3
        )


def test_the_input_size_is_printed_and_stored():
    assert "Input size: short side 64" in str(run())
    assert [(entry["input_width"], entry["input_height"]) for entry in index()["images"]] == [(96, 64)]


def test_a_spec_gives_the_images_the_classmap_and_the_colours():
    tiny_checkpoint("nameless.pth", 3)
    Path("classmap.txt").write_text("cat\r\ndog\r\n", encoding="utf-8-sig")
    spec = {
        "dataset": {"infer_data_sources": {"image_dir": ["photos"], "classmap": "classmap.txt"}},
        "inference": {"checkpoint": "nameless.pth", "conf_threshold": 0, "color_map": {"Cat": "#010203"}},
    }
    result = inference(spec, SMALL)
    assert result.classes == ["BG", "cat", "dog"]
    assert (1, 2, 3) in [color for _, color in Image.open(result.folder / "images_annotated/a.png").getcolors(10_000)]
    Path("classmap.txt").write_text("cat\ndog\nfox\n")
    with pytest.raises(DinoExtendError, match="A classmap starts at class id 1"):
        inference(spec, SMALL)


def test_a_classmap_does_not_rename_a_named_checkpoint(capsys):
    Path("classmap.txt").write_text("Baseball bat\nPerson\n")
    assert run("dataset.infer_data_sources.classmap=classmap.txt").classes == ["BG", "Person", "Baseball bat"]
    assert "classmap.txt disagrees" in capsys.readouterr().err


def test_a_nameless_checkpoint_runs_with_numbers_or_with_the_names_given():
    tiny_checkpoint("nameless.pth", 2)
    assert run(checkpoint="nameless.pth").classes == ["class_0", "class_1"]
    assert run(checkpoint="nameless.pth", classes="BG,Owl").classes == ["BG", "Owl"]
    assert run("model.classes=BG,Elk", checkpoint="nameless.pth").classes == ["BG", "Elk"]


def test_arguments_fill_the_gaps_of_a_spec():
    spec = {
        "results_dir": "???",
        "dataset": {"infer_data_sources": {"image_dir": "???"}},
        "inference": {"checkpoint": "???"},
    }
    result = inference(spec, SMALL, checkpoint=Path("named.pth"), images=[Path("photos/a.png")], output="Jo's out")
    assert "labels/a.txt" in files("Jo's out")
    assert [path.name for path in result.detections] == ["a.png"]


def test_images_with_one_stem_each_keep_their_files():
    for name in ("photos/a.jpg", "photos/night/a.png", "photos/night/b.png"):
        noise_image(Path(name))
    run(images=["photos", "photos/a.png"])
    assert files("out/labels") == ["a-2.txt", "a.txt", "b.txt", "night/a.txt"]
    assert [entry["annotated"] for entry in index()["images"]] == [
        f"images_annotated/{name}" for name in ("a.jpg", "a-2.png", "night/a.png", "b.png")
    ]


def test_output_inside_the_input_folder_is_not_read_back():
    first = run(output="photos/out")
    assert (
        list(run(output="photos/out").detections)
        == list(run(output="photos/other").detections)
        == list(first.detections)
    )


def test_inputs_and_a_data_sets_own_labels_are_never_overwritten():
    run()
    with pytest.raises(DinoExtendError, match="is an input"):
        run(images="out/images_annotated")
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(DinoExtendError, match="labels was not written by inference"):
        run(output=".")
    assert Path("labels/a.txt").read_text() == "0 0.5 0.5 0.2 0.2"


def test_an_earlier_runs_files_go_and_the_users_own_stay(caplog):
    for name in ("photos/night/a.png", os.fsdecode(b"photos/caf\xe9.png"), "b.png"):
        noise_image(Path(name))
    grey_video("photos/clip.mp4", 1)
    run()
    Path("out/labels/notes.txt").write_text("mine")
    Path("out/videos_annotated/.killed.mp4.7.partial").touch()
    listed = index()
    listed["images"].append({"annotated": "../b.png", "labels": str(Path("named.pth").resolve())})
    Path("out/detections.json").write_text(json.dumps(listed))
    run(images="b.png")
    assert files("out") == [
        "detections.json",
        "images_annotated/b.png",
        "labels/b.txt",
        "labels/notes.txt",
        "status.json",
    ]
    assert Path("b.png").exists() and Path("named.pth").exists() and not Path("out/labels/night").exists()
    assert "Removed 8 files of an earlier run" in caplog.text


def test_an_interrupted_runs_files_go_too(monkeypatch):
    noise_image(Path("b.png"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "write_index", Mock(side_effect=KeyboardInterrupt))
        run()
    run(images="b.png")
    assert files("out") == ["detections.json", "images_annotated/b.png", "labels/b.txt", "status.json"]


def test_a_run_that_fails_at_its_start_leaves_the_earlier_one():
    before = files(run().folder)
    Path("bad.jpg").write_text("not an image")
    with pytest.raises(DinoExtendError, match="None of the images"):
        run(images="bad.jpg")
    with pytest.raises(DinoExtendError, match="Raise tile_size"):
        run(images=grey_video("clip.mp4", 1, (320, 240)), tile_size=32, tile_overlap=0.9)
    assert files("out") == before


def test_a_truncated_video_is_marked_in_the_summary_and_the_index():
    assert "its source is cut short" in str(run(images=cut_short(noise_video("a.mp4")), stride=20))
    assert index()["videos"][0]["damage"].startswith("cut short")


def test_an_unreadable_image_is_named_and_skipped(capsys):
    Path("photos/0.jpg").write_text("not an image")
    assert [path.name for path in run().skipped] == ["0.jpg"]
    assert "0.jpg is not an image" in capsys.readouterr().err
    assert files("out/labels") == ["a.txt"]
    with pytest.raises(DinoExtendError, match="None of the images could be read"):
        run(images="photos/0.jpg")


def test_a_photo_taken_sideways_is_annotated_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (96, 64)).save("sideways.JPG", exif=exif)
    run(images="sideways.JPG")
    copy = Image.open("out/images_annotated/sideways.JPG")
    assert (copy.size, copy.getexif().get(ExifTags.Base.Orientation)) == ((64, 96), None)


def test_with_nothing_found_the_labels_are_empty_and_it_says_so():
    assert "Nothing scored 1 or more" in str(run(threshold=1))
    assert Path("out/labels/a.txt").read_text() == ""


def test_a_checkpoint_and_images_come_first_as_on_the_command_line():
    for images in ("photos/a.png", Path("photos"), ["photos"]):
        result = inference(DETECTOR, images)
        assert [path.name for path in result.detections] == ["a.png"]


def test_it_finds_what_predict_finds():
    options = {"threshold": 0, "tile_size": (64, 48), "tile_overlap": 0.25, "nms_iou": 0.4}
    (found,) = run(**options).detections.values()
    expected = load("named.pth", input_size="64,1333").predict("photos/a.png", **options)
    np.testing.assert_equal(
        (found.boxes, found.scores, found.labels), (expected.boxes, expected.scores, expected.labels)
    )
    assert len(found) != len(next(iter(run().detections.values())))


def test_a_folders_videos_are_annotated_and_a_damaged_one_is_skipped(capsys):
    grey_video("photos/a.mov", 5)
    Path("photos/cut.mp4").write_text("not a video")
    run(output="photos/out", stride=2)
    result = run(output="photos/out", stride=2)
    ((source, video),) = result.videos.items()
    assert (source.name, [path.name for path in result.skipped]) == ("a.mov", ["cut.mp4"])
    assert "Cannot read the video" in capsys.readouterr().err
    lines = [json.loads(line) for line in video.detections_file.read_text().splitlines()]
    assert [line["frame"] for line in lines] == [0, 2, 4]
    assert len(read_video(video.annotated)) == video.frames == 3
    assert video.counts.total() == sum(len(line["detections"]) for line in lines) > 0
    assert index("photos/out")["videos"][0]["annotated"] == "videos_annotated/a.mp4"
    with pytest.raises(DinoExtendError, match="is an input"):
        run(images=video.annotated, output="photos/out")


def test_the_command_line_has_the_same_options():
    grey_video("clip.mp4", 4)
    line = "inference toy.pth clip.mp4 -o out --stride 3 --tile-size 48x48 --nms-iou 0.5 --half --threshold suggested"
    with_thresholds("toy.pth", {"circle": 0.0})
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert "clip.mp4 (2 frames)" in result.output and "circle" in result.output
    assert index()["thresholds"] == {"circle": 0.0}


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ([], {"threshold": 50}, "conf_threshold"),
        ([], {"threshold": "suggested"}, "named.pth stores no suggested thresholds"),
        ([], {"tile_size": 8}, "tile_size"),
        ([], {"images": None}, "no images to run on"),
        ([], {"images": "absent"}, "absent does not exist"),
        ([], {"checkpoint": None}, r"inference\.checkpoint is not set"),
        (["inference.color_map.Person=gren"], {}, "Person the colour 'gren'"),
    ],
)
def test_mistakes_are_named(overrides, arguments, message):
    with pytest.raises(DinoExtendError, match=message):
        run(*overrides, **arguments)
